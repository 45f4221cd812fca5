//! Lost events, full tables and malformed libraries cost figures their quality, and say why.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;
use object::NativeEndian;
use object::elf::{FileHeader64, SHT_DYNSYM, SectionHeader64};
use object::read::elf::{FileHeader, SectionHeader};
use rustix::fs::{CWD, FileType, Mode, mknodat};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, Signal, pidfd_getfd, pidfd_open};
use testbed::{GIB, Gpu, MIB};

use crate::harness::{Machine, Need, POLLS_MS, trials};
use crate::report::Report;

type Header = FileHeader64<NativeEndian>;
type Section = SectionHeader64<NativeEndian>;

pub fn trials() -> Vec<Trial> {
    trials![&[Need::Root];
        a_flood_while_gputrace_is_stopped,
        a_full_table_of_threads,
        a_full_table_of_processes,
        a_driver_that_is_cut_short,
        a_driver_without_section_headers,
        a_driver_with_a_huge_symbol_table,
        a_driver_with_countless_sections,
        a_pipe_and_garbage_named_as_drivers,
    ]
}

#[track_caller]
fn assert_partial(report: &Report, metric: &str, phrase: &str) {
    let peak = report.tree().peak(metric);
    let reason = peak.assert_quality("partial").json["reason"].as_str().unwrap_or_default();
    assert!(reason.contains(phrase), "no {phrase:?} in {reason:?}");
    assert!(report.output.to_string().contains(phrase), "no {phrase:?} in:\n{}", report.output);
}

/// The ring holds some 50,000 calls, so the spike after them is not recorded.
fn a_flood_while_gputrace_is_stopped() -> Result<()> {
    let machine = Machine::new()?;
    let script = "device 0 wait ready pairs 40000 1K alloc a 1G free a wait done";
    let mut tracer = machine.launch(&[], &machine.script(script))?;
    tracer.process.expect("ready")?;
    tracer.process.signal(Signal::STOP)?;
    tracer.process.advance_to("done")?;
    tracer.process.signal(Signal::CONT)?;
    let report = tracer.finish()?;
    assert_partial(&report, "gpu_allocations", "events were lost");
    assert_partial(&report, "gpu_process", "events were lost");
    Ok(())
}

/// Fills the tracer's tables of that size with ids that no task has, which spares the host
/// tens of thousands of real ones.
fn fill_tables(tracer_pid: u64, entries: u32) -> Result<()> {
    const BPF_MAP_UPDATE_ELEM: libc::c_long = 2;
    let tracer = pidfd_open(Pid::from_raw(tracer_pid.try_into()?).context("a pid")?, PidfdFlags::empty())?;
    let value = [u8::MAX; 4096];
    let mut filled = 0;
    for descriptor in fs::read_dir(format!("/proc/{tracer_pid}/fdinfo"))? {
        let descriptor = descriptor?;
        let info = fs::read_to_string(descriptor.path()).unwrap_or_default();
        if !info.contains("key_size:\t4\n") || !info.contains(&format!("max_entries:\t{entries}\n")) {
            continue;
        }
        let number = descriptor.file_name().to_string_lossy().parse()?;
        let table = pidfd_getfd(&tracer, number, PidfdGetfdFlags::empty())?;
        let is_array = info.contains("map_type:\t2\n");
        for key in if is_array { 0..entries } else { u32::MAX - entries..u32::MAX } {
            let request = [table.as_raw_fd() as u64, &raw const key as u64, value.as_ptr() as u64, 0];
            // SAFETY: the kernel only reads the request, the key and a value shorter than ours.
            unsafe { libc::syscall(libc::SYS_bpf, BPF_MAP_UPDATE_ELEM, &request, size_of_val(&request)) };
        }
        filled += 1;
    }
    ensure!(filled > 0, "gputrace has no table of {entries} entries");
    Ok(())
}

fn assert_full_table_is_admitted(entries: u32, work: &str) -> Result<Report> {
    let machine = Machine::new()?;
    let mut tracer = machine.launch(&[], &machine.script(&format!("wait ready {work} join")))?;
    tracer.process.expect("ready")?;
    fill_tables(tracer.process.pid(), entries)?;
    tracer.process.send("")?;
    let report = tracer.finish()?;
    assert_partial(&report, "gpu_allocations", "events were lost");
    Ok(report)
}

fn a_full_table_of_threads() -> Result<()> {
    assert_full_table_is_admitted(16_384, "thread { device 0 alloc a 1G }").map(drop)
}

fn a_full_table_of_processes() -> Result<()> {
    let report = assert_full_table_is_admitted(32_768, "fork { device 0 alloc a 1G touch b 64M }")?;
    assert_partial(&report, "host_rss", "events were lost");
    Ok(())
}

/// Puts the scratch directory first on the library path.
fn with_own_libraries() -> Result<(Machine, PathBuf)> {
    let machine = Machine::new()?;
    let (scratch, driver) = (machine.scratch.path().to_owned(), machine.simulator.library("libcuda.so.1"));
    let directories = [&scratch, &machine.simulator.nvml_directory, driver.parent().context("a folder")?];
    let library_path = std::env::join_paths(directories)?;
    Ok((machine.with("LD_LIBRARY_PATH", library_path), scratch))
}

/// The loader reads no section header, so the job runs. `damage` is told where those headers
/// begin, and where the one for the exported symbols does.
fn assert_only_the_probes_are_lost(damage: fn(&File, u64, u64) -> std::io::Result<()>) -> Result<()> {
    let (machine, _) = with_own_libraries()?;
    let driver = machine.copy_in(&machine.simulator.library("libcuda.so.1"), "libcuda.so.1")?;
    let bytes = fs::read(&driver)?;
    let header = Header::parse(&*bytes)?;
    let sections = header.section_headers(NativeEndian, &*bytes)?;
    let index =
        sections.iter().position(|it| it.sh_type(NativeEndian) == SHT_DYNSYM).context("no exports")?;
    let start = header.e_shoff(NativeEndian);
    damage(&File::options().write(true).open(driver)?, start, start + (index * size_of::<Section>()) as u64)?;

    let report =
        machine.trace(&machine.script(&format!("device 0 alloc a 1G touch b 64M sleep {POLLS_MS} rss")))?;
    let lost = report.tree().peak("gpu_allocations").json;
    assert!(lost["quality"] == "partial" || lost["quality"] == "unavailable", "{lost}");
    assert!(lost["reason"].to_string().contains("libcuda.so.1 could not be"), "{lost}");
    report.tree().peak("gpu_process").assert_bytes(GIB + Gpu::CONTEXT_BYTES);
    let host = report.tree().peak("host_rss");
    host.assert_near(report.output.numbers("rss")[0], 2 * MIB).assert_quality("approximate");
    Ok(())
}

fn a_driver_that_is_cut_short() -> Result<()> {
    assert_only_the_probes_are_lost(|file, sections, _| file.set_len(sections + 1))
}

fn a_driver_without_section_headers() -> Result<()> {
    assert_only_the_probes_are_lost(|file, _, _| {
        file.write_all_at(&[0; 8], std::mem::offset_of!(Header, e_shoff) as u64)?;
        file.write_all_at(&[0; 2], std::mem::offset_of!(Header, e_shnum) as u64)
    })
}

fn a_driver_with_a_huge_symbol_table() -> Result<()> {
    assert_only_the_probes_are_lost(|file, _, exports| {
        file.write_all_at(
            &(24_u64 << 40).to_ne_bytes(),
            exports + std::mem::offset_of!(Section, sh_size) as u64,
        )
    })
}

/// With a count of zero, the true one is the size of the first section.
fn a_driver_with_countless_sections() -> Result<()> {
    assert_only_the_probes_are_lost(|file, sections, _| {
        file.write_all_at(&[0; 2], std::mem::offset_of!(Header, e_shnum) as u64)?;
        file.write_all_at(&[0x7f; 8], sections + std::mem::offset_of!(Section, sh_size) as u64)
    })
}

/// They are where gputrace looks beforehand, but the job loads another file, so nothing is lost.
fn a_pipe_and_garbage_named_as_drivers() -> Result<()> {
    let (machine, directory) = with_own_libraries()?;
    mknodat(CWD, directory.join("libcuda.so.1"), FileType::Fifo, Mode::RUSR, 0)?;
    fs::write(directory.join("libcuda.so.2"), [&b"\x7fELF\x02\x01\x01"[..], &[0xff; 4096]].concat())?;
    let driver = machine.simulator.library("libcuda.so.1");
    let script = format!("driver {} sleep {POLLS_MS} device 0 alloc a 1G", driver.display());
    machine.trace(&machine.script(&script))?.tree().peak("gpu_allocations").assert_exact(GIB);
    Ok(())
}
