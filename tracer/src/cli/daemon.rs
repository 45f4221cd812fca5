//! `gputrace daemon`: follows every GPU process of the host, and exports what each workload uses.

use std::{
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use hyper::body::Bytes;
use parking_lot::Mutex;

use super::{arguments::DaemonArguments, say, signals::Stop};
use crate::{
    capture::{Capture, HostSettings, sensors::host::own_cost},
    daemon::{
        history::{Entry, History},
        http::{self, Site},
    },
    fleet::Keepsake,
    render::prometheus::{self, Health},
};

const TICK: Duration = Duration::from_secs(1);
/// While workloads keep finishing, so that few of them and of their reports are in memory at once.
const BUSY_TICK: Duration = Duration::from_millis(20);
/// However many scrape, the ledger is read no more often than this.
const PAGE_LIFETIME: Duration = Duration::from_millis(100);
/// Summaries waiting for a slow disk; later ones are counted as errors.
const MAX_UNWRITTEN: usize = 1024;
const DISK_PATIENCE: Duration = Duration::from_secs(10);

struct Daemon {
    capture: Capture,
    health: Arc<Mutex<Health>>,
    page: Mutex<Option<(Instant, Bytes)>>,
}

impl Site for Daemon {
    fn metrics(&self) -> Bytes {
        let mut page = self.page.lock();
        page.take_if(|(made, _)| made.elapsed() > PAGE_LIFETIME);
        let render = || {
            let (cpu_seconds, resident_bytes, open_descriptors) = own_cost();
            let health = Health {
                cpu_seconds,
                resident_bytes,
                open_descriptors,
                probed_files: self.capture.probed_files(),
                ..*self.health.lock()
            };
            (Instant::now(), prometheus::render(&self.capture.snapshot(), &health).into())
        };
        page.get_or_insert_with(render).1.clone()
    }

    fn problem(&self) -> Option<String> {
        self.capture.is_stalled().then(|| "the thread that inspects processes has stalled".to_owned())
    }
}

pub fn run(options: &DaemonArguments) -> Result<u8> {
    let (runtime, stop) = Stop::catch()?;
    let listener = runtime.block_on(tokio::net::TcpListener::bind(&options.listen)).with_context(|| {
        format!("cannot listen on {}; give --listen a free ADDRESS:PORT of this host's", options.listen)
    })?;
    let history =
        (!options.no_history).then(|| History::open(&options.history, options.history_size)).transpose()?;
    let health = Arc::new(Mutex::new(Health {
        started_unix_seconds: std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64(),
        window_seconds: options.window.as_secs_f64(),
        history_bytes: history.as_ref().map_or(0, |history| history.bytes),
        ..Health::default()
    }));
    let capture = Capture::whole_host(&HostSettings {
        interval: options.interval,
        uses_probes: !options.no_probes,
        traces_faults: options.trace_faults,
        window: options.window,
        linger: options.linger,
        keeps_history: history.is_some(),
    })?;
    for (source, state) in capture.snapshot().sources {
        state.problem.into_iter().for_each(|problem| say(format_args!("{}: {problem}", source.name())));
    }
    let (keep, written) = start_writing(history, health.clone())?;
    let daemon = Arc::new(Daemon { capture, health, page: Mutex::default() });
    let store = |keepsakes: Vec<Keepsake>| {
        for keepsake in keepsakes {
            if !Entry::new(keepsake).is_ok_and(|entry| keep.try_send(entry).is_ok()) {
                daemon.health.lock().history_errors += 1;
            }
        }
    };

    say(format_args!("serving http://{}/metrics", listener.local_addr()?));
    let _ = sd_notify::notify(&[sd_notify::NotifyState::Ready]);
    runtime.block_on(async {
        let ticks = async {
            loop {
                let keepsakes = daemon.capture.tick();
                let pause = if keepsakes.is_empty() { TICK } else { BUSY_TICK };
                store(keepsakes);
                if daemon.problem().is_none() {
                    let _ = sd_notify::notify(&[sd_notify::NotifyState::Watchdog]);
                }
                tokio::time::sleep(pause).await;
            }
        };
        tokio::select! {
            _ = http::serve(listener, daemon.clone()) => {}
            () = ticks => {}
            () = stop.wait() => {}
        }
    });

    let probes = daemon.capture.finish(None);
    store(daemon.capture.close_workloads());
    drop(keep);
    let _ = written.recv_timeout(DISK_PATIENCE);
    probes.detach();
    Ok(0)
}

/// The second channel closes once the first is closed and everything is written.
fn start_writing(
    history: Option<History>,
    health: Arc<Mutex<Health>>,
) -> Result<(mpsc::SyncSender<Entry>, mpsc::Receiver<()>)> {
    let ((keep, entries), (done, written)) = (mpsc::sync_channel(MAX_UNWRITTEN), mpsc::channel());
    let write = move || {
        let _done = done;
        let Some(mut history) = history else { return };
        let mut was_failing = false;
        for entry in entries {
            let error = history.keep(entry).err();
            error
                .iter()
                .filter(|_| !was_failing)
                .for_each(|error| say(format_args!("cannot add to the history: {error}; tracing goes on")));
            was_failing = error.is_some();
            let mut health = health.lock();
            health.history_bytes = history.bytes;
            health.history_errors += u64::from(was_failing);
        }
    };
    std::thread::Builder::new().name("history".to_owned()).spawn(write)?;
    Ok((keep, written))
}
