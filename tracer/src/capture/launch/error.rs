//! Why a command did not start, with the exit status that a shell would give.

use std::fmt;

/// A command that did not start. It displays as a cause and a remedy.
#[derive(Debug)]
pub struct LaunchError {
    /// 125 for our own failure, 126 if the command cannot be run, 127 if it was not found.
    pub exit_code: u8,
    pub(super) message: String,
}

impl LaunchError {
    pub(super) fn ours(message: impl Into<String>) -> Self {
        Self::new(125, message)
    }

    pub(super) fn not_runnable(message: String) -> Self {
        Self::new(126, message)
    }

    pub(super) fn not_found(message: String) -> Self {
        Self::new(127, message)
    }

    pub(super) fn new(exit_code: u8, message: impl Into<String>) -> Self {
        Self { exit_code, message: message.into() }
    }
}

impl fmt::Display for LaunchError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for LaunchError {}
