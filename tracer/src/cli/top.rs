//! `gputrace top`: runs the live view on the terminal.

use std::{
    io::{IsTerminal, stdout},
    sync::mpsc::{self, RecvTimeoutError},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use ratatui::crossterm::event::{self, Event, KeyEventKind};

use super::{arguments::TopArguments, signals::Stop};
use crate::{
    capture::{Capture, HostSettings},
    tui::{self, Outcome, Top},
};

/// Long enough to see that a job has ended, and how.
const LINGER: Duration = Duration::from_secs(30);

pub fn run(options: &TopArguments) -> Result<u8> {
    ensure!(
        stdout().is_terminal(),
        "top needs a terminal; for a script or a log, use `gputrace daemon` or `gputrace --pid PID`"
    );
    let (runtime, stop) = Stop::catch()?;
    let capture = Capture::whole_host(&HostSettings {
        interval: options.interval,
        uses_probes: !options.no_probes,
        traces_faults: false,
        window: options.interval,
        linger: LINGER,
        keeps_history: false,
    })?;
    let mut terminal = ratatui::try_init()?;
    // None asks for the end: a signal has come, or the terminal has gone.
    let (input, inputs) = mpsc::channel::<Option<Event>>();
    let keys = input.clone();
    std::thread::spawn(move || {
        while let Ok(event) = event::read() {
            keys.send(Some(event))?;
        }
        keys.send(None)
    });
    std::thread::spawn(move || {
        runtime.block_on(stop.wait());
        input.send(None)
    });

    let mut top = Top::new(options.unit, std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty()));
    let mut due = Instant::now();
    let outcome = loop {
        if Instant::now() >= due {
            due = Instant::now() + options.interval;
            capture.tick();
            top.update(capture.snapshot());
        }
        if let Err(error) = terminal.draw(|frame| tui::draw(frame, &top)) {
            break Err(error);
        }
        match inputs.recv_timeout(due.saturating_duration_since(Instant::now())) {
            Ok(Some(Event::Key(key)))
                if key.kind == KeyEventKind::Press && top.press(key) == Outcome::Quit =>
            {
                break Ok(0);
            }
            Ok(Some(_)) | Err(RecvTimeoutError::Timeout) => {}
            Ok(None) | Err(RecvTimeoutError::Disconnected) => break Ok(0),
        }
    };
    let _ = ratatui::try_restore();
    // A terminal that has gone would make its own clean-up complain.
    std::mem::forget(terminal);
    let _ = ratatui::crossterm::execute!(stdout(), ratatui::crossterm::cursor::Show);
    capture.finish(None).detach();
    Ok(outcome?)
}
