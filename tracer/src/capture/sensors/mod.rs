//! Sources that are asked, rather than heard from.

pub mod cgroup;
pub mod host;
pub mod nvml;
pub mod processes;
pub mod sharing;
pub mod torch;
pub mod visible_devices;
