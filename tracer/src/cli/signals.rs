//! The signals that ask gputrace to stop tracing and finish its work.

use anyhow::Result;
use tokio::{
    runtime::Runtime,
    signal::unix::{Signal, SignalKind, signal},
};

/// Interrupt, terminate and hang-up.
pub struct Stop([Signal; 3]);

impl Stop {
    /// From here on these signals are noted, and do not end the process.
    pub fn catch() -> Result<(Runtime, Self)> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let context = runtime.enter();
        let signals = [
            signal(SignalKind::interrupt())?,
            signal(SignalKind::terminate())?,
            signal(SignalKind::hangup())?,
        ];
        drop(context);
        Ok((runtime, Self(signals)))
    }

    pub async fn wait(self) {
        let Self([mut interrupt, mut terminate, mut hang_up]) = self;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = hang_up.recv() => {}
        }
    }
}
