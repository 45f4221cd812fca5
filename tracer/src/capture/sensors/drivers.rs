//! Polls each vendor's driver on a thread of its own, so that a hung one costs only its own figures.

use std::{
    sync::{Arc, OnceLock, mpsc},
    time::{Duration, Instant},
};

use anyhow::Result;

use super::{
    amd, intel,
    list_schedule::{ListSchedule, Need},
    nvml,
};
use crate::{
    capture::{clock::now_ns, sink::Sink, spawn},
    model::{
        event::What,
        host::{Device, Vendor},
    },
};

/// Requests that come faster than this are looked into together.
const REQUEST_GAP_NS: u64 = 5_000_000;

/// One vendor's readings. Each method submits its own events, and its source's state.
pub trait Driver {
    /// Each device's memory and utilisation.
    fn read_totals(&mut self, sink: &Sink);

    /// What each process holds on each device.
    fn list(&mut self, sink: &Sink);
}

pub struct Opened {
    pub version: Option<String>,
    pub cuda_version: Option<String>,
    /// In the order in which the vendor's runtime numbers them, where that is fixed.
    pub devices: Vec<Device>,
    pub driver: Box<dyn Driver>,
}

/// None on a host with no device of this vendor's.
pub fn open(vendor: Vendor) -> Result<Option<Opened>, String> {
    match vendor {
        Vendor::Nvidia => nvml::open(),
        Vendor::Amd => amd::open(),
        Vendor::Intel => intel::open(),
    }
}

enum Request {
    ListSoon,
    /// An allocation was refused, and the ledger knows whether a list would help to explain it.
    Refused,
    /// Poll everything now, and answer.
    Poll(mpsc::Sender<()>),
}

/// Set once the driver has listed them.
type Listed = Arc<OnceLock<Vec<Device>>>;

#[derive(Clone)]
#[cfg_attr(test, derive(Default))]
pub struct Drivers(Vec<(Vendor, mpsc::Sender<Request>, Listed)>);

impl Drivers {
    pub fn start(sink: &Arc<Sink>, interval: Duration) -> Result<Self> {
        let start = |vendor: Vendor| {
            let (sender, requests) = mpsc::channel();
            let devices = Arc::new(OnceLock::new());
            let shared = devices.clone();
            spawn("driver", sink, move |sink| match open(vendor) {
                Ok(Some(Opened { version, cuda_version, devices, mut driver })) => {
                    sink.submit(What::Driver { vendor, version, cuda_version, devices: devices.clone() });
                    let _ = shared.set(devices);
                    poll(driver.as_mut(), sink, &requests, interval);
                }
                Ok(None) => {}
                Err(problem) => sink.source(vendor.source(), Some(problem)),
            })?;
            Ok((vendor, sender, devices))
        };
        Vendor::ALL.into_iter().map(start).collect::<Result<_>>().map(Self)
    }

    /// None until the driver has listed them.
    pub fn devices(&self, vendor: Vendor) -> Option<&[Device]> {
        self.0[vendor as usize].2.get().map(Vec::as_slice)
    }

    /// Asks for the process lists sooner than they are due.
    pub fn list_soon(&self) {
        self.0.iter().for_each(|(_, requests, _)| drop(requests.send(Request::ListSoon)));
    }

    pub fn note_refusal(&self) {
        self.0.iter().for_each(|(_, requests, _)| drop(requests.send(Request::Refused)));
    }

    /// Polls every driver now, and returns the vendors that did not answer in time.
    pub fn poll(&self, patience: Duration) -> Vec<Vendor> {
        let deadline = Instant::now() + patience;
        let ask = |(vendor, requests, _): &(Vendor, mpsc::Sender<Request>, _)| {
            let (answer, answered) = mpsc::channel();
            // Without a driver the thread has gone, and the answer's channel closes at once.
            drop(requests.send(Request::Poll(answer)));
            (*vendor, answered)
        };
        let asked: Vec<_> = self.0.iter().map(ask).collect();
        let is_silent = |answered: &mpsc::Receiver<()>| {
            answered.recv_timeout(deadline.saturating_duration_since(Instant::now()))
                == Err(mpsc::RecvTimeoutError::Timeout)
        };
        asked.into_iter().filter(|(_, answered)| is_silent(answered)).map(|(vendor, _)| vendor).collect()
    }
}

fn poll(driver: &mut dyn Driver, sink: &Sink, requests: &mpsc::Receiver<Request>, interval: Duration) {
    let interval_ns = interval.as_nanos() as u64;
    let mut schedule = ListSchedule::new(interval_ns);
    let (mut looked_ns, mut tick_ns) = (0, now_ns() + interval_ns);
    let (mut wake_ns, mut is_asked) = (tick_ns, false);
    loop {
        let answer = match requests.recv_timeout(Duration::from_nanos(wake_ns.saturating_sub(now_ns()))) {
            Ok(Request::Poll(answer)) => Some(answer),
            Ok(request) => {
                is_asked |= matches!(request, Request::ListSoon);
                wake_ns = wake_ns.min(looked_ns + REQUEST_GAP_NS);
                None
            }
            Err(mpsc::RecvTimeoutError::Timeout) => None,
            Err(mpsc::RecvTimeoutError::Disconnected) => return,
        };
        let now_ns = now_ns();
        if answer.is_none() && now_ns < wake_ns {
            continue;
        }
        let need = sink.read(|ledger| match answer {
            Some(_) => Need::Demand,
            None if ledger.failures.awaits_charges() => Need::Failure,
            None if is_asked || ledger.wants_charges() => Need::Context,
            None => Need::Routine,
        });
        if schedule.grant(need, now_ns) {
            is_asked = false;
            driver.list(sink);
        }
        if answer.is_some() || now_ns >= tick_ns {
            tick_ns = now_ns + interval_ns;
            driver.read_totals(sink);
        }
        (looked_ns, wake_ns) = (now_ns, tick_ns);
        if let Some(answer) = answer {
            let _ = answer.send(());
        }
    }
}
