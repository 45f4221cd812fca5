//! Works out who asked for the job, and the surroundings that they meant it to have.

use std::collections::BTreeMap;
use std::env;
use std::ffi::{CString, OsStr, OsString};
use std::io;

use anyhow::{Context, ensure};
use nix::sys::stat::Mode;
use nix::unistd::{User, getgrouplist};
use procfs::process::{LimitValue, Limits};
use rustix::process::{Gid, Resource, Rlimit, Uid, geteuid, getuid, setrlimit};

use super::account::Account;
use super::sudo::{self, Sudo};

type Environment = BTreeMap<OsString, OsString>;

/// Who asked: the caller of sudo when sudo ran us as root, and otherwise ourselves.
#[derive(Default)]
pub struct Invoker {
    /// `None` if the job simply keeps our identity.
    account: Option<Account>,
    /// Only ever given to the job: `LD_PRELOAD` and its kin must not steer a root process.
    environment: Environment,
    limits: Option<Limits>,
    warning: Option<String>,
    is_on_sudos_terminal: bool,
}

impl Invoker {
    /// Identifies the invoker, and gives them the terminal if sudo made one for us.
    pub fn detect() -> anyhow::Result<Invoker> {
        ensure!(
            getuid() == geteuid(),
            "gputrace is running setuid, which would let anyone run commands as its owner; \
             remove the bit with `chmod u-s` and use sudo"
        );
        match sudo::requester() {
            Some((uid, gid)) if geteuid().is_root() => Self::behind_sudo(uid, gid),
            _ => Ok(Self { environment: env::vars_os().collect(), ..Self::default() }),
        }
    }

    /// A variable of the environment that the job will get.
    pub fn var(&self, name: &str) -> Option<&OsStr> {
        let value = self.environment.get(OsStr::new(name));
        value.map(OsString::as_os_str)
    }

    /// How the job's surroundings will differ from what the invoker meant, if they will.
    pub fn warning(&self) -> Option<&str> {
        self.warning.as_deref()
    }

    pub(crate) fn account(&self) -> Option<&Account> {
        self.account.as_ref()
    }

    pub(super) fn is_on_sudos_terminal(&self) -> bool {
        self.is_on_sudos_terminal
    }

    pub(super) fn environment(&self) -> &Environment {
        &self.environment
    }

    /// Takes on the invoker's limits and identity for good. There must be no other thread.
    pub(super) fn assume(&self) -> io::Result<()> {
        // Limits come first: raising one takes root.
        if let Some(limits) = &self.limits {
            restore_limits(limits);
        }
        self.account.as_ref().map_or(Ok(()), Account::assume)
    }

    fn behind_sudo(uid: Uid, gid: Gid) -> anyhow::Result<Self> {
        let sudo = Sudo::find(uid);
        if let Some(Err(error)) = sudo.as_ref().map(|sudo| sudo.hand_over_terminal(uid)) {
            log::debug!("sudo's terminal stays root's: {error}");
        }

        let is_on_sudos_terminal = sudo.as_ref().and_then(Sudo::terminal).is_some();

        let caller = sudo.as_ref().and_then(|sudo| sudo.caller(uid));
        let status = caller.as_ref().and_then(|caller| caller.status().ok());
        let groups = match &status {
            Some(status) => status.groups.iter().copied().map(Gid::from_raw).collect(),
            None => listed_groups(uid, gid)?,
        };
        let umask = status.and_then(|status| status.umask);

        let recovered = sudo
            .context("the sudo process is not among our ancestors")
            .and_then(|sudo| Ok(sudo.environment()?));
        let (environment, warning) = match recovered {
            Ok(variables) => (variables.into_iter().collect(), None),
            Err(cause) => (
                reduced_environment(uid),
                Some(format!(
                    "cannot recover your environment from before sudo ({cause}), so the command \
                     may see another PATH and other GPUs; to pass it on, use \
                     `sudo -E env PATH=\"$PATH\" gputrace ...`"
                )),
            ),
        };
        Ok(Self {
            account: Some(Account { uid, gid, groups, umask: umask.map(Mode::from_bits_truncate) }),
            environment,
            limits: caller.and_then(|caller| caller.limits().ok()),
            warning,
            is_on_sudos_terminal,
        })
    }
}

fn user(uid: Uid) -> Option<User> {
    User::from_uid(uid.as_raw().into()).ok().flatten()
}

/// The groups that a new login would have.
fn listed_groups(uid: Uid, gid: Gid) -> anyhow::Result<Vec<Gid>> {
    let Some(user) = user(uid) else {
        return Ok(vec![gid]);
    };
    let groups = getgrouplist(&CString::new(user.name.as_str())?, gid.as_raw().into())
        .with_context(|| format!("cannot list the groups of {0}; check `id {0}`", user.name))?;
    let groups = groups.into_iter().map(|gid| Gid::from_raw(gid.as_raw()));
    Ok(groups.collect())
}

/// What sudo left us, with the variables that describe root turned back into the user's.
fn reduced_environment(uid: Uid) -> Environment {
    let mut environment: Environment = env::vars_os().collect();
    environment.retain(|name, _| name != "MAIL" && !name.as_encoded_bytes().starts_with(b"SUDO_"));
    if let Some(user) = user(uid) {
        environment.extend([
            ("HOME".into(), user.dir.into()),
            ("SHELL".into(), user.shell.into()),
            ("LOGNAME".into(), user.name.clone().into()),
            ("USER".into(), user.name.into()),
        ]);
    }
    environment
}

/// Sudo turns core dumps off, and `pam_limits` may put root's limits in place of the user's.
fn restore_limits(limits: &Limits) {
    let value = |limit| match limit {
        LimitValue::Unlimited => None,
        LimitValue::Value(value) => Some(value),
    };
    for (resource, limit) in [
        (Resource::As, limits.max_address_space),
        (Resource::Core, limits.max_core_file_size),
        (Resource::Cpu, limits.max_cpu_time),
        (Resource::Data, limits.max_data_size),
        (Resource::Fsize, limits.max_file_size),
        (Resource::Locks, limits.max_file_locks),
        (Resource::Memlock, limits.max_locked_memory),
        (Resource::Msgqueue, limits.max_msgqueue_size),
        (Resource::Nice, limits.max_nice_priority),
        (Resource::Nofile, limits.max_open_files),
        (Resource::Nproc, limits.max_processes),
        (Resource::Rss, limits.max_resident_set),
        (Resource::Rtprio, limits.max_realtime_priority),
        (Resource::Rttime, limits.max_realtime_timeout),
        (Resource::Sigpending, limits.max_pending_signals),
        (Resource::Stack, limits.max_stack_size),
    ] {
        let limit = Rlimit { current: value(limit.soft_limit), maximum: value(limit.hard_limit) };
        // In a container root may be unable to raise a hard limit. The job then has sudo's.
        let _ = setrlimit(resource, limit);
    }
}
