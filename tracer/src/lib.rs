//! gputrace measures how much GPU and host memory a process tree really used, from outside.
//!
//! Data flows one way: `capture` turns the kernel, the drivers and the traced processes into
//! events, the `ledger` adds them up, `report` draws conclusions and [`render`] prints them.
//! The events can be kept in a [`recording`] and replayed.
//! Only `capture`, `recording`, `daemon` and [`cli`] touch a file or a clock.
//!
//! A module is public only if `xtask` needs it, since the compiler finds no dead code in one that is.

mod capture;
pub mod cli;
mod daemon;
mod estimate;
mod fleet;
#[cfg(test)]
mod fuzz;
mod ledger;
pub mod model;
pub mod recording;
pub mod render;
mod report;
mod tui;

/// Property tests run the same cases every time.
#[cfg(test)]
fn seeded_proptest(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
