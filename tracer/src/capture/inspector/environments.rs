//! Keeps each process's visible-device variables until its driver has listed the devices.

use rustc_hash::FxHashSet;

use crate::{
    capture::{
        discover::Loaded,
        sensors::{drivers::Drivers, visible_devices::Variables},
        sink::Sink,
    },
    model::{Pid, event::ProcessChange, host::Vendor},
};

#[derive(Default)]
pub struct Environments {
    /// Each process that has started a driver, and whether that was NVIDIA's.
    initialised: FxHashSet<(Pid, bool)>,
    unresolved: Vec<(Pid, Vendor, Variables)>,
}

impl Environments {
    /// Says whether it is the first time, which is when the driver reads the variables.
    pub fn note_initialising(&mut self, pid: Pid, is_cuda: bool) -> bool {
        self.initialised.insert((pid, is_cuda))
    }

    pub fn read(&mut self, pid: Pid, libraries: &[Loaded], is_wanted: impl Fn(Vendor) -> bool) {
        let Some(variables) = Variables::read(pid, libraries) else { return };
        let is_loaded = |vendor: &Vendor| {
            libraries.iter().any(|loaded| loaded.library.layer.is_some_and(|layer| layer.vendor() == *vendor))
        };
        for vendor in Vendor::ALL.into_iter().filter(|&vendor| is_wanted(vendor)).filter(is_loaded) {
            self.unresolved.retain(|(waiting, own, _)| (*waiting, *own) != (pid, vendor));
            self.unresolved.push((pid, vendor, variables.clone()));
        }
    }

    pub fn resolve(&mut self, drivers: &Drivers, sink: &Sink) {
        self.unresolved.retain(|(pid, vendor, variables)| {
            let Some(devices) = drivers.devices(*vendor) else { return true };
            sink.process(*pid, ProcessChange::VisibleDevices(*vendor, variables.resolve(*vendor, devices)));
            false
        });
    }

    pub fn forget(&mut self, pid: Pid) {
        self.initialised.retain(|(own, _)| *own != pid);
        self.unresolved.retain(|(waiting, ..)| *waiting != pid);
    }
}
