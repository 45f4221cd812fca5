//! Reads the files of KFD, the part of AMD's driver that ROCm talks to.

use std::{collections::BTreeMap, fs, io::ErrorKind};

use super::drm::{numbered, read_number};
use crate::model::Pid;

const ROOT: &str = "/sys/class/kfd/kfd";
/// The `gfx_target_version` of each APU. No property says so outright.
const APU_TARGETS: &[u64] = &[
    70000, 80001, 90002, 90012, 100103, 100303, 100305, 100306, 110003, 110500, 110501, 110502, 110503,
    110504, 110700, 110701,
];
/// The one APU that shares its target with discrete cards, and its virtual function.
const MI300A_DEVICE_IDS: [u64; 2] = [0x74a0, 0x74b4];

/// A GPU, or a partition of one.
#[derive(Default)]
pub struct Node {
    pub gpu_id: Option<u64>,
    properties: BTreeMap<String, u64>,
}

impl Node {
    fn property(&self, name: &str) -> Option<u64> {
        self.properties.get(name).copied().filter(|&value| value != 0)
    }

    pub fn render_minor(&self) -> Option<u32> {
        self.property("drm_render_minor")?.try_into().ok()
    }

    pub fn unique_id(&self) -> Option<u64> {
        self.property("unique_id")
    }

    /// Its PCI address less the function, in whose place a partition has its number.
    pub fn slot(&self) -> Option<(u64, u64)> {
        Some((self.property("domain").unwrap_or(0), self.property("location_id")? >> 3))
    }

    pub fn is_apu(&self) -> bool {
        self.property("cpu_cores_count").is_some()
            || self.property("device_id").is_some_and(|id| MI300A_DEVICE_IDS.contains(&id))
            || self.property("gfx_target_version").is_some_and(|target| APU_TARGETS.contains(&target))
    }
}

/// In the order in which ROCr numbers them.
pub fn nodes() -> Vec<Node> {
    let read = |number| {
        let directory = format!("{ROOT}/topology/nodes/{number}");
        let text = match fs::read_to_string(format!("{directory}/properties")) {
            // The device cgroup hides it from ROCr too.
            Err(error) if error.kind() == ErrorKind::PermissionDenied => return None,
            text => text.unwrap_or_default(),
        };
        let property = |line: &str| {
            let (name, value) = line.split_once(' ')?;
            Some((name.to_owned(), value.parse().ok()?))
        };
        let node = Node {
            gpu_id: read_number(format!("{directory}/gpu_id")).ok().flatten(),
            properties: text.lines().filter_map(property).collect(),
        };
        node.gpu_id.map_or(node.property("simd_count").is_some(), |id| id != 0).then_some(node)
    };
    numbered(format!("{ROOT}/topology/nodes"), "").into_iter().filter_map(read).collect()
}

/// The pids of its processes, in the host's namespace.
pub fn host_pids() -> Vec<Pid> {
    numbered(format!("{ROOT}/proc"), "")
}

/// None on a kernel that does not count it, or if the process has no use of that GPU.
pub fn vram_bytes(host_pid: Pid, gpu_id: u64) -> Result<Option<u64>, String> {
    read_number(format!("{ROOT}/proc/{host_pid}/vram_{gpu_id}"))
}
