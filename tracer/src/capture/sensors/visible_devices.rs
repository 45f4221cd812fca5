//! Works out from a process's environment which physical device each ordinal is.

use std::{collections::BTreeMap, os::unix::fs::MetadataExt, path::Path};

use crate::{
    capture::{
        discover::Loaded,
        memory::{Memory, ProcessMemory},
    },
    model::{
        Pid,
        host::{Device, Vendor},
    },
};

/// The only variables that are ever read out of a job.
const NAMES: [&str; 4] =
    ["CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"];
const MAX_VARIABLES: usize = 8192;
/// Room for some ninety UUIDs.
const MAX_VALUE_BYTES: usize = 4096;

#[derive(Clone, Debug, Default)]
pub struct Variables {
    values: BTreeMap<&'static str, String>,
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
            let start: [u8; 4] = memory.read(entry).unwrap_or_default();
            if !NAMES.iter().any(|name| name.as_bytes().starts_with(&start)) {
                continue;
            }
            let entry = String::from_utf8_lossy(&memory.read_string(entry, MAX_VALUE_BYTES)).into_owned();
            if let Some((name, value)) = entry.split_once('=')
                && let Some(name) = NAMES.iter().find(|known| **known == name)
            {
                variables.values.entry(name).or_insert_with(|| value.to_owned());
            }
        }
        None
    }

    /// The UUID of each ordinal, as far as that can be told.
    pub fn resolve(&self, vendor: Vendor, devices: &[Device]) -> Vec<String> {
        let visible = match vendor {
            Vendor::Nvidia => self.resolve_cuda(devices),
            Vendor::Amd => self.resolve_hip(devices),
            // Level Zero names devices by handle.
            Vendor::Intel => Vec::new(),
        };
        visible.into_iter().map(|device| device.uuid.clone()).collect()
    }

    fn get(&self, name: &str) -> Option<&str> {
        self.values.get(name).map(String::as_str)
    }

    /// ROCr filters the nodes, and HIP then picks from what is left.
    fn resolve_hip<'a>(&self, devices: &'a [Device]) -> Vec<&'a Device> {
        let nodes: Vec<_> = devices.iter().filter(|device| !device.is_partitioned).collect();
        let ordered = if self.has_own_devices { Vec::new() } else { nodes.clone() };
        let left = pick(self.get("ROCR_VISIBLE_DEVICES"), ordered, &nodes);
        let list = self.get("HIP_VISIBLE_DEVICES").filter(|list| !list.is_empty());
        let list = list.or(self.get("CUDA_VISIBLE_DEVICES")).filter(|list| !list.is_empty());
        let named = if self.has_own_devices { nodes } else { left.clone() };
        pick(list, left, &named)
    }

    fn resolve_cuda<'a>(&self, devices: &'a [Device]) -> Vec<&'a Device> {
        let mut by_bus: Vec<_> = devices.iter().collect();
        by_bus.sort_by_key(|device| &device.bus_id);
        // The default order is fastest first, which only the driver can judge between unlike cards.
        let are_alike = by_bus.windows(2).all(|pair| pair[0].name == pair[1].name);
        // How CUDA numbers partitions depends on the driver's version.
        let has_partitions = devices.iter().any(|device| device.is_partitioned || device.card_uuid.is_some());
        if self.has_own_devices
            || has_partitions
            || !(are_alike || self.get("CUDA_DEVICE_ORDER") == Some("PCI_BUS_ID"))
        {
            by_bus.clear();
        }
        // A job that is given a partitioned card runs on some partition of it.
        let named: Vec<_> = devices.iter().filter(|device| !device.is_partitioned).collect();
        let list = self.get("CUDA_VISIBLE_DEVICES").map(|list| {
            list.split(',').map(|item| name_partition(item.trim(), devices)).collect::<Vec<_>>().join(",")
        });
        pick(list.as_deref(), by_bus, &named)
    }
}

/// The UUID of a partition that is named as `MIG-<card>/<GPU instance>/<compute instance>`. Any
/// other item stays as it is.
fn name_partition<'a>(item: &'a str, devices: &'a [Device]) -> &'a str {
    let is_named = |device: &&Device| match (&device.card_uuid, device.instance_ids) {
        (Some(card), Some([gpu, compute])) => item == format!("MIG-{card}/{gpu}/{compute}"),
        _ => false,
    };
    devices.iter().find(is_named).map_or(item, |device| &device.uuid)
}

/// Applies a list of indices into `ordered` and of UUID prefixes of `named`. It ends at the first
/// item that is neither.
fn pick<'a>(list: Option<&str>, ordered: Vec<&'a Device>, named: &[&'a Device]) -> Vec<&'a Device> {
    let Some(list) = list else { return ordered };
    let find = |item: &str| {
        if let Ok(index) = item.parse::<usize>() {
            return ordered.get(index).copied();
        }
        let mut matches = named.iter().filter(|device| item.contains('-') && device.uuid.starts_with(item));
        matches.next().filter(|_| matches.next().is_none()).copied()
    };
    list.split(',').map_while(|item| find(item.trim())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(names: [&str; 3], visible: Option<&str>, order: Option<&str>) -> Vec<String> {
        // Listed out of bus order, as NVML may.
        let cards = [("GPU-c1", "03"), ("GPU-a1", "01"), ("GPU-a2", "02")].into_iter().zip(names);
        let device = |((uuid, bus_id), name): ((&str, &str), &str)| Device {
            uuid: uuid.into(),
            name: Some(name.into()),
            bus_id: Some(bus_id.into()),
            ..Device::default()
        };
        let values = NAMES
            .into_iter()
            .zip([visible, order])
            .filter_map(|(name, value)| Some((name, value?.to_owned())));
        Variables { values: values.collect(), has_own_devices: false }
            .resolve(Vendor::Nvidia, &cards.map(device).collect::<Vec<_>>())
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
