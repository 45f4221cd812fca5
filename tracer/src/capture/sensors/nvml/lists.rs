//! Reads a device's process lists, without trusting the size of their records.

use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};

use super::cards::{Handle, is_missing};
use crate::model::Pid;

/// The documented size, and the one that early 535 drivers write through the same calls.
const RECORD_WORDS: [usize; 2] = [3, 4];
/// So that records of a size that is not known still stay inside the buffer.
const ROOM_WORDS: usize = 16;
const FIRST_CAPACITY: u32 = 64;
const MAX_CAPACITY: u32 = 1 << 16;
/// The kernel's own limit.
const MAX_PID: Pid = 1 << 22;
const MAX_BYTES: u64 = 1 << 44;
const MAX_INSTANCE_ID: u32 = 255;

#[derive(Clone, Copy)]
pub enum List {
    Compute,
    Graphics,
    Mps,
}

#[derive(Debug, PartialEq)]
pub struct Record {
    pub pid: Pid,
    pub bytes: Option<u64>,
}

pub enum Refusal {
    Failed(NvmlError),
    Implausible,
}

pub fn read(handle: &Handle, list: List) -> Result<Vec<Record>, Refusal> {
    let nvml = handle.nvml().lib();
    let (newer, older) = match list {
        List::Compute => {
            (&nvml.nvmlDeviceGetComputeRunningProcesses_v3, &nvml.nvmlDeviceGetComputeRunningProcesses_v2)
        }
        List::Graphics => {
            (&nvml.nvmlDeviceGetGraphicsRunningProcesses_v3, &nvml.nvmlDeviceGetGraphicsRunningProcesses_v2)
        }
        List::Mps => (
            &nvml.nvmlDeviceGetMPSComputeRunningProcesses_v3,
            &nvml.nvmlDeviceGetMPSComputeRunningProcesses_v2,
        ),
    };
    let ask = |count: &mut u32, words: &mut [u64]| {
        let buffer = words.as_mut_ptr();
        // SAFETY: the handle is this library's, and the buffer has room for `count` records.
        unsafe {
            match nvml_sym(newer.as_ref())
                .and_then(|call| nvml_try(call(handle.handle(), count, buffer.cast())))
            {
                Err(error) if is_missing(&error) => {
                    nvml_try(nvml_sym(older.as_ref())?(handle.handle(), count, buffer.cast()))
                }
                outcome => outcome,
            }
        }
    };
    let mut capacity = FIRST_CAPACITY;
    loop {
        let (mut count, mut words) = (capacity, vec![0; capacity as usize * ROOM_WORDS]);
        match ask(&mut count, &mut words) {
            Err(NvmlError::InsufficientSize(_)) if capacity < MAX_CAPACITY => {
                capacity = count.max(capacity).saturating_mul(2).min(MAX_CAPACITY);
            }
            Err(error) => return Err(Refusal::Failed(error)),
            Ok(()) if count > capacity => return Err(Refusal::Implausible),
            Ok(()) => return parse(&words, count as usize).ok_or(Refusal::Implausible),
        }
    }
}

/// By the first size at which every record makes sense.
fn parse(words: &[u64], count: usize) -> Option<Vec<Record>> {
    RECORD_WORDS.into_iter().find_map(|size| words.chunks_exact(size).take(count).map(record).collect())
}

fn record(words: &[u64]) -> Option<Record> {
    let (pid, bytes, instance_ids) = (words[0] as Pid, words[1], [words[2] as u32, (words[2] >> 32) as u32]);
    // All ones stands for "none", in any field but the pid.
    let is_plausible = (1..=MAX_PID).contains(&pid)
        && (bytes < MAX_BYTES || bytes == u64::MAX)
        && instance_ids.into_iter().all(|id| id <= MAX_INSTANCE_ID || id == u32::MAX);
    // Some drivers give zero, rather than nothing, to a caller in a container.
    is_plausible.then(|| Record { pid, bytes: Some(bytes).filter(|bytes| (1..MAX_BYTES).contains(bytes)) })
}

#[cfg(test)]
mod tests {
    use super::*;

    const NONE: u64 = u64::MAX;

    #[test]
    fn zero_and_all_ones_are_no_figure() {
        let records = parse(&[7, 0, NONE, 8, NONE, NONE, 9, 512, 3], 3).unwrap();
        let pairs: Vec<_> = records.iter().map(|record| (record.pid, record.bytes)).collect();
        assert_eq!(pairs, [(7, None), (8, None), (9, Some(512))]);
    }

    #[test]
    fn a_fourth_word_that_looks_like_a_pid_is_not_taken_for_one() {
        let records = parse(&[7, 100 << 20, NONE, 2 << 20, 8, 200 << 20, NONE, 0], 2).unwrap();
        assert_eq!(records[1], Record { pid: 8, bytes: Some(200 << 20) });
    }
}
