//! What `cargo xtask package` makes does the main job, and the unit's capabilities are enough.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use libtest_mimic::Trial;
use testbed::{MIB, OldGlibc, Output, Process, eventually};

use crate::harness::{Machine, Need, await_polls, gputrace_path, trials};
use crate::report::Report;

const UNIT: &str = include_str!("../../deploy/gputrace.service");
const SPIKE: &str = "alloc a 100M alloc b 2G sleep 1 free b";
const SPIKE_BYTES: u64 = 2148 * MIB;
const OWNER: u32 = 54321;

/// Sends changes to the system's directories to memory, and hides systemd, so that none is told.
const THROWAWAY_SYSTEM: &str = r#"set -e; mkdir layers; mount -t tmpfs layers layers
    for directory in /etc /usr /var/lib /var/log; do
        layer=layers$directory; mkdir -p "$layer/upper" "$layer/work"
        mount -t overlay overlay -o "lowerdir=$directory,upperdir=$layer/upper,workdir=$layer/work" $directory
    done
    mount -t tmpfs run /run; echo ready; read -r line"#;

pub fn trials() -> Vec<Trial> {
    let mut trials = trials![&[Need::Root, Need::Packages, Need::Program("systemd-analyze")];
        the_deb_installs_traces_and_leaves,
    ];
    trials.extend(trials![&[Need::Root, Need::Packages]; the_tarball_traces_on_the_oldest_glibc]);
    trials.extend(trials![&[Need::Root]; the_units_capabilities_reach_another_users_job]);
    trials
}

fn package(ending: &str) -> Result<PathBuf> {
    let packages = std::env::var_os("GPUTRACE_PACKAGES").unwrap_or_default();
    let mut packages = std::env::split_paths(&packages);
    packages.find(|path| path.to_string_lossy().ends_with(ending)).context("no such package")
}

fn run(command: &mut Command) -> Result<Output> {
    Process::spawn(command)?.finish(0)
}

/// `gputrace` is a command that runs it on that machine.
fn assert_traces(machine: &Machine, mut gputrace: Command) -> Result<()> {
    let path = machine.scratch.path().join("report.json");
    let output =
        run(gputrace.arg("-o").arg(&path).arg("--").args(machine.script(&format!("device 0 {SPIKE}"))))?;
    let report = Report::parse(&fs::read_to_string(path)?, output)?;
    report.tree().peak("gpu_allocations").assert_exact(SPIKE_BYTES);
    // NVML is loaded at run time, which a wrongly linked binary could not do.
    assert_eq!(report.list("devices")[0]["name"], testbed::Gpu::NAME);
    Ok(())
}

/// Runs a program in the namespaces that `unshare` made.
fn inside(machine: &Machine, unshare: &Process, program: impl AsRef<Path>) -> Command {
    let namespaces = format!("/proc/{}/ns", unshare.pid());
    let mut command = machine.command("nsenter");
    command.args([format!("--mount={namespaces}/mnt"), format!("--pid={namespaces}/pid_for_children")]);
    command.arg(program.as_ref());
    command
}

fn unshare(machine: &Machine) -> Command {
    let mut command = machine.command("unshare");
    command.args(["--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]);
    command
}

fn the_deb_installs_traces_and_leaves() -> Result<()> {
    let machine = Machine::new()?;
    let deb = machine.copy_in(&package(".deb")?, "gputrace.deb")?;
    let mut system = Process::spawn(unshare(&machine).args(["sh", "-c", THROWAWAY_SYSTEM]))?;
    system.expect("ready")?;
    let shell = |script: &str| run(inside(&machine, &system, "bash").args(["-ec", script]));

    // A slim system's dpkg is told to leave the manual out.
    run(inside(&machine, &system, "dpkg").args(["--path-include=*", "--install"]).arg(deb))?;
    assert_traces(&machine, inside(&machine, &system, "/usr/bin/gputrace"))?;
    let page = shell("zcat /usr/share/man/man1/gputrace-daemon.1.gz")?.stdout.concat();
    assert!(page.contains(r"\-\-listen"), "{page}");
    let completion = shell(
        ". /usr/share/bash-completion/completions/gputrace
        COMP_WORDS=(gputrace daemon --lis) COMP_CWORD=2; _gputrace gputrace --lis daemon; echo $COMPREPLY",
    )?;
    assert_eq!(completion.stdout, ["--listen"]);
    let closed = shell("find $(dpkg --listfiles gputrace | grep gputrace) ! -user root -o ! -perm -o=r")?;
    assert!(closed.stdout.is_empty(), "{closed}");

    // It only warns of a setting that it does not understand.
    let verified = shell("systemd-analyze verify --man=no /usr/lib/systemd/system/gputrace.service")?;
    assert!(!verified.stderr.concat().contains("gputrace"), "{verified}");
    assert!(shell("find /etc/systemd -name gputrace.service")?.stdout.is_empty(), "it was enabled");

    shell("mkdir -p /var/lib/gputrace; dpkg --purge gputrace")?;
    shell("for path in /usr/bin /usr/share /var/lib; do test ! -e $path/gputrace; done").map(drop)
}

fn the_tarball_traces_on_the_oldest_glibc() -> Result<()> {
    let machine = Machine::new()?;
    run(machine.command("tar").args(["--strip-components=1", "-xf"]).arg(package(".tar.gz")?))?;
    let unit = fs::read_to_string(machine.scratch.path().join("lib/systemd/system/gputrace.service"))?;
    assert!(unit.contains("\nExecStart=/usr/local/bin/gputrace daemon"), "{unit}");

    let glibc = OldGlibc::install()?;
    let mut gputrace = machine.command(glibc.loader());
    // The option replaces the machine's library path for gputrace, and the job keeps that.
    let libraries =
        std::env::join_paths([&glibc.libraries(), &glibc.gcc_libraries, &machine.simulator.nvml_directory])?;
    gputrace.arg("--library-path").arg(libraries).arg(machine.scratch.path().join("bin/gputrace"));
    assert_traces(&machine, gputrace)
}

/// The unit's bounding set, as `setpriv` spells it.
fn bounding_set() -> Result<String> {
    let names = UNIT.lines().find_map(|line| line.strip_prefix("CapabilityBoundingSet="));
    let names = names.context("the unit keeps every capability")?;
    Ok(format!("--bounding-set=-all,{}", names.replace("CAP_", "+").replace(' ', ",").to_lowercase()))
}

fn the_units_capabilities_reach_another_users_job() -> Result<()> {
    let machine = Machine::new()?;
    let (home, history) = (machine.scratch.path().join("home"), machine.scratch.path().join("history"));
    fs::create_dir(&home)?;
    machine.copy_in(&machine.simulator.library("libcuda.so.1"), "home/libcuda.so.1")?;
    fs::set_permissions(&home, Permissions::from_mode(0o700))?;
    chown(&home, Some(OWNER), Some(OWNER))?;

    let mut command = unshare(&machine);
    command.args(["setpriv", "--no-new-privs", "--inh-caps=-all", &bounding_set()?]).arg(gputrace_path()?);
    command.args(["daemon", "--listen=127.0.0.1:0", "--interval=200ms", "--history"]).arg(&history);
    let mut daemon = Process::spawn(&mut command)?;
    daemon.expect_on_stderr("gputrace: serving")?;

    let mut command = inside(&machine, &daemon, "setpriv");
    command.args([&format!("--reuid={OWNER}"), &format!("--regid={OWNER}"), "--clear-groups"]);
    command.args(machine.script(&format!("device 0 wait ready {SPIKE} wait done")));
    let mut job = Process::spawn(command.env("LD_LIBRARY_PATH", &home))?;
    job.expect("ready")?;
    await_polls();
    job.advance_to("done")?;
    let output = job.finish(0)?;

    let summary = eventually("a summary is written", || {
        let mut paths = fs::read_dir(&history)?.flatten().map(|entry| entry.path());
        Ok(paths.find(|path| path.extension().is_some_and(|extension| extension == "json")))
    })
    .with_context(|| daemon.output().to_string())?;
    assert_eq!(summary.metadata()?.uid(), OWNER);
    Report::parse(&fs::read_to_string(summary)?, output)?
        .tree()
        .peak("gpu_allocations")
        .assert_bytes(SPIKE_BYTES);
    Ok(())
}
