//! Recordings made by every release so far still open. `UPDATE_EXPECTED=1` makes this release's.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;
use testbed::{MIB, Process, Torch};

use crate::harness::{Job, Machine, gputrace_path, trials};
use crate::report::{Report, total};

const DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/recordings");

/// Older files hold these workloads, so add one rather than change one.
struct Fixture {
    name: &'static str,
    options: &'static [&'static str],
    job: fn(&Machine) -> Job,
    check: fn(&Report),
}

const FIXTURES: [Fixture; 2] = [
    Fixture {
        name: "driver",
        options: &[],
        job: |machine| {
            machine.script(
                "device 0 alloc a 1000M async b 64M managed c 32M pinned d 16M free a \
                 device 1 alloc e 600M sleep 1200",
            )
        },
        check: |report| {
            for (metric, mib) in [("gpu_allocations", 1064), ("gpu_managed", 32), ("host_pinned", 16)] {
                report.tree().peak(metric).assert_bytes(mib * MIB);
            }
            report.device(1).peak("gpu_allocations").assert_exact(600 * MIB);
            report.device(1).peak("gpu_process").assert_bytes(900 * MIB);
        },
    },
    Fixture {
        name: "torch",
        options: &["--stacks", "--phases"],
        job: |machine| {
            machine
                .tensors("alloc a 100M push step alloc b 200M free b pop alloc c 400M overflow 20G sleep 300")
        },
        check: |report| {
            report.tree().peak("torch_allocated").assert_exact(500 * MIB);
            report.tree().peak("torch_reserved").assert_exact(700 * MIB);
            report.phase("step").peak("torch_allocated").assert_exact(300 * MIB);
            assert_eq!(total(report.list("holders"), "bytes"), 500 * MIB);
            assert_eq!(report.list("holders")[0]["stack"][0]["function"], "alloc");
            report.only("failed_allocations");
        },
    },
];

pub fn trials() -> Vec<Trial> {
    trials![&[]; every_releases_recordings_open]
}

fn every_releases_recordings_open() -> Result<()> {
    if std::env::var_os("UPDATE_EXPECTED").is_some() {
        FIXTURES.iter().try_for_each(make)?;
    }
    let machine = Machine::new()?;
    let mut opened = 0;
    for entry in fs::read_dir(DIRECTORY)? {
        let path = entry?.path();
        let is_its = |it: &&Fixture| path.to_string_lossy().ends_with(&format!("-{}.gputrace", it.name));
        let fixture =
            FIXTURES.iter().find(is_its).with_context(|| format!("{} is unknown", path.display()))?;
        fs::copy(&path, machine.path("fixture.gputrace"))?;
        (fixture.check)(&machine.replay("fixture.gputrace", 0)?);
        opened += 1;
    }
    ensure!(opened >= FIXTURES.len(), "fixtures are missing; run this test as root with UPDATE_EXPECTED=1");
    Ok(())
}

/// The job sees the cache at /mnt, so that no path in its stacks is this machine's.
fn make(fixture: &Fixture) -> Result<()> {
    let machine = Machine::with_torch(&Torch::versions()[0])?;
    let cache = testbed::cache_directory()?.display().to_string();
    let moved = |text: &std::ffi::OsStr| text.to_string_lossy().replace(&cache, "/mnt");
    let version = Process::spawn(machine.command(gputrace_path()?).arg("--version"))?.expect("gputrace")?;
    let mut command = machine.gputrace_after(&format!("hostname example; mount --bind '{cache}' /mnt"))?;
    command.envs(machine.gpu.env().iter().map(|(name, value)| (name, moved(value))));
    command.args(fixture.options).args(["-o", "made.gputrace", "--"]);
    Process::spawn(command.args((fixture.job)(&machine).iter().map(|word| moved(word))))?.finish(0)?;
    fs::create_dir_all(DIRECTORY)?;
    let name = format!("{version}-{}.gputrace", fixture.name);
    Ok(fs::write(Path::new(DIRECTORY).join(name), machine.read("made.gputrace")?)?)
}
