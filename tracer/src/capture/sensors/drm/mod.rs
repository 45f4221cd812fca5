//! Reads what sysfs says of a card, for the drivers that are part of the kernel's DRM subsystem.

pub mod clients;
pub mod fdinfo;

use std::{
    fs,
    io::ErrorKind,
    path::{Path, PathBuf},
};

use crate::{
    capture::sink::Sink,
    model::{
        event::{DeviceFault, What},
        host::{Device, DeviceMemory, Vendor},
    },
};

const CLASS: &str = "/sys/class/drm";
/// More than any card holds, and small enough to add up.
const MAX_NUMBER: u64 = 1 << 48;

/// A render node, and the card or partition behind it.
#[derive(Clone, Debug, Default)]
pub struct Card {
    /// [`Device::key`].
    pub key: u32,
    pub render_minor: u32,
    pub driver: Option<String>,
    /// None for a partition other than the first, which is not a PCI device.
    pub bus_id: Option<String>,
    pci_id: Option<String>,
    pub shares_host_memory: bool,
}

impl Card {
    pub fn at(render_minor: u32) -> Self {
        let card = Self { key: render_minor, render_minor, ..Self::default() };
        let uevent = card.text("device/uevent").unwrap_or_default();
        let field = |name| uevent.lines().find_map(|line| line.strip_prefix(name)).map(str::to_owned);
        Self { driver: field("DRIVER="), bus_id: field("PCI_SLOT_NAME="), pci_id: field("PCI_ID="), ..card }
    }

    /// The cards that these drivers run, in bus order.
    pub fn all(drivers: &[&str]) -> Vec<Self> {
        let mut cards: Vec<_> = numbered(CLASS, "renderD").into_iter().map(Self::at).collect();
        cards.retain(|card| card.driver.as_deref().is_some_and(|driver| drivers.contains(&driver)));
        cards.sort_by(|a, b| a.bus_id.cmp(&b.bus_id));
        cards
    }

    pub fn path(&self, file: &str) -> PathBuf {
        format!("{CLASS}/renderD{}/{file}", self.render_minor).into()
    }

    fn text(&self, file: &str) -> Option<String> {
        Some(fs::read_to_string(self.path(file)).ok()?.trim().to_owned())
    }

    /// Asking a sleeping card how busy it is would wake it.
    pub fn is_asleep(&self) -> bool {
        self.text("device/power/runtime_status").is_some_and(|status| status.starts_with("suspend"))
    }

    pub fn may_sleep(&self) -> bool {
        self.text("device/power/control").as_deref() == Some("auto")
    }

    /// Its UUID is made from its place in this host, for want of a serial number.
    pub fn describe(&self, maker: &str, index: Option<u32>) -> Device {
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let place = self.bus_id.clone().unwrap_or_else(|| format!("renderD{}", self.render_minor));
        Device {
            key: self.key,
            uuid: format!("GPU-{place}@{host}"),
            index,
            name: self.pci_id.as_ref().map(|id| format!("{maker} {}", id.to_lowercase())),
            bus_id: self.bus_id.clone(),
            shares_host_memory: self.shares_host_memory,
            ..Device::default()
        }
    }
}

/// The numbers of a directory's entries that are `prefix` and a number, in order.
pub fn numbered(directory: impl AsRef<Path>, prefix: &str) -> Vec<u32> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut numbers: Vec<u32> =
        entries.filter_map(|entry| entry.file_name().to_str()?.strip_prefix(prefix)?.parse().ok()).collect();
    numbers.sort_unstable();
    numbers
}

/// None if there is no such file.
pub fn read_number(path: impl AsRef<Path>) -> Result<Option<u64>, String> {
    let path = path.as_ref();
    match fs::read_to_string(path) {
        Ok(text) => match text.trim().parse() {
            Ok(number @ ..MAX_NUMBER) => Ok(Some(number)),
            _ => Err(format!("{} does not hold a usable number", path.display())),
        },
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(format!("cannot read {}: {error}", path.display())),
    }
}

pub fn memory(total_bytes: u64, used_bytes: u64) -> DeviceMemory {
    DeviceMemory {
        total_bytes,
        reserved_bytes: 0,
        used_bytes,
        free_bytes: total_bytes.saturating_sub(used_bytes),
    }
}

/// Reports the first fault in each figure of each device.
pub struct Faults {
    vendor: Vendor,
    reported: Vec<(u32, DeviceFault)>,
}

impl Faults {
    pub fn new(vendor: Vendor) -> Self {
        Self { vendor, reported: Vec::new() }
    }

    pub fn report(&mut self, sink: &Sink, device: u32, fault: DeviceFault, reason: String) {
        if !self.reported.contains(&(device, fault)) {
            self.reported.push((device, fault));
            sink.submit(What::DeviceFault { vendor: self.vendor, device, fault, reason });
        }
    }
}
