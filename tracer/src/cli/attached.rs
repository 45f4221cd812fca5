//! Waits while attached to a running job, showing its memory on a terminal.

use std::{
    io::{IsTerminal, Write, stderr},
    time::Duration,
};

use anyhow::Result;
use tokio::{
    runtime::Runtime,
    signal::unix::{Signal, SignalKind, signal},
};

use super::{arguments::Trace, say};
use crate::{capture::Capture, render::status};

const REFRESH_INTERVAL: Duration = Duration::from_millis(200);
const CLEAR_LINE: &str = "\r\x1b[K";

pub struct Attached {
    runtime: Runtime,
    /// Interrupt, terminate and hang-up.
    signals: [Signal; 3],
}

impl Attached {
    /// From here on these signals end the tracing with a report, and not the process without one.
    pub fn catch_signals() -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let context = runtime.enter();
        let signals = [
            signal(SignalKind::interrupt())?,
            signal(SignalKind::terminate())?,
            signal(SignalKind::hangup())?,
        ];
        drop(context);
        Ok(Self { runtime, signals })
    }

    /// Returns when the tree has ended, the duration has passed or a signal has come.
    pub fn wait(self, capture: &Capture, options: &Trace) {
        let Self { runtime, signals: [mut interrupt, mut terminate, mut hang_up] } = self;
        say(format_args!(
            "attached to {}; Ctrl-C ends the tracing and leaves the job running",
            capture.target()
        ));
        // The steps' own lines take its place.
        let is_live = !options.wants_phases()
            && stderr().is_terminal()
            && std::env::var_os("TERM").is_none_or(|terminal| terminal != "dumb");
        let watch = async {
            while !capture.is_over() {
                if is_live {
                    let columns =
                        rustix::termios::tcgetwinsize(stderr()).map_or(0, |size| usize::from(size.ws_col));
                    let columns = if columns == 0 { 79 } else { columns - 1 };
                    let line = capture.read(|ledger| status::line(ledger, options.presentation.unit));
                    let _ = write!(stderr(), "{CLEAR_LINE}{line:.columns$}");
                }
                tokio::time::sleep(REFRESH_INTERVAL).await;
            }
        };
        runtime.block_on(async {
            tokio::select! {
                () = watch => {}
                () = tokio::time::sleep(options.duration.unwrap_or_default()), if options.duration.is_some() => {}
                _ = interrupt.recv() => {}
                _ = terminate.recv() => {}
                _ = hang_up.recv() => {}
            }
        });
        if is_live {
            let _ = write!(stderr(), "{CLEAR_LINE}");
        }
    }
}
