//! Lets the ring's reader prompt the slower threads without ever waiting for them.

use std::{
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{Arc, mpsc},
};

use anyhow::Result;
use rustix::event::{EventfdFlags, eventfd};

use super::sensors::drivers::Drivers;
use crate::model::Pid;

pub enum Notice {
    /// The process has entered the call that reads its visible-device variables: NVIDIA's, or
    /// another vendor's.
    DriverInitialising(Pid, bool),
    /// PyTorch has refused the process an allocation.
    OutOfMemory(Pid),
    KilledForMemory(Pid),
    /// The process was found by its first call to a GPU library.
    Joined(Pid),
    /// The process has entered the traced cgroup from outside.
    MovedIn(Pid),
    Executed(Pid),
    Exited(Pid),
    /// Take last readings, answer, and stop.
    Finish(mpsc::Sender<super::probes::attach::Links>),
}

#[derive(Clone)]
pub struct Notifier {
    notices: mpsc::Sender<Notice>,
    bell: Arc<OwnedFd>,
    drivers: Drivers,
}

pub struct Notices {
    notices: mpsc::Receiver<Notice>,
    bell: Arc<OwnedFd>,
}

pub fn channel(drivers: Drivers) -> Result<(Notifier, Notices)> {
    let (sender, receiver) = mpsc::channel();
    let bell = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
    Ok((Notifier { notices: sender, bell: bell.clone(), drivers }, Notices { notices: receiver, bell }))
}

impl Notifier {
    pub fn send(&self, notice: Notice) {
        let can_wait = matches!(notice, Notice::Executed(_) | Notice::Exited(_));
        if self.notices.send(notice).is_ok() && !can_wait {
            let _ = rustix::io::write(&self.bell, &1_u64.to_ne_bytes());
        }
    }

    pub fn ask_drivers(&self) {
        self.drivers.list_soon();
    }

    pub fn note_refusal(&self) {
        self.drivers.note_refusal();
    }
}

impl Notices {
    /// Readable when a notice should not wait.
    pub fn bell(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }

    pub fn take(&self) -> Vec<Notice> {
        let _ = rustix::io::read(&self.bell, &mut [0; 8]);
        self.notices.try_iter().collect()
    }
}
