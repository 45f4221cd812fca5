//! What a group of processes is, to an operator.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Pid;

#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, JsonSchema, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Kubernetes,
    Docker,
    Podman,
    Slurm,
    Systemd,
    /// A process and its descendants, or a launcher's.
    Process,
    /// Every workload past the limit.
    Other,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Kubernetes => "kubernetes",
            Self::Docker => "docker",
            Self::Podman => "podman",
            Self::Slurm => "slurm",
            Self::Systemd => "systemd",
            Self::Process => "process",
            Self::Other => "other",
        }
    }
}

/// It holds no argument and no environment.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Identity {
    pub kind: Kind,
    /// Unique among its kind on one host: a job id, a unit, a pid or the start of a container's id.
    pub id: String,
    /// A container's or a program's name, where that says more than the id.
    pub name: Option<String>,
    pub namespace: Option<String>,
    pub pod: Option<String>,
    /// Of its first process; null if that ended before it could be read.
    pub uid: Option<u32>,
    pub user: Option<String>,
}

impl Identity {
    pub fn new(kind: Kind, id: impl Into<String>) -> Self {
        Self { kind, id: id.into(), name: None, namespace: None, pod: None, uid: None, user: None }
    }

    /// The process that it is named after, if it is a process tree.
    pub fn root(&self) -> Option<Pid> {
        self.id.parse().ok().filter(|_| self.kind == Kind::Process)
    }

    /// As in "slurm 4242" or "kubernetes team/trainer-0/main".
    pub fn label(&self) -> String {
        match (&self.namespace, &self.pod, &self.name) {
            (Some(namespace), Some(pod), name) => {
                format!("{} {namespace}/{pod}/{}", self.kind.name(), name.as_ref().unwrap_or(&self.id))
            }
            (.., Some(name)) => format!("{} {} ({name})", self.kind.name(), self.id),
            _ => format!("{} {}", self.kind.name(), self.id),
        }
    }
}
