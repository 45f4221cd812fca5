//! The thread that empties the ring buffer. It waits for nothing but the ring.

use std::{
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use aya_log::EbpfLogger;
use parking_lot::Mutex;
use rustix::event::epoll;

use super::{probes::totals::KernelTotals, sink::Sink};

/// The programs wake the reader only for urgent records or a backlog; the rest wait this long.
const QUIET_INTERVAL: Duration = Duration::from_millis(100);

pub struct Reader {
    epoll: OwnedFd,
    totals: Arc<Mutex<KernelTotals>>,
    logger: Option<EbpfLogger<&'static dyn log::Log>>,
}

impl Reader {
    pub fn new(
        ring: impl AsFd,
        totals: Arc<Mutex<KernelTotals>>,
        logger: Option<EbpfLogger<&'static dyn log::Log>>,
    ) -> Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        // Edge-triggered, or a steady trickle of records would never let the thread sleep.
        epoll::add(
            &epoll,
            ring,
            epoll::EventData::new_u64(0),
            epoll::EventFlags::IN | epoll::EventFlags::ET,
        )?;
        Ok(Self { epoll, totals, logger })
    }

    pub fn run(mut self, sink: &Sink) {
        let timeout = QUIET_INTERVAL.try_into().ok();
        let mut events = Vec::with_capacity(1);
        loop {
            events.clear();
            let _ = epoll::wait(&self.epoll, rustix::buffer::spare_capacity(&mut events), timeout.as_ref());
            sink.read(|_| ());
            self.totals.lock().read_tree(sink);
            if let Some(logger) = &mut self.logger {
                logger.flush();
            }
        }
    }
}
