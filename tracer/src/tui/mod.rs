//! `gputrace top`: the host's GPUs and workloads, live. It draws snapshots and answers keys.

mod bar;
mod columns;
mod screen;
mod state;

pub use screen::draw;
pub use state::{Outcome, Top};
