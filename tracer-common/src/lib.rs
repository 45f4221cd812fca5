//! Layouts that the kernel programs and the loader must agree on.
//!
//! Both sides are built from one commit, so nothing here is a stored format.
#![no_std]

pub mod cookie;
pub mod maps;
pub mod native;
pub mod offsets;
pub mod python;
pub mod records;
