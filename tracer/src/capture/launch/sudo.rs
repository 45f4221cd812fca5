//! Finds the sudo that started us, and reads from it what it withheld.

use std::env;
use std::ffi::{OsStr, OsString};
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use procfs::process::Process;
use rustix::fs::{FileType, fchown, fstat, major, minor};
use rustix::process::{Gid, Uid};

/// What the kernel calls the original sudo and its Rust rewrite, as distributions install them.
const PROGRAM_NAMES: [&str; 3] = ["sudo", "sudo.ws", "sudo-rs"];

/// The user and group that ran `sudo … gputrace …`, if that is how we were started.
///
/// Everything in a root shell or a script under sudo inherits `SUDO_UID` too. There every other
/// command runs as root, in an environment that the user may have set up since, so ours does also.
pub(super) fn requester() -> Option<(Uid, Gid)> {
    let id = |name| {
        let id: u32 = env::var(name).ok()?.parse().ok()?;
        (id != u32::MAX).then_some(id)
    };
    let ids = (Uid::from_raw(id("SUDO_UID")?), Gid::from_raw(id("SUDO_GID")?));
    let command = env::var_os("SUDO_COMMAND")?;
    let program = env::args_os().next()?;
    let named = words(command.as_bytes()).any(|word| names(word, &program));
    named.then_some(ids)
}

/// The sudo process that the user started.
pub(super) struct Sudo {
    process: Process,
    /// With `use_pty`, the fork of it that leads a new session on a terminal of sudo's making.
    monitor: Option<Process>,
}

impl Sudo {
    /// Looks among our ancestors, past wrappers such as `timeout`, for the sudo that `user` ran.
    pub(super) fn find(user: Uid) -> Option<Self> {
        let mut nearest = parent(&Process::myself().ok()?)?;
        loop {
            let status = nearest.status().ok()?;
            if status.euid != 0 {
                return None;
            }
            if PROGRAM_NAMES.contains(&status.name.as_str()) {
                // Some versions make root their real user. Any third user's secrets are not ours.
                if ![0, user.as_raw()].contains(&status.ruid) {
                    return None;
                }
                break;
            }
            nearest = parent(&nearest)?;
        }
        let arguments = read(&nearest, "cmdline").ok()?;
        let forked_from =
            parent(&nearest).filter(|parent| read(parent, "cmdline").is_ok_and(|theirs| theirs == arguments));
        Some(match forked_from {
            Some(process) => Self { process, monitor: Some(nearest) },
            None => Self { process: nearest, monitor: None },
        })
    }

    /// The process that ran sudo, if it is `user`'s. Sudo replaces its own groups, umask and
    /// limits, so only this one still has them.
    pub(super) fn caller(&self, user: Uid) -> Option<Process> {
        parent(&self.process).filter(|caller| {
            let status = caller.status();
            status.is_ok_and(|status| [status.ruid, status.euid] == [user.as_raw(); 2])
        })
    }

    /// The environment that sudo was given, with the assignments on its command line.
    ///
    /// The loader hides `LD_LIBRARY_PATH` and the like from a setuid program by dropping pointers
    /// to them. The kernel shows the strings themselves, which are all still there.
    pub(super) fn environment(&self) -> io::Result<Vec<(OsString, OsString)>> {
        let block = read(&self.process, "environ")?;
        let mut variables: Vec<_> = block
            .split(|&byte| byte == 0)
            .filter_map(assignment)
            .map(|(name, value)| (name.to_owned(), value.to_owned()))
            .collect();

        // The values come from our own environment, since a shell may have expanded them.
        let program = env::args_os().next().unwrap_or_default();
        let arguments = read(&self.process, "cmdline")?;
        let assigned = assigned_names(&arguments, &program)
            .filter_map(|name| Some((name.to_owned(), env::var_os(name)?)));
        variables.extend(assigned);
        Ok(variables)
    }

    /// The major and minor numbers of the terminal that sudo made for us, if it made one.
    pub(super) fn terminal(&self) -> Option<(i32, i32)> {
        let monitor = self.monitor.as_ref()?.stat().ok()?;
        (monitor.session == monitor.pid).then(|| monitor.tty_nr())
    }

    /// Gives `user` that terminal, so that the job can open `/dev/stderr`.
    pub(super) fn hand_over_terminal(&self, user: Uid) -> io::Result<()> {
        let Some((terminal_major, terminal_minor)) = self.terminal() else {
            return Ok(());
        };
        for stream in [io::stdin().as_fd(), io::stdout().as_fd(), io::stderr().as_fd()] {
            let file = fstat(stream)?;
            if FileType::from_raw_mode(file.st_mode) == FileType::CharacterDevice
                && major(file.st_rdev) == terminal_major.cast_unsigned()
                && minor(file.st_rdev) == terminal_minor.cast_unsigned()
            {
                return Ok(fchown(stream, Some(user), None)?);
            }
        }
        Ok(())
    }
}

fn parent(process: &Process) -> Option<Process> {
    Process::new(process.stat().ok()?.ppid).ok()
}

/// Reads a file of a process as bytes: arguments and variables need not be UTF-8.
fn read(process: &Process, name: &str) -> io::Result<Vec<u8>> {
    let mut file = process.open_relative(name).map_err(io::Error::other)?;
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Splits a command line, and roughly any shell script within it.
fn words(command: &[u8]) -> impl Iterator<Item = &[u8]> {
    command.split(|byte| b"\0 \t\n;&|()'\"".contains(byte))
}

fn names(word: &[u8], program: &OsStr) -> bool {
    let name = Path::new(OsStr::from_bytes(word)).file_name();
    name.is_some() && name == Path::new(program).file_name() && assignment(word).is_none()
}

fn assignment(word: &[u8]) -> Option<(&OsStr, &OsStr)> {
    let equals = word.iter().position(|&byte| byte == b'=')?;
    let (name, value) = (&word[..equals], &word[equals + 1..]);
    (!name.is_empty()).then(|| (OsStr::from_bytes(name), OsStr::from_bytes(value)))
}

/// The variables that a command line sets before it names `program`.
fn assigned_names<'a>(command: &'a [u8], program: &OsStr) -> impl Iterator<Item = &'a OsStr> {
    words(command).take_while(move |word| !names(word, program)).filter_map(|word| Some(assignment(word)?.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assigned(command: &str) -> Vec<&OsStr> {
        assigned_names(command.as_bytes(), OsStr::new("/usr/local/bin/gputrace")).collect()
    }

    #[test]
    fn assignments_after_our_name_are_the_jobs_arguments() {
        assert_eq!(assigned("sudo\0A=1\0env\0B=2\0./gputrace\0--\0make\0PATH=/x\0"), ["A", "B"]);
    }

    #[test]
    fn a_value_that_ends_in_our_name_is_not_the_program() {
        assert_eq!(assigned("sudo\0A=/opt/gputrace\0B=2\0gputrace\0"), ["A", "B"]);
    }

    #[test]
    fn assignments_in_a_shell_script_count() {
        assert_eq!(assigned("sudo\0sh\0-c\0cd x;A='1 2' gputrace -- B=2\0"), ["A"]);
    }
}
