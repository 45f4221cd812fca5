//! Each device's readings one by one, for the formats that want samples rather than peaks.

use super::devices::DeviceAccount;
use crate::model::host::Vendor;

/// For each device. Past this, neighbouring samples merge and keep the higher figures.
const MAX_SAMPLES: usize = 4096;

#[derive(Clone, Copy, Debug)]
pub struct Sample {
    pub at_ns: u64,
    pub used_bytes: u64,
    pub utilisation_percent: u32,
}

impl Sample {
    fn merge(self, later: Self) -> Self {
        Self {
            at_ns: self.at_ns,
            used_bytes: self.used_bytes.max(later.used_bytes),
            utilisation_percent: self.utilisation_percent.max(later.utilisation_percent),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Samples {
    pub kept: Vec<Sample>,
    /// How many times the samples have been halved.
    halvings: u32,
    readings: u64,
}

/// In the order of the devices.
#[derive(Clone, Debug, Default)]
pub struct DeviceSamples(pub Vec<Samples>);

impl DeviceSamples {
    /// Takes the latest reading of each of one vendor's devices.
    pub fn add(&mut self, devices: &[DeviceAccount], vendor: Vendor, at_ns: u64) {
        self.0.resize_with(devices.len(), Samples::default);
        for (samples, device) in self.0.iter_mut().zip(devices) {
            let is_read = device.listing.as_ref().is_some_and(|(maker, _)| *maker == vendor);
            if let (true, Some(memory), Some(utilisation_percent)) =
                (is_read, device.memory, device.utilisation.last_percent)
            {
                samples.add(Sample { at_ns, used_bytes: memory.used_bytes, utilisation_percent });
            }
        }
    }
}

impl Samples {
    fn add(&mut self, sample: Sample) {
        let starts_anew = self.readings.is_multiple_of(1 << self.halvings);
        self.readings += 1;
        if starts_anew && self.kept.len() == MAX_SAMPLES {
            self.kept = self.kept.chunks_exact(2).map(|pair| pair[0].merge(pair[1])).collect();
            self.halvings += 1;
        }
        match self.kept.last_mut() {
            Some(last) if !starts_anew => *last = last.merge(sample),
            _ => self.kept.push(sample),
        }
    }
}
