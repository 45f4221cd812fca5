//! Packs the readings that come at every poll, which are most of a recording without `--stacks`.

use super::codec::{In, Out, VENDORS, position};
use crate::model::{
    event::{DeviceTotal, Resident, What},
    host::DeviceMemory,
    torch::{Consistency, Counter, DeviceCounters, Occasion, TorchReading},
};

pub const TREE_RESIDENT: u64 = 5;
pub const DEVICE_TOTALS: u64 = 6;
pub const TORCH: u64 = 7;

/// Positions in these lists are part of the format.
const OCCASIONS: [Occasion; 4] = [Occasion::Poll, Occasion::Probe, Occasion::LikelyEnd, Occasion::End];
const CONSISTENCIES: [Consistency; 3] = [Consistency::Settled, Consistency::Busy, Consistency::Torn];

impl Out<'_> {
    fn numbers<const N: usize>(&mut self, values: [u64; N]) {
        values.into_iter().for_each(|value| self.number(value));
    }

    fn list<T>(&mut self, items: &[T], write: impl Fn(&mut Self, &T)) {
        self.number(items.len());
        items.iter().for_each(|item| write(self, item));
    }

    pub fn tree_resident(&mut self, resident: &Resident, at_ns: u64) {
        let above_bytes = resident.peak_bytes.wrapping_sub(resident.bytes);
        self.numbers([resident.bytes, above_bytes, at_ns.wrapping_sub(resident.peak_at_ns)]);
    }

    pub fn device_totals(&mut self, totals: &[DeviceTotal]) {
        self.list(totals, |out, total| {
            out.number(total.device);
            out.list(total.memory.as_slice(), |out, memory| {
                out.numbers([memory.total_bytes, memory.reserved_bytes, memory.used_bytes, memory.free_bytes])
            });
            out.list(total.utilisation_percent.as_slice(), |out, &percent| out.number(percent));
        });
    }

    pub fn torch(&mut self, readings: &[TorchReading]) {
        self.list(readings, |out, reading| {
            out.numbers([
                reading.pid.into(),
                position(&OCCASIONS, &reading.occasion),
                reading.is_whole.into(),
            ]);
            out.list(&reading.devices, |out, counters| {
                let DeviceCounters { allocated, reserved, .. } = counters;
                out.number(counters.ordinal);
                out.numbers([allocated.bytes, allocated.peak_bytes, reserved.bytes, reserved.peak_bytes]);
                out.numbers([
                    counters.small_allocated_bytes,
                    counters.small_reserved_bytes,
                    counters.retries,
                ]);
                out.number(position(&CONSISTENCIES, &counters.consistency));
            });
        });
    }
}

impl In<'_, '_> {
    /// A count past any real one is refused, since an item takes far more room in memory than here.
    fn list<T>(&mut self, read: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let count = self.number::<usize>().filter(|&count| count <= super::limits::MAX_ITEMS)?;
        (0..count).map(|_| read(self)).collect()
    }

    fn optional<T>(&mut self, read: impl Fn(&mut Self) -> Option<T>) -> Option<Option<T>> {
        if self.listed(&[false, true])? { read(self).map(Some) } else { Some(None) }
    }

    pub fn poll(&mut self, tag: u64, at_ns: u64) -> Option<What> {
        Some(match tag {
            TREE_RESIDENT => {
                let bytes: u64 = self.number()?;
                let peak_bytes = bytes.wrapping_add(self.number()?);
                What::TreeResident(Resident {
                    bytes,
                    peak_bytes,
                    peak_at_ns: at_ns.wrapping_sub(self.number()?),
                })
            }
            DEVICE_TOTALS => {
                What::DeviceTotals { vendor: self.listed(&VENDORS)?, totals: self.list(Self::device_total)? }
            }
            _ => What::Torch {
                began_ns: at_ns.wrapping_sub(self.number()?),
                readings: self.list(Self::reading)?,
            },
        })
    }

    fn device_total(&mut self) -> Option<DeviceTotal> {
        Some(DeviceTotal {
            device: self.number()?,
            memory: self.optional(|input| {
                Some(DeviceMemory {
                    total_bytes: input.number()?,
                    reserved_bytes: input.number()?,
                    used_bytes: input.number()?,
                    free_bytes: input.number()?,
                })
            })?,
            utilisation_percent: self.optional(|input| input.number())?,
        })
    }

    fn reading(&mut self) -> Option<TorchReading> {
        Some(TorchReading {
            pid: self.number()?,
            occasion: self.listed(&OCCASIONS)?,
            is_whole: self.listed(&[false, true])?,
            devices: self.list(Self::counters)?,
        })
    }

    fn counters(&mut self) -> Option<DeviceCounters> {
        Some(DeviceCounters {
            ordinal: self.number()?,
            allocated: Counter { bytes: self.number()?, peak_bytes: self.number()? },
            reserved: Counter { bytes: self.number()?, peak_bytes: self.number()? },
            small_allocated_bytes: self.number()?,
            small_reserved_bytes: self.number()?,
            retries: self.number()?,
            consistency: self.listed(&CONSISTENCIES)?,
        })
    }
}
