//! Waits while attached to a running job, showing its memory on a terminal.

use std::{
    io::{IsTerminal, Write, stderr},
    time::Duration,
};

use tokio::runtime::Runtime;

use super::{arguments::Trace, say, signals::Stop};
use crate::{capture::Capture, render::status};

const REFRESH_INTERVAL: Duration = Duration::from_millis(200);
const CLEAR_LINE: &str = "\r\x1b[K";

/// Returns when the tree has ended, the duration has passed or a signal has come.
pub fn wait((runtime, stop): (Runtime, Stop), capture: &Capture, options: &Trace) {
    say(format_args!("attached to {}; Ctrl-C ends the tracing and leaves the job running", capture.target()));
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
            () = stop.wait() => {}
        }
    });
    if is_live {
        let _ = write!(stderr(), "{CLEAR_LINE}");
    }
}
