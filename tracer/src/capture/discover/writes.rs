//! Hears when a probed file is written to.
//!
//! A probe belongs to an inode and an offset. If the file is overwritten in place, the kernel puts
//! it into the next process that maps the file, in the middle of whatever instruction is there now.

use std::{
    fs::File,
    mem::MaybeUninit,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

/// The same for every version of one inode.
pub type Watch = i32;

pub struct Writes(OwnedFd);

impl Writes {
    pub fn listen() -> Option<Self> {
        inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok().map(Self)
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }

    /// Only the first write is announced.
    pub fn watch(&self, file: &File) -> Option<Watch> {
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        inotify::add_watch(&self.0, path, WatchFlags::MODIFY | WatchFlags::ONESHOT).ok()
    }

    pub fn forget(&self, watch: Watch) {
        let _ = inotify::remove_watch(&self.0, watch);
    }

    pub fn take(&self) -> Vec<Watch> {
        let mut buffer = [MaybeUninit::uninit(); 1024];
        let (mut reader, mut written) = (inotify::Reader::new(&self.0, &mut buffer), Vec::new());
        while let Ok(event) = reader.next() {
            written.extend(event.events().contains(ReadFlags::MODIFY).then_some(event.wd()));
        }
        written
    }
}
