//! The identity of the user who called sudo, and the two ways in which root takes it on.

use std::{io, panic, thread};

use nix::sched::{CloneFlags, unshare};
use nix::sys::stat::{Mode, umask};
use rustix::process::{Gid, Uid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

/// What decides which files a user may touch, and how new ones look.
#[derive(Clone, Debug)]
pub(crate) struct Account {
    pub(super) uid: Uid,
    pub(super) gid: Gid,
    pub(super) groups: Vec<Gid>,
    /// `None` if the mask from before sudo is unknown.
    pub(super) umask: Option<Mode>,
}

impl Account {
    /// Becomes this user for good. The calling thread must be the only one.
    pub(super) fn assume(&self) -> io::Result<()> {
        set_thread_groups(&self.groups)?;
        set_thread_res_gid(self.gid, self.gid, self.gid)?;
        set_thread_res_uid(self.uid, self.uid, self.uid)?;
        if let Some(mask) = self.umask {
            umask(mask);
        }
        Ok(())
    }

    /// Runs `action` with this user's rights alone, while our other threads stay root.
    pub(crate) fn act<T: Send>(&self, action: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
        thread::scope(|scope| {
            let worker = thread::Builder::new().spawn_scoped(scope, || {
                self.lend_to_thread()?;
                action()
            })?;
            worker.join().unwrap_or_else(|cause| panic::resume_unwind(cause))
        })
    }

    fn lend_to_thread(&self) -> io::Result<()> {
        // Threads share one umask until they unshare it. Where seccomp forbids that, ours stands.
        if let Some(mask) = self.umask
            && unshare(CloneFlags::CLONE_FS).is_ok()
        {
            umask(mask);
        }
        set_thread_groups(&self.groups)?;
        set_thread_res_gid(None, self.gid, None)?;
        // The real and saved ids stay root's, so that the user cannot signal or trace this thread.
        // `setfsuid` would not do: it keeps root's access to /proc/sys and its freedom from quotas.
        set_thread_res_uid(None, self.uid, None)?;
        Ok(())
    }
}
