//! The fleet exporter's own parts: its HTTP server and its history on disk.

pub mod history;
pub mod http;
