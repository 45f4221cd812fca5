//! Waits for the job, passing on the signals that reached us but not it.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::signalfd::SignalFd;
use nix::unistd::{Pid, getpgid, getpgrp};
use rustix::process::{WaitOptions, waitpid};

use super::signals;
use super::witness::Witness;

/// Copies of a signal this close together are one request. `timeout` signals its child and then
/// its group; sudo relays to us what the group has had already. It is also the delay of a relay.
const SAME_REQUEST: Duration = Duration::from_millis(100);

/// Returns the job's exit status, or 128 + the signal that killed it.
pub(super) fn until_exit(job: Pid, pending: &SignalFd, witness: Witness) -> io::Result<u8> {
    let mut witness = Some(witness);
    let mut requests = Requests::default();
    loop {
        // Only this thread reaps the job, so its pid cannot be reused while we signal it.
        if let Some(status) = reap(job)? {
            return Ok(status);
        }
        let timeout = requests.time_to_next(Instant::now());
        let witnessed = match &witness {
            Some(witness) => signals::wait_readable([pending.as_fd(), witness.as_fd()], timeout)?[1],
            None => signals::wait_readable([pending.as_fd()], timeout).map(|_| false)?,
        };

        let now = Instant::now();
        while let Some((signal, origin)) = signals::next(pending)? {
            // What the job sends to its parent is not meant for the job.
            if signal == Signal::SIGCHLD || origin.ssi_pid.cast_signed() == job.as_raw() {
                continue;
            }
            requests.received(signal, now);
            // A terminal always signals a whole group, however slow the witness is to say so.
            if origin.ssi_code == libc::SI_KERNEL && matches!(signal, Signal::SIGINT | Signal::SIGQUIT) {
                requests.group_received(signal, now);
            }
        }
        if witnessed {
            match witness.as_mut().and_then(Witness::next) {
                Some(signal) => requests.group_received(signal, now),
                None => witness = None,
            }
            // Hear the witness out before deciding anything.
            continue;
        }
        for (signal, audience) in requests.take_due(now) {
            deliver(job, signal, audience);
        }
    }
}

fn reap(job: Pid) -> io::Result<Option<u8>> {
    // Through rustix, because nix cannot describe a death by a real-time signal.
    let job = rustix::process::Pid::from_raw(job.as_raw());
    Ok(waitpid(job, WaitOptions::NOHANG)?.and_then(|(_, status)| {
        let signalled = status.terminating_signal().map(|signal| 128 + signal);
        u8::try_from(status.exit_status().or(signalled)?).ok()
    }))
}

fn deliver(job: Pid, signal: Signal, audience: Audience) {
    let sent = match (audience, getpgid(Some(job))) {
        (Audience::Group, Ok(group)) if group == getpgrp() => return,
        // The job has made a group of its own, as `timeout` does. Started from a shell without us,
        // it would have led the very group that was signalled.
        (Audience::Group, Ok(group)) if group == job => killpg(group, signal),
        _ => kill(job, signal),
    };
    if let Err(error) = sent {
        log::warn!("cannot pass {signal} to process {job}: {error}; signal it directly");
    }
}

/// To whom a signal was sent.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Audience {
    UsAlone,
    Group,
}

/// The signals that we have received and not yet acted on.
#[derive(Default)]
struct Requests {
    first_received: BTreeMap<Signal, Instant>,
    last_sent_to_group: BTreeMap<Signal, Instant>,
}

impl Requests {
    fn received(&mut self, signal: Signal, now: Instant) {
        self.first_received.entry(signal).or_insert(now);
    }

    fn group_received(&mut self, signal: Signal, now: Instant) {
        self.last_sent_to_group.insert(signal, now);
    }

    fn time_to_next(&self, now: Instant) -> Option<Duration> {
        let oldest = self.first_received.values().min()?;
        Some((*oldest + SAME_REQUEST).saturating_duration_since(now))
    }

    fn take_due(&mut self, now: Instant) -> Vec<(Signal, Audience)> {
        let mut due: Vec<_> =
            self.first_received.extract_if(.., |_, received| *received + SAME_REQUEST <= now).collect();
        due.sort_by_key(|&(_, received)| received);
        due.into_iter()
            .map(|(signal, received)| match self.last_sent_to_group.get(&signal) {
                Some(&sent) if sent + SAME_REQUEST >= received => (signal, Audience::Group),
                _ => (signal, Audience::UsAlone),
            })
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use Signal::{SIGHUP, SIGTERM};

    #[test]
    fn copies_of_a_group_signal_are_one_request() {
        let (mut requests, start) = (Requests::default(), Instant::now());
        requests.received(SIGTERM, start);
        assert_eq!(requests.take_due(start), []);
        requests.group_received(SIGTERM, start + SAME_REQUEST / 2);
        requests.received(SIGTERM, start + SAME_REQUEST / 2);
        assert_eq!(requests.take_due(start + SAME_REQUEST), [(SIGTERM, Audience::Group)]);
        assert_eq!(requests.time_to_next(start + SAME_REQUEST), None);
    }

    #[test]
    fn an_old_or_different_group_signal_swallows_nothing() {
        let (mut requests, start) = (Requests::default(), Instant::now());
        requests.group_received(SIGTERM, start);
        requests.group_received(SIGHUP, start + SAME_REQUEST * 2);
        requests.received(SIGTERM, start + SAME_REQUEST * 2);
        assert_eq!(requests.take_due(start + SAME_REQUEST * 3), [(SIGTERM, Audience::UsAlone)]);
    }
}
