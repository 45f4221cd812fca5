//! Whatever happens to gputrace, the job runs on and its code is left as it was.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use libtest_mimic::Trial;
use rustix::process::Signal;
use testbed::{Process, eventually};

use crate::harness::{Job, Machine, Need, await_polls, trials};

/// From before gputrace has parsed its arguments until well after it has attached.
const KILL_DELAYS_MS: [u64; 10] = [0, 2, 5, 10, 20, 40, 80, 120, 200, 400];
const KILLED: i32 = 128 + Signal::KILL.as_raw();

pub fn trials() -> Vec<Trial> {
    trials![&[Need::Root];
        sigkill_at_any_moment_of_an_attach_leaves_no_probe,
        sigkill_leaves_a_launched_job_running,
        sigkill_during_a_launch_leaves_nothing_waiting,
        no_probes_means_none,
    ]
}

/// A machine with its own copy of the driver, which no other test's gputrace has probed.
pub struct Isolated {
    pub machine: Machine,
    pub driver: PathBuf,
}

impl Isolated {
    pub fn new() -> Result<Self> {
        let machine = Machine::new()?;
        let driver = machine.copy_in(&machine.simulator.library("libcuda.so.1"), "libcuda.so.1")?;
        let directories = [machine.scratch.path(), &machine.simulator.nvml_directory];
        let library_path = std::env::join_paths(directories)?;
        Ok(Self { machine: machine.with("LD_LIBRARY_PATH", library_path), driver: driver.canonicalize()? })
    }

    /// Is in a probed call for much of the time, and dies if one fails.
    fn busy_job(&self) -> Job {
        self.machine.script(
            "device 0
            thread { device 0 repeat 1000000 { repeat 200 { alloc a 2M free a } sleep 1 } }
            wait ready repeat 1000 { alloc b 2M free b wait alive }",
        )
    }

    fn await_no_probe(&self, pid: u64) -> Result<()> {
        eventually("the probes are gone", || Ok((!is_patched(pid, &self.driver)?).then_some(())))
    }
}

/// Whether the library's code in the process differs from the file, as a uprobe makes it.
pub fn is_patched(pid: u64, library: &Path) -> Result<bool> {
    let maps = fs::read_to_string(format!("/proc/{pid}/maps"))?;
    let mapping = maps
        .lines()
        .find(|line| line.contains(" r-xp ") && line.ends_with(&*library.to_string_lossy()))
        .context("the library is not mapped")?;
    let fields: Vec<_> = mapping.split(' ').collect();
    let (start, end) = fields[0].split_once('-').context("no address range")?;
    let [start, end, offset] = [start, end, fields[2]].map(|hex| u64::from_str_radix(hex, 16));
    let (start, end) = (start?, end?);

    let mut in_memory = vec![0; usize::try_from(end - start)?];
    let mut on_disk = in_memory.clone();
    File::open(format!("/proc/{pid}/mem"))?.read_exact_at(&mut in_memory, start)?;
    File::open(library)?.read_exact_at(&mut on_disk, offset?)?;
    Ok(in_memory != on_disk)
}

fn kill(tracer: &mut Process) -> Result<()> {
    tracer.signal(Signal::KILL)?;
    tracer.finish(KILLED).map(drop)
}

fn sigkill_at_any_moment_of_an_attach_leaves_no_probe() -> Result<()> {
    let isolated = Isolated::new()?;
    let mut job = isolated.machine.start_ready(&isolated.busy_job())?;
    let pid = job.pid();

    let mut tracer = isolated.machine.attach(&[], &job)?;
    assert!(is_patched(pid, &isolated.driver)?, "this test cannot see probes");
    kill(&mut tracer.process)?;
    isolated.await_no_probe(pid)?;

    for delay_ms in KILL_DELAYS_MS {
        let mut command = isolated.machine.gputrace()?;
        let mut tracer = Process::spawn(command.args(["--pid", &pid.to_string()]))?;
        thread::sleep(Duration::from_millis(delay_ms));
        kill(&mut tracer)?;
        isolated.await_no_probe(pid)?;
        job.advance_to("alive")?;
    }
    job.finish(0).map(drop)
}

fn sigkill_leaves_a_launched_job_running() -> Result<()> {
    let isolated = Isolated::new()?;
    let mut tracer = isolated.machine.launch(&[], &isolated.busy_job())?.process;
    let pid = tracer.expect("ready")?.parse()?;
    assert!(is_patched(pid, &isolated.driver)?, "this test cannot see probes");
    tracer.signal(Signal::KILL)?;
    isolated.await_no_probe(pid)?;
    tracer.advance_to("alive")?;
    tracer.finish(KILLED).map(drop)
}

/// The output ends only when every process that gputrace started has ended.
fn sigkill_during_a_launch_leaves_nothing_waiting() -> Result<()> {
    let isolated = Isolated::new()?;
    for delay_ms in KILL_DELAYS_MS {
        let mut tracer = isolated.machine.launch(&[], &isolated.busy_job())?.process;
        thread::sleep(Duration::from_millis(delay_ms));
        kill(&mut tracer)?;
    }
    Ok(())
}

fn no_probes_means_none() -> Result<()> {
    let isolated = Isolated::new()?;
    let job = isolated.machine.start_ready(&isolated.busy_job())?;
    let tracer = isolated.machine.attach(&["--no-probes"], &job)?;
    await_polls();
    assert!(!is_patched(job.pid(), &isolated.driver)?);
    for descriptor in fs::read_dir(format!("/proc/{}/fd", tracer.process.pid()))? {
        // A descriptor may be closed between the listing and the look.
        let target = fs::read_link(descriptor?.path()).unwrap_or_default();
        let target = target.to_string_lossy();
        assert!(!target.contains(":bpf") && !target.contains("[perf_event]"), "{target}");
    }
    tracer.interrupt().map(drop)
}
