//! Hears from the kernel each time that any process maps code from a file.
//!
//! These are perf's side-band records. Unlike a tracepoint on `mmap` they tax no system call, and
//! they name the file even if the process has gone by the time they are read.

use std::os::fd::{AsRawFd, BorrowedFd};

use anyhow::{Result, anyhow};
use perf_event::{Builder, Clock, SampleFlag, Sampler, data::Record, events::Software};

use super::mapping::{MappedFile, Mapping};

/// Some two hundred records for each CPU. An overflow costs a scan of the tree's maps.
const BUFFER_BYTES: usize = 32 << 10;

pub struct Loads(Vec<Sampler>);

#[derive(Default)]
pub struct Heard {
    /// Each mapping with its time, oldest first.
    pub mappings: Vec<(u64, Mapping)>,
    pub has_gap: bool,
    /// When a buffer filled up, if one did.
    pub full_since_ns: Option<u64>,
}

impl Loads {
    pub fn listen() -> Result<Self> {
        let mut builder = Builder::new(Software::DUMMY);
        builder.any_pid().mmap(true).mmap2(true).wakeup_watermark(1).enabled(true);
        builder.sample(SampleFlag::TIME).sample_id_all(true).clockid(Clock::MONOTONIC);
        let cpus =
            aya::util::online_cpus().map_err(|(path, error)| anyhow!("cannot read {path}: {error}"))?;
        let samplers =
            cpus.into_iter().map(|cpu| builder.one_cpu(cpu as usize).build()?.sampled(BUFFER_BYTES));
        Ok(Self(samplers.collect::<Result<_, _>>()?))
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        // SAFETY: each descriptor stays open for as long as its sampler is borrowed.
        self.0.iter().map(|sampler| unsafe { BorrowedFd::borrow_raw(sampler.as_raw_fd()) })
    }

    pub fn take(&mut self) -> Heard {
        let mut heard = Heard::default();
        for sampler in &mut self.0 {
            let (mut read_bytes, mut at_ns) = (0, 0);
            while let Some(record) = sampler.next_record() {
                read_bytes += record.len();
                // The time is the only field asked for, so it ends the record.
                at_ns = record.to_contiguous().last_chunk().map_or(0, |time| u64::from_ne_bytes(*time));
                match record.parse_record() {
                    // A process outside our PID namespace cannot be traced, so its files need no probes.
                    Ok(Record::Mmap2(map)) if map.pid == 0 => {}
                    Ok(Record::Mmap2(map)) if map.ino().is_some_and(|inode| inode != 0) => {
                        let device = (map.maj().unwrap_or(0), map.min().unwrap_or(0));
                        let file = MappedFile {
                            device,
                            inode: map.ino().unwrap_or(0),
                            path: map.filename_os().into(),
                        };
                        let mapping = Mapping {
                            pid: map.pid,
                            start: map.addr,
                            end: map.addr + map.len,
                            offset: map.pgoff,
                            file,
                        };
                        heard.mappings.push((at_ns, mapping));
                    }
                    Ok(Record::Lost(_)) => heard.has_gap = true,
                    _ => {}
                }
            }
            // The kernel reports a loss only with the next record, which may never come.
            if read_bytes > BUFFER_BYTES * 3 / 4 {
                heard.has_gap = true;
                heard.full_since_ns = Some(heard.full_since_ns.unwrap_or(at_ns).min(at_ns));
            }
        }
        heard.mappings.sort_by_key(|(at_ns, _)| *at_ns);
        heard
    }
}
