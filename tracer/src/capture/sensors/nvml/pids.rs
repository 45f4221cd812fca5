//! Turns the pids that NVML lists into those of gputrace's own PID namespace.

use crate::{capture::sensors::host, ledger::tree::Tree, model::event::Charge};

/// The first driver that lists pids as its caller sees them.
const FIRST_TO_TRANSLATE: (u32, u32) = (535, 113);

/// Whose numbering the lists use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pids {
    Ours,
    Hosts,
    Unknown,
}

impl Pids {
    pub fn here(driver_version: Option<&str>) -> Self {
        if host::is_in_first_pid_namespace() {
            Self::Ours
        } else {
            Self::inside_a_namespace(driver_version.unwrap_or_default())
        }
    }

    fn inside_a_namespace(driver_version: &str) -> Self {
        let mut numbers = driver_version.split('.').map_while(|number| number.parse().ok());
        match numbers.next().zip(numbers.next()) {
            Some(version) if version >= FIRST_TO_TRANSLATE => Self::Ours,
            Some(_) => Self::Hosts,
            None => Self::Unknown,
        }
    }

    /// A pid that cannot be named becomes zero. If it may be the job's, says why that is not known.
    pub fn translate(self, charges: &mut [Charge], tree: &Tree) -> Option<String> {
        for charge in &mut *charges {
            charge.pid = match self {
                Self::Ours => return None,
                Self::Hosts => tree.by_host_pid(charge.pid).unwrap_or(0),
                Self::Unknown => 0,
            };
        }
        let cause = match self {
            _ if charges.iter().all(|charge| charge.pid != 0) => return None,
            Self::Unknown => {
                "the driver's version is not understood, so its pids cannot be matched to the job's"
            }
            _ if tree.live.values().all(|live| live.host_pid.is_some()) => return None,
            _ => "this driver lists the host's pids, and those of the job are not known",
        };
        Some(format!("{cause}; run gputrace in the host's PID namespace"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_numbering_follows_the_drivers_version() {
        let versions = ["470.256.02", "535.104.12", "535.113.01", "545.23", "535", "r600-beta", ""];
        use Pids::*;
        assert_eq!(
            versions.map(Pids::inside_a_namespace),
            [Hosts, Hosts, Ours, Ours, Unknown, Unknown, Unknown]
        );
    }
}
