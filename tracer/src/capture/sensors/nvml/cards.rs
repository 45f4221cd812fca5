//! Lists NVIDIA's cards and their MIG partitions, and reads the memory of one.

use nvml_wrapper::{
    Nvml,
    error::{NvmlError, nvml_sym, nvml_try},
};

use crate::model::host::{Device, DeviceMemory};

pub type Handle = nvml_wrapper::Device<'static>;

/// More than any card has.
const MAX_PARTITIONS: u32 = 64;

/// Each card, and then its partitions. One that cannot be named is left out, and costs only its
/// own figures.
pub fn enumerate(nvml: &'static Nvml) -> Result<Vec<(Device, Handle)>, NvmlError> {
    let mut devices = Vec::new();
    for index in 0..nvml.device_count()? {
        let Ok(handle) = nvml.device_by_index(index) else { continue };
        let is_partitioned = handle.mig_mode().is_ok_and(|mode| mode.current == 1);
        let slots = if is_partitioned { handle.mig_device_count().unwrap_or(0) } else { 0 };
        let partitions: Vec<_> =
            (0..slots.min(MAX_PARTITIONS)).filter_map(|slot| handle.mig_device_by_index(slot).ok()).collect();
        let card_uuid = handle.uuid().ok();
        let card = card_uuid.clone().map(|uuid| Device {
            uuid,
            index: Some(index),
            name: handle.name().ok(),
            bus_id: (handle.pci_info().ok())
                .map(|pci| format!("{:04x}:{:02x}:{:02x}.0", pci.domain, pci.bus, pci.device)),
            shares_host_memory: !is_partitioned
                && matches!(read_memory(&handle), Err(NvmlError::NotSupported)),
            is_partitioned,
            ..Device::default()
        });
        devices.extend(card.map(|card| (card, handle)));
        devices.extend(partitions.into_iter().filter_map(|handle| {
            let partition = Device {
                uuid: handle.uuid().ok()?,
                name: handle.name().ok(),
                card_uuid: card_uuid.clone(),
                instance_ids: instance_ids(&handle),
                ..Device::default()
            };
            Some((partition, handle))
        }));
    }
    devices.iter_mut().zip(0..).for_each(|((device, _), key)| device.key = key);
    Ok(devices)
}

fn instance_ids(partition: &Handle) -> Option<[u32; 2]> {
    let library = partition.nvml().lib();
    let calls = [&library.nvmlDeviceGetGpuInstanceId, &library.nvmlDeviceGetComputeInstanceId];
    let [gpu, compute] = calls.map(|call| {
        let (call, mut id) = (call.as_ref().ok()?, 0);
        // SAFETY: the handle is this library's, and the call writes one integer.
        nvml_try(unsafe { call(partition.handle(), &raw mut id) }).ok().map(|()| id)
    });
    Some([gpu?, compute?])
}

/// Whether the driver is too old for a call.
pub fn is_missing(error: &NvmlError) -> bool {
    matches!(error, NvmlError::FailedToLoadSymbol(_) | NvmlError::FunctionNotFound)
}

pub fn read_memory(handle: &Handle) -> Result<DeviceMemory, NvmlError> {
    match handle.memory_info() {
        Err(error) if is_missing(&error) => read_memory_with_reserve(handle),
        memory => memory.map(|memory| DeviceMemory {
            total_bytes: memory.total,
            reserved_bytes: memory.reserved,
            used_bytes: memory.used,
            free_bytes: memory.free,
        }),
    }
}

/// The first version of the call counts the driver's reserve as used.
fn read_memory_with_reserve(handle: &Handle) -> Result<DeviceMemory, NvmlError> {
    let call = nvml_sym(handle.nvml().lib().nvmlDeviceGetMemoryInfo.as_ref())?;
    let mut words = [0_u64; 3];
    // SAFETY: the handle is this library's, and `nvmlMemory_t` is three 64-bit words.
    nvml_try(unsafe { call(handle.handle(), words.as_mut_ptr().cast()) })?;
    let [total_bytes, free_bytes, used_bytes] = words;
    Ok(DeviceMemory { total_bytes, reserved_bytes: 0, used_bytes, free_bytes })
}
