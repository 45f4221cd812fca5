//! Prints a line for each step as the job takes it.

use std::{
    sync::mpsc::{self, RecvTimeoutError},
    time::Duration,
};

use super::say;
use crate::{capture::Capture, model::units::Unit, render::status};

const INTERVAL: Duration = Duration::from_millis(100);

/// Runs `wait`, printing steps meanwhile from another thread, which a stopped terminal may block.
pub fn print_during<T>(capture: &Capture, unit: Unit, wait: impl FnOnce() -> T) -> T {
    let (stop, stopped) = mpsc::channel::<()>();
    let reader = capture.reader();
    let printer = std::thread::Builder::new().spawn(move || {
        let mut printed = 0;
        loop {
            let is_last = stopped.recv_timeout(INTERVAL) != Err(RecvTimeoutError::Timeout);
            let lines = reader.read(|ledger| {
                let steps = &ledger.phases.steps;
                let seen = std::mem::replace(&mut printed, steps.taken);
                let new = steps.listed().rev().take_while(|step| step.index >= seen);
                new.map(|step| status::step_line(step, unit)).collect::<Vec<_>>()
            });
            lines.into_iter().rev().for_each(say);
            if is_last {
                return;
            }
        }
    });
    let outcome = wait();
    drop(stop);
    let _ = printer.map(std::thread::JoinHandle::join);
    outcome
}
