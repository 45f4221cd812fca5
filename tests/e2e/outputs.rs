//! Reports say when the peak came and on what host, in every format, and give away no secret.

use std::fs;

use anyhow::{Context, Result};
use libtest_mimic::Trial;
use testbed::{GIB, Gpu};

use crate::dialogue::{Dialogue, Streams};
use crate::harness::{Machine, Need, trials};

const METRICS: [&str; 10] = [
    "torch_allocated",
    "torch_reserved",
    "gpu_allocations",
    "gpu_process",
    "gpu_device",
    "gpu_managed",
    "host_pinned",
    "host_rss",
    "host_pss",
    "host_uss",
];

pub fn trials() -> Vec<Trial> {
    trials![&[Need::Root];
        every_metric_has_a_value_or_a_reason,
        every_format_shows_the_peak_and_no_secret,
        peaks_are_timed,
        the_host_is_described,
        a_terminal_gets_a_live_status_line,
    ]
}

fn every_metric_has_a_value_or_a_reason() -> Result<()> {
    let machine = Machine::new()?;
    let job = machine.script("device 0 alloc a 1G exit 7");
    let report = machine.launch(&[], &job)?.finish_with(7)?;
    assert_eq!(report.json["format"], 1);
    assert_eq!(report.json["exit_code"], 7);
    for metric in METRICS {
        let figure = report.tree().peak(metric);
        match figure.bytes() {
            Some(_) => assert_ne!(figure.json["quality"], "unavailable", "{metric}"),
            None => figure.assert_unavailable(),
        }
    }
    report.tree().peak("torch_allocated").assert_unavailable();
    Ok(())
}

fn every_format_shows_the_peak_and_no_secret() -> Result<()> {
    let machine = Machine::new()?.with("ACCESS_TOKEN", "secret-variable");
    let mut job = machine.script("device 0 alloc a 3G setenv KEY");
    job.push("secret-argument".into());
    let report = machine.launch(&["-o", "r.md", "-o", "r.txt"], &job)?.finish()?;
    let read = |name| fs::read_to_string(machine.scratch.path().join(name));
    let (markdown, text) = (read("r.md")?, read("r.txt")?);
    assert!(markdown.lines().any(|line| line.starts_with('|')), "{markdown}");
    assert_ne!(markdown, text);
    assert_eq!(report.output.stdout.len(), 0, "the job's output is its own");
    for rendering in [markdown, text, report.output.stderr.join("\n")] {
        for expected in ["3.00 GiB", "exact", "workload"] {
            assert!(rendering.contains(expected), "no {expected} in:\n{rendering}");
        }
        assert!(!rendering.contains("secret"), "{rendering}");
    }
    assert!(!report.json.to_string().contains("secret"), "{}", report.json);
    Ok(())
}

/// Sleeps give lower bounds only, so a slow machine cannot fail this.
fn peaks_are_timed() -> Result<()> {
    let machine = Machine::new()?;
    let script = "device 0 sleep 300 alloc a 1G free a sleep 300 touch b 64M free b sleep 300";
    let report = machine.trace(&machine.script(script))?;
    let seconds_at = |metric| report.tree().peak(metric).json["at_seconds"].as_f64();
    let times_seconds = [
        0.0,
        seconds_at("gpu_allocations").context("no time for the GPU peak")?,
        seconds_at("host_rss").context("no time for the host peak")?,
        report.json["seconds"].as_f64().context("no duration")?,
    ];
    let in_order = times_seconds.windows(2).all(|pair| pair[1] - pair[0] > 0.29);
    assert!(in_order, "{times_seconds:?}");
    Ok(())
}

fn the_host_is_described() -> Result<()> {
    let machine = Machine::new()?;
    let report = machine.trace(&machine.script("device 0"))?;
    let host = &report.json["host"];
    let system = rustix::system::sysinfo();
    let total_bytes = system.totalram * u64::from(system.mem_unit);
    let cpu_info = fs::read_to_string("/proc/cpuinfo")?;
    let cpus = cpu_info.lines().filter(|it| it.starts_with("processor"));
    assert_eq!(host["kernel"], rustix::system::uname().release().to_str()?);
    assert_eq!(host["cpus"], cpus.count());
    assert_eq!(host["driver_version"], Gpu::DRIVER_VERSION);
    assert_eq!(host["cuda_version"], Gpu::CUDA_VERSION);
    assert_eq!(host["ram_total_bytes"], total_bytes);
    let used_bytes = host["ram_used_bytes"].as_u64().context("no RAM used")?;
    let free_bytes = host["ram_free_bytes"].as_u64().context("no RAM free")?;
    assert!(used_bytes > 0 && free_bytes > 0 && used_bytes + free_bytes <= total_bytes, "{host}");
    assert!(host["torch_version"].is_null(), "{host}");
    Ok(())
}

fn a_terminal_gets_a_live_status_line() -> Result<()> {
    let machine = Machine::new()?;
    let held_bytes = 3 * GIB - Gpu::CONTEXT_BYTES;
    let script = format!("device 0 wait ready alloc a {held_bytes} wait done");
    let mut job = machine.start_ready(&machine.script(&script))?;

    let variables: String = (machine.gpu.env().iter())
        .map(|(name, value)| format!("{}='{}' ", name.display(), value.display()))
        .collect();
    let program = crate::harness::gputrace_path()?;
    let (program, pid) = (program.display(), job.pid());
    let command = format!("exec env TERM=xterm {variables} '{program}' --pid {pid}");
    let mut terminal = Dialogue::start(machine.scratch.path(), Streams::Terminal, &command)?;
    terminal.expect("attached to")?;
    job.advance_to("done")?;
    // Tracing has not ended, so only the status line can say this.
    terminal.expect("3.00 GiB")?;
    terminal.send("\x03")?;
    terminal.finish(0).map(drop)
}
