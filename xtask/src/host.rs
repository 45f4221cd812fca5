//! Gets what a command needs from this machine: root, system packages and a GPU.

use std::{env, ffi::OsString, path::Path, process::Command};

use anyhow::{Context, Result, ensure};
use testbed::{find_program, gputrace_binary};

/// With these set, gputrace gives a job the invoking user's environment and not the one we chose.
pub const SUDO_VARIABLES: [&str; 4] = ["SUDO_COMMAND", "SUDO_GID", "SUDO_UID", "SUDO_USER"];

/// A Debian package, and a shell command that succeeds where it or its like is installed.
pub struct Package {
    name: &'static str,
    test: &'static str,
}

pub const BPFTRACE: Package = Package { name: "bpftrace", test: "command -v bpftrace" };
pub const CHROMIUM: Package = Package { name: "chromium", test: "command -v chromium" };
pub const GO: Package = Package { name: "golang-go", test: "command -v go" };
pub const PROCPS: Package = Package { name: "procps", test: "command -v pkill" };
pub const SUDO: Package = Package { name: "sudo", test: "command -v sudo" };
pub const SYSTEMD: Package = Package { name: "systemd", test: "command -v systemd-analyze" };
pub const TMUX: Package = Package { name: "tmux", test: "command -v tmux" };
pub const VENV: Package = Package {
    name: "python3-venv",
    test: "/usr/bin/python3 -c 'import ensurepip' || python3 -c 'import ensurepip'",
};

pub fn install(packages: &[Package]) -> Result<()> {
    let missing: Vec<_> = packages
        .iter()
        .filter(|package| !succeeds(Command::new("sh").args(["-c", package.test])))
        .map(|package| package.name)
        .collect();
    if missing.is_empty() {
        return Ok(());
    }
    let remedy = || format!("install {} and try again", missing.join(", "));
    ensure!(find_program("apt-get").is_some(), remedy());
    let apt_get = |arguments: &[&str]| {
        let mut command = Command::new(if is_root() { "env" } else { "sudo" });
        command.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]).args(arguments);
        // Standard output is kept for results.
        crate::run(command.stdout(std::io::stderr())).with_context(remedy)
    };
    apt_get(&["update"])?;
    apt_get(&[&["install", "--no-install-recommends"], &missing[..]].concat())
}

pub fn succeeds(command: &mut Command) -> bool {
    command.output().is_ok_and(|output| output.status.success())
}

pub fn has_gpu() -> bool {
    Path::new("/dev/nvidia0").exists() || succeeds(Command::new("nvidia-smi").arg("--list-gpus"))
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// May ask for a password.
pub fn can_sudo() -> bool {
    Command::new("sudo").arg("true").status().is_ok_and(|status| status.success())
}

/// The words that run a program as root with our environment, and with gputrace already built,
/// so that root leaves nothing in the target directory or the home directory.
pub fn sudo_prefix() -> Result<Vec<OsString>> {
    let mut words = Vec::from(["sudo", "--preserve-env", "--set-home", "env"].map(OsString::from));
    words.extend(SUDO_VARIABLES.map(|name| format!("--unset={name}").into()));
    let mut variables =
        vec![("PATH", env::var_os("PATH").unwrap_or_default()), ("GPUTRACE_BIN", gputrace_binary()?.into())];
    if env::var_os("GPUTRACE_CACHE").is_some() {
        // A cache must belong to the user who fills it.
        variables.push(("GPUTRACE_CACHE", testbed::cache_directory()?.join("root").into()));
    }
    words.extend(
        variables.into_iter().map(|(name, value)| OsString::from_iter([name.into(), "=".into(), value])),
    );
    Ok(words)
}

/// Replaces this process with the same command run as root.
pub fn become_root() -> Result<()> {
    use std::os::unix::process::CommandExt;
    if is_root() {
        return Ok(());
    }
    let prefix = sudo_prefix()?;
    let mut command = Command::new(&prefix[0]);
    command.args(&prefix[1..]).arg(env::current_exe()?).args(env::args_os().skip(1));
    Err(command.exec()).context("this needs root, and sudo cannot be run")
}
