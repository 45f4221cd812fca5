//! Fills `%h`, `%p` and `%r` into an output's name, so that each rank of a job has its own file.

use std::{
    ffi::OsString,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use crate::{capture::launch::Invoker, model::Pid};

/// torchrun's, Slurm's and the MPI launchers'. The innermost launcher comes first.
const RANK_VARIABLES: [&str; 5] = ["RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID"];

pub struct Placeholders {
    pid: Pid,
    pub rank: Option<u32>,
}

impl Placeholders {
    pub fn new(pid: Pid, invoker: &Invoker) -> Self {
        Self {
            pid,
            rank: RANK_VARIABLES.iter().find_map(|name| invoker.var(name)?.to_str()?.trim().parse().ok()),
        }
    }

    /// Any other `%` stands for itself, as does `%%`.
    pub fn fill(&self, pattern: &Path) -> Result<PathBuf> {
        let (mut filled, mut rest) = (Vec::new(), pattern.as_os_str().as_encoded_bytes());
        while let Some((&first, after)) = rest.split_first() {
            let value = match (first, after.first()) {
                (b'%', Some(b'h')) => rustix::system::uname().nodename().to_string_lossy().replace('/', "_"),
                (b'%', Some(b'p')) => self.pid.to_string(),
                (b'%', Some(b'%')) => "%".to_owned(),
                (b'%', Some(b'r')) => self.rank.map(|rank| rank.to_string()).with_context(|| {
                    format!(
                        "{} needs a rank, but none of {} is set; use %h and %p instead",
                        pattern.display(),
                        RANK_VARIABLES.join(", ")
                    )
                })?,
                _ => {
                    filled.push(first);
                    rest = after;
                    continue;
                }
            };
            filled.extend(value.bytes());
            rest = &after[1..];
        }
        Ok(OsString::from_vec(filled).into())
    }
}
