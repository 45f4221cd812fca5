//! Works out from a process's environment which physical device each CUDA ordinal is.

use std::{os::unix::fs::MetadataExt, path::Path};

use super::nvml::Inventory;
use crate::{
    capture::{
        discover::Loaded,
        memory::{Memory, ProcessMemory},
    },
    model::Pid,
};

const MAX_VARIABLES: usize = 8192;
/// Room for some ninety UUIDs.
const MAX_VALUE_BYTES: usize = 4096;

#[derive(Debug, Default)]
pub struct Variables {
    visible: Option<String>,
    order: Option<String>,
    /// It sees other device files than we do, so that its indices are not ours.
    has_own_devices: bool,
}

impl Variables {
    /// Reads the live environment: programs often set these after they start, which
    /// `/proc/PID/environ` does not show.
    pub fn read(pid: Pid, libraries: &[Loaded]) -> Option<Self> {
        let memory = ProcessMemory(pid);
        // The program's own copy of the variable, where it has one, is the one in use.
        let environ = libraries.iter().find_map(|loaded| loaded.address(loaded.library.environ?))?;
        let entries: u64 = memory.read(environ)?;
        let mut variables = Self::default();
        for index in 0..MAX_VARIABLES as u64 {
            let entry: u64 = memory.read(entries.wrapping_add(8 * index))?;
            if entry == 0 {
                let devices =
                    |path: &str| Path::new(path).metadata().ok().map(|found| (found.dev(), found.ino()));
                variables.has_own_devices = devices(&format!("/proc/{pid}/root/dev")) != devices("/dev");
                return Some(variables);
            }
            if memory.read(entry) != Some(*b"CUDA_") {
                continue;
            }
            let entry = String::from_utf8_lossy(&memory.read_string(entry, MAX_VALUE_BYTES)).into_owned();
            match entry.split_once('=') {
                Some(("CUDA_VISIBLE_DEVICES", value)) => variables.visible.get_or_insert(value.to_owned()),
                Some(("CUDA_DEVICE_ORDER", value)) => variables.order.get_or_insert(value.to_owned()),
                _ => continue,
            };
        }
        None
    }

    /// The UUID of each ordinal, as far as that can be told.
    pub fn resolve(&self, inventory: &Inventory) -> Vec<String> {
        let mut by_bus: Vec<_> = inventory.iter().collect();
        by_bus.sort_by_key(|card| &card.bus_id);
        // The default order is fastest first, which only the driver can judge between unlike cards.
        let are_alike = by_bus.windows(2).all(|pair| pair[0].device.name == pair[1].device.name);
        let is_order_known =
            !self.has_own_devices && (are_alike || self.order.as_deref() == Some("PCI_BUS_ID"));
        if !is_order_known {
            by_bus.clear();
        }
        let Some(list) = &self.visible else {
            return by_bus.iter().map(|card| card.device.uuid.clone()).collect();
        };
        let find = |item: &str| {
            if let Ok(index) = item.parse::<usize>() {
                return by_bus.get(index).copied();
            }
            let mut matches = inventory
                .iter()
                .filter(|card| item.starts_with("GPU-") && card.device.uuid.starts_with(item));
            matches.next().filter(|_| matches.next().is_none())
        };
        list.split(',').map_while(|item| find(item.trim())).map(|card| card.device.uuid.clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{capture::sensors::nvml::Card, model::host::Device};

    fn resolve(names: [&str; 3], visible: Option<&str>, order: Option<&str>) -> Vec<String> {
        // Listed out of bus order, as NVML may.
        let cards = [("GPU-c1", "03"), ("GPU-a1", "01"), ("GPU-a2", "02")].into_iter().zip(names).zip(0..);
        let card = |(((uuid, bus_id), name), index): (((&str, &str), &str), u32)| Card {
            device: Device { uuid: uuid.into(), index, name: Some(name.into()) },
            bus_id: bus_id.into(),
        };
        let variables = Variables {
            visible: visible.map(Into::into),
            order: order.map(Into::into),
            has_own_devices: false,
        };
        variables.resolve(&cards.map(card).collect())
    }

    #[test]
    fn lists_give_the_ordinals_and_end_at_the_first_bad_item() {
        let alike = ["A100"; 3];
        assert_eq!(resolve(alike, None, None), ["GPU-a1", "GPU-a2", "GPU-c1"]);
        assert_eq!(resolve(alike, Some("2, 0"), None), ["GPU-c1", "GPU-a1"]);
        assert_eq!(resolve(alike, Some("1,-1,0"), None), ["GPU-a2"]);
        assert_eq!(resolve(alike, Some("GPU-c,GPU-a,0"), None), ["GPU-c1"]);
        assert!(resolve(alike, Some(""), None).is_empty());
    }

    #[test]
    fn indices_of_unlike_cards_are_not_guessed() {
        let unlike = ["A100", "T4", "A100"];
        assert!(resolve(unlike, Some("0"), None).is_empty());
        assert_eq!(resolve(unlike, Some("0"), Some("PCI_BUS_ID")), ["GPU-a1"]);
        assert_eq!(resolve(unlike, Some("GPU-a2"), None), ["GPU-a2"]);
    }
}
