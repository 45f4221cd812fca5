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
const HEADER_BYTES: usize = 8;

pub struct Loads(Vec<Sampler>);

#[derive(Default)]
pub struct Heard {
    /// Each mapping with its time, oldest first.
    pub mappings: Vec<(u64, Mapping)>,
    pub has_gap: bool,
    /// When a buffer filled up, if one did.
    pub full_since_ns: Option<u64>,
}

/// What has been read of one buffer in one go. Reading makes room, so newer records may follow
/// those that filled it.
#[derive(Default)]
struct Backlog {
    bytes: usize,
    last_ns: u64,
}

impl Backlog {
    fn add(&mut self, body_bytes: usize, at_ns: u64) {
        (self.bytes, self.last_ns) = (self.bytes + HEADER_BYTES + body_bytes, at_ns);
    }
}

impl Heard {
    fn suspect_a_loss_after(&mut self, backlog: &Backlog) {
        if backlog.bytes > BUFFER_BYTES * 3 / 4 {
            self.has_gap = true;
            self.full_since_ns = Some(self.full_since_ns.unwrap_or(u64::MAX).min(backlog.last_ns));
        }
    }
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
            let mut backlog = Backlog::default();
            while let Some(record) = sampler.next_record() {
                // The time is the only field asked for, so it ends the record.
                let at_ns = record.to_contiguous().last_chunk().map_or(0, |time| u64::from_ne_bytes(*time));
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
                    Ok(Record::Lost(_)) => {
                        heard.has_gap = true;
                        heard.suspect_a_loss_after(&backlog);
                    }
                    _ => {}
                }
                backlog.add(record.len(), at_ns);
            }
            // The kernel reports a loss only with the next record, which may never come.
            heard.suspect_a_loss_after(&backlog);
        }
        heard.mappings.sort_by_key(|(at_ns, _)| *at_ns);
        heard
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loss_dates_from_when_the_buffer_filled_and_not_from_what_came_while_it_was_read() {
        let (mut heard, mut backlog) = (Heard::default(), Backlog::default());
        // A loss that is reported first of all was suspected at the last reading.
        heard.suspect_a_loss_after(&backlog);
        assert_eq!(heard.full_since_ns, None);
        (1..=256).for_each(|at_ns| backlog.add(120, at_ns));
        heard.suspect_a_loss_after(&backlog);
        backlog.add(120, 9000);
        heard.suspect_a_loss_after(&backlog);
        assert_eq!(heard.full_since_ns, Some(256));
    }
}
