//! Turns the forked child into the command, or explains why that failed.

use std::env;
use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::error::LaunchError;
use super::invoker::Invoker;
use super::signals::Inherited;

/// Where the C library looks when `PATH` is unset.
const DEFAULT_PATH: &str = "/bin:/usr/bin";

/// Returns only on failure. There must be no other thread.
pub(super) fn exec(
    program: &OsStr,
    arguments: &[OsString],
    invoker: &Invoker,
    signals: Inherited,
) -> LaunchError {
    if let Err(error) = invoker.assume() {
        return LaunchError::ours(format!(
            "cannot switch to the user who ran sudo: {error}; \
             run gputrace without sudo, or from a root shell to run the command as root"
        ));
    }
    let mut command = Command::new(program);
    command.args(arguments).env_clear().envs(invoker.environment());
    // SAFETY: `exec` does not fork, so the hook runs in an ordinary process. It has to be a hook,
    // because `exec` resets SIGPIPE just before it.
    unsafe { command.pre_exec(move || signals.restore()) };
    explain(program, invoker, &command.exec())
}

fn explain(program: &OsStr, invoker: &Invoker, error: &io::Error) -> LaunchError {
    let name = program.display();
    let file = if program.as_encoded_bytes().contains(&b'/') {
        PathBuf::from(program)
    } else {
        // The error alone misleads: one unreadable directory in PATH makes it "permission denied".
        let search_path = invoker.var("PATH").unwrap_or(OsStr::new(DEFAULT_PATH));
        let mut candidates = env::split_paths(search_path).map(|folder| folder.join(program));
        match candidates.find(|candidate| candidate.is_file()) {
            Some(file) => file,
            None => return not_in_path(program, search_path),
        }
    };
    let path = file.display();
    match error.kind() {
        ErrorKind::NotFound if file.exists() => LaunchError::not_found(format!(
            "cannot run {path}: its interpreter was not found; check its `#!` line, \
             or for a binary the loader that `file {path}` names"
        )),
        ErrorKind::NotFound | ErrorKind::NotADirectory => LaunchError::not_found(format!(
            "cannot run {name}: file not found; check the path and the working directory"
        )),
        _ if file.is_dir() => {
            LaunchError::not_runnable(format!("cannot run {path}: it is a directory; name a program"))
        }
        ErrorKind::PermissionDenied => LaunchError::not_runnable(format!(
            "cannot run {path}: permission denied; make it executable with `chmod +x {path}`, \
             or put its interpreter before it"
        )),
        _ => LaunchError::not_runnable(format!(
            "cannot run {path}: {error}; check that it runs without gputrace"
        )),
    }
}

fn not_in_path(program: &OsStr, search_path: &OsStr) -> LaunchError {
    let name = program.display();
    let remedy = if Path::new(program).is_file() {
        format!("write ./{name} for the file in this directory")
    } else {
        "check the spelling, activate its environment, or give its full path".to_owned()
    };
    LaunchError::not_found(format!(
        "cannot run {name}: command not found in PATH ({}); {remedy}",
        search_path.display()
    ))
}
