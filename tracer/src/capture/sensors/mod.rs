//! Sources that are asked, rather than heard from.

pub mod amd;
pub mod cgroup;
pub mod drivers;
pub mod drm;
#[cfg(test)]
mod fuzz;
pub mod host;
pub mod identity;
pub mod intel;
pub mod kfd;
mod list_schedule;
pub mod nvml;
pub mod processes;
pub mod sharing;
pub mod torch;
pub mod visible_devices;
