//! Measures what the daemon costs on a full host, and on one ten times as full.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use testbed::{MIB, eventually};

use super::{
    Outcome, Rig, Row, Verdict,
    daemon::{DEVICES, Daemon},
    scale::LINEAR_RATIO,
    statistics::quantile,
};

const GPU_PROCESSES: u64 = 64;
const OTHER_PROCESSES: u64 = 2000;
const TARGET_CPU_PERCENT: f64 = 0.5;
const TARGET_RSS_MIB: f64 = 40.0;
const TARGET_SCRAPE_MS: f64 = 20.0;
/// The usual setting of Prometheus. The daemon's slowest chore comes round as often.
const SCRAPE_INTERVAL: Duration = Duration::from_secs(15);
/// Longer than the daemon keeps a page, so that each is made anew.
const BETWEEN_SCRAPES: Duration = Duration::from_millis(150);

struct Cost {
    cpu_percent: f64,
    rss_mib: f64,
    scrape_ms: f64,
    /// A long scrape waits its turn on a busy machine, so only this shows how the work grows.
    scrape_cpu_ms: f64,
}

impl Cost {
    fn words(&self) -> String {
        let Self { cpu_percent, rss_mib, scrape_ms, scrape_cpu_ms } = self;
        format!(
            "{cpu_percent:.2}% of a core, {rss_mib:.0} MiB, a scrape in {scrape_ms:.1} ms ({scrape_cpu_ms:.1} ms of CPU)"
        )
    }
}

pub fn run(rig: &Rig) -> Result<Outcome> {
    let (full, tenfold) = (measure(rig, 1)?, measure(rig, 10)?);
    let ratios @ [cpu, rss, scrape] = [
        tenfold.cpu_percent / full.cpu_percent,
        tenfold.rss_mib / full.rss_mib,
        tenfold.scrape_cpu_ms / full.scrape_cpu_ms,
    ];
    Ok(Outcome {
        rows: vec![
            Row {
                work: "The daemon: 8 GPUs, 64 GPU processes among 2,000 others",
                target: format!(
                    "at most {TARGET_CPU_PERCENT}% of a core, {TARGET_RSS_MIB} MiB, a scrape in {TARGET_SCRAPE_MS} ms"
                ),
                measured: full.words(),
                verdict: Verdict::met_if(
                    full.cpu_percent <= TARGET_CPU_PERCENT
                        && full.rss_mib <= TARGET_RSS_MIB
                        && full.scrape_ms <= TARGET_SCRAPE_MS,
                ),
            },
            Row {
                work: "The daemon: 640 GPU processes among 20,000 others",
                target: "no worse than linear".to_owned(),
                measured: format!("{}: {cpu:.1}, {rss:.1} and {scrape:.1} times a tenth's", tenfold.words()),
                verdict: Verdict::met_if(ratios.iter().all(|&ratio| ratio <= LINEAR_RATIO)),
            },
        ],
        method: format!(
            "the daemon has its default settings. Each GPU process is a C program and a workload of its own, and \
             allocates and frees once a second; the others sleep. CPU time is over {} s with one scrape, and includes \
             the simulated NVML's. Memory is the peak RSS, and the scrape is a median. Linear means at \
             most {LINEAR_RATIO} times the CPU time and memory for a tenth of the processes.",
            SCRAPE_INTERVAL.as_secs()
        ),
    })
}

fn measure(rig: &Rig, scale: u64) -> Result<Cost> {
    let daemon = Daemon::start(rig, &[])?;
    let mut others = daemon
        .run(&format!("repeat {} {{ fork {{ sleep 600000 }} }} wait ready", scale * OTHER_PROCESSES))?;
    others.expect("ready")?;
    // They start one by one, so that their calls are spread over each second.
    let on_device = |device| {
        format!(
            "repeat {} {{ fork {{ device {device} alloc a 2M meet repeat 600 {{ alloc b 4M free b sleep 1000 }} }} \
             meet sleep {} }} ",
            scale * GPU_PROCESSES / DEVICES,
            1000 / (scale * GPU_PROCESSES),
        )
    };
    let mut jobs = daemon.run(&((0..DEVICES).map(on_device).collect::<String>() + "wait ready"))?;
    jobs.expect("ready")?;
    eventually("the daemon has every job's peak", || {
        sleep(BETWEEN_SCRAPES);
        let page = daemon.scrape()?;
        let seen =
            page.values("gputrace_gpu_allocations_peak_bytes").filter(|&bytes| bytes >= (4 * MIB) as f64);
        Ok((seen.count() as u64 == scale * GPU_PROCESSES).then_some(()))
    })?;

    let (start, before_seconds) = (Instant::now(), daemon.cpu_seconds()?);
    sleep(SCRAPE_INTERVAL);
    let page = daemon.scrape()?;
    let cpu_percent = 100.0 * (daemon.cpu_seconds()? - before_seconds) / start.elapsed().as_secs_f64();
    ensure!(page.sum("gputrace_lost_events_total") == 0, "the daemon lost events");
    let (mut scrapes_ms, mut scrapes_cpu_ms) = (Vec::new(), Vec::new());
    for _ in 0..rig.rounds(21) {
        sleep(BETWEEN_SCRAPES);
        let (before_seconds, start) = (daemon.cpu_seconds()?, Instant::now());
        daemon.scrape()?;
        scrapes_ms.push(start.elapsed().as_secs_f64() * 1e3);
        // A running thread's time is not all counted until it stops.
        sleep(Duration::from_millis(2));
        scrapes_cpu_ms.push((daemon.cpu_seconds()? - before_seconds) * 1e3);
    }
    Ok(Cost {
        cpu_percent,
        rss_mib: daemon.memory_mib("VmHWM")?,
        scrape_ms: quantile(&scrapes_ms, 0.5),
        scrape_cpu_ms: quantile(&scrapes_cpu_ms, 0.5),
    })
}
