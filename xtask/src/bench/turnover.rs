//! Checks that the daemon gives back what it took once very many processes and workloads have gone.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::Result;

use super::{Outcome, Rig, Row, Verdict, daemon::Daemon};

const BATCHES: usize = 50;
const BATCH_WORKLOADS: usize = 100;
const CHILDREN: usize = 20;
/// Code that has been paged in stays, and the allocator keeps a little.
const SLACK_MIB: f64 = 5.0;
/// An unused library keeps its probes for up to half a minute.
const PATIENCE: Duration = Duration::from_secs(40);

struct Holdings {
    rss_mib: f64,
    /// Descriptors, probed files, series and traced processes.
    counts: [u64; 4],
}

impl Holdings {
    fn of(daemon: &Daemon) -> Result<Self> {
        let (rss_mib, descriptors) = (daemon.memory_mib("VmRSS")?, daemon.descriptors()? as u64);
        let page = daemon.scrape()?;
        let [probed, traced] =
            ["gputrace_probed_files", "gputrace_traced_processes"].map(|name| page.sum(name));
        Ok(Self { rss_mib, counts: [descriptors, probed, page.values("").count() as u64, traced] })
    }

    fn is_back_to(&self, start: &Self) -> bool {
        self.counts == start.counts && self.rss_mib <= start.rss_mib + SLACK_MIB
    }
}

pub fn run(rig: &Rig) -> Result<Outcome> {
    let daemon = Daemon::start(rig, &["--linger", "2s"])?;
    // Until each source has been polled once.
    sleep(Duration::from_millis(1500));
    let before = Holdings::of(&daemon)?;
    let batches = rig.rounds(BATCHES);
    let workload = format!("exec {{ device 0 alloc a 2M repeat {CHILDREN} {{ vfork {{ }} join }} }}");
    let mut jobs = daemon.run(&format!(
        "repeat {batches} {{ repeat {BATCH_WORKLOADS} {{ vfork {{ {workload} }} join }} say batch }}"
    ))?;
    for _ in 0..batches {
        jobs.expect("batch")?;
        daemon.scrape()?;
    }
    jobs.finish(0)?;
    let deadline = Instant::now() + PATIENCE;
    let after = loop {
        sleep(Duration::from_secs(1));
        let now = Holdings::of(&daemon)?;
        if now.is_back_to(&before) || Instant::now() > deadline {
            break now;
        }
    };
    let [descriptors, probed, series, _] =
        [0, 1, 2, 3].map(|at| format!("{} to {}", before.counts[at], after.counts[at]));
    let files = walkdir::WalkDir::new(daemon.history.path()).into_iter().flatten();
    let names = files.map(|file| file.file_name().display().to_string());
    let (shared, own): (Vec<_>, Vec<_>) =
        names.filter(|name| name.ends_with(".json")).partition(|name| name.contains("_other_"));
    Ok(Outcome {
        rows: vec![Row {
            work: "The daemon: 100,000 short processes and 5,000 workloads come and go",
            target: format!("descriptors, probes and series as before; memory within {SLACK_MIB} MiB"),
            measured: format!(
                "descriptors {descriptors}, probed files {probed}, series {series}; {:.0} to {:.0} MiB, {:.0} at the most",
                before.rss_mib,
                after.rss_mib,
                daemon.memory_mib("VmHWM")?
            ),
            verdict: Verdict::met_if(after.is_back_to(&before)),
        }],
        method: format!(
            "each of {} workloads execs, loads the driver, allocates and starts {CHILDREN} children, one after \
             another, under `--linger 2s`. The daemon wrote {} summaries of one workload and {} for \
             those past its limit, counted {} that it could not write, \
             lost {} events and took {:.1} s of CPU.",
            batches * BATCH_WORKLOADS,
            own.len(),
            shared.len(),
            daemon.scrape()?.sum("gputrace_history_errors_total"),
            daemon.scrape()?.sum("gputrace_lost_events_total"),
            daemon.cpu_seconds()?,
        ),
    })
}
