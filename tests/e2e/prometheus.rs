//! A real Prometheus scrapes three hosts, and the rules and dashboard in `deploy/` work on what it stores.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;
use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;
use testbed::{GIB, Gpu, MIB, Process, Torch, eventually, prometheus_program};

use crate::cgroup::Cgroup;
use crate::fleet_host::{self, Daemon, FleetHost};
use crate::harness::{Job, Machine, Need, gputrace_path, trials};

pub fn trials() -> Vec<Trial> {
    let debian = Need::Program("apt-get");
    let needs = [fleet_host::NEEDS, &[debian, Need::Program("setpriv"), Need::MemoryCgroup]].concat();
    let mut trials = trials![&needs; a_job_on_three_hosts_is_one_query];
    trials.extend(trials![&[debian]; the_rules_pass_their_unit_tests]);
    trials
}

fn deployed(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../deploy").join(path)
}

fn promtool() -> Result<Command> {
    Ok(Command::new(prometheus_program("promtool")?))
}

struct Prometheus {
    process: Process,
    url: String,
    _storage: TempDir,
}

impl Prometheus {
    /// Each daemon's `instance` is its position.
    fn scraping(daemons: &[Daemon]) -> Result<Self> {
        let storage = tempfile::tempdir()?;
        let target = |(position, daemon): (usize, &Daemon)| json!({"targets": [daemon.address], "labels": {"instance": position.to_string()}});
        let targets: Vec<_> = daemons.iter().enumerate().map(target).collect();
        let settings = json!({
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [deployed("prometheus/rules.yml")],
            "scrape_configs": [{"job_name": "gputrace", "static_configs": targets}],
        });
        fs::write(storage.path().join("settings.yml"), settings.to_string())?;
        let mut command = Command::new(prometheus_program("prometheus")?);
        command.current_dir(&storage).args([
            "--config.file=settings.yml",
            "--storage.tsdb.path=data",
            "--web.listen-address=127.0.0.1:0",
            "--log.format=json",
        ]);
        let mut process = Process::spawn(&mut command)?;
        let (mut address, mut is_ready) = (None, false);
        while address.is_none() || !is_ready {
            let line: Value = serde_json::from_str(&format!("{{{}", process.expect_on_stderr("{")?))?;
            is_ready |= line["msg"] == "Server is ready to receive web requests.";
            if line["msg"] == "Listening on" {
                address = line["address"].as_str().map(str::to_owned);
            }
        }
        Ok(Self { process, url: format!("http://{}", address.unwrap_or_default()), _storage: storage })
    }

    /// The value of each series in the answer, lowest first.
    fn query(&self, query: &str) -> Result<Vec<f64>> {
        let output = promtool()?.args(["query", "instant", "--format=json", &self.url, query]).output()?;
        ensure!(output.status.success(), "{query}: {}", String::from_utf8_lossy(&output.stderr));
        let answer: Vec<Value> = serde_json::from_slice(&output.stdout)?;
        let value = |series: &Value| series["value"][1].as_str()?.parse().ok();
        let mut values: Vec<f64> = answer.iter().map(value).collect::<Option<_>>().context("no value")?;
        values.sort_by(f64::total_cmp);
        Ok(values)
    }

    fn await_answer(&self, query: &str, holds: impl Fn(&[f64]) -> bool) -> Result<()> {
        let mut last = Vec::new();
        let outcome = eventually(query, || {
            last = self.query(query)?;
            Ok(holds(&last).then_some(()))
        });
        outcome.with_context(|| format!("the last answer was {last:?}"))
    }

    fn await_values(&self, query: &str, values: &[u64]) -> Result<()> {
        self.await_answer(query, |answer| answer.iter().copied().eq(values.iter().map(|&it| it as f64)))
    }
}

/// A program that runs gputrace with only the capabilities that the DaemonSet gives it.
fn confined_gputrace(machine: &Machine) -> Result<PathBuf> {
    let manifest = fs::read_to_string(deployed("kubernetes/daemonset.yml"))?;
    let added = manifest.lines().find_map(|line| line.trim().strip_prefix("add: [")?.strip_suffix(']'));
    let added = added.context("the DaemonSet adds no capability")?.to_lowercase().replace(", ", ",+");
    let program = gputrace_path()?;
    let script = format!(
        "#!/bin/sh\nexec setpriv --inh-caps=-all --bounding-set=-all,+{added} '{}' \"$@\"\n",
        program.display()
    );
    let draft = machine.scratch.path().join("confined.sh");
    fs::write(&draft, script)?;
    machine.copy_in(&draft, "confined")
}

fn as_nobody(job: Job) -> Job {
    let words = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"];
    words.into_iter().map(Into::into).chain(job).collect()
}

fn a_job_on_three_hosts_is_one_query() -> Result<()> {
    let scheduler = Cgroup::new()?;
    let slurm = scheduler.named("slurm")?;
    let job = slurm.named("job_4242")?;
    let machines = [Machine::new()?, Machine::new()?, Machine::with_torch(Torch::DEFAULT_VERSION)?];
    let program = confined_gputrace(&machines[0])?;
    let ranks = [
        machines[0].script("device 0 alloc a 2G device 1 alloc b 3G wait ready"),
        machines[1].script("device 0 alloc a 128M wait ready alloc spike 15G sleep 1 free spike wait spiked"),
        machines[2].tensors("alloc a 1G wait ready overflow 20G wait refused"),
    ];
    let neighbour = machines[0].script("device 0 alloc a 5G wait ready");
    let hosts: Vec<_> = machines.into_iter().map(FleetHost::new).collect::<Result<_>>()?;
    let daemons: Vec<_> = hosts.iter().map(|host| host.daemon_of(&program, &[])).collect::<Result<_>>()?;
    let prometheus = Prometheus::scraping(&daemons)?;

    let start = |(host, rank): (&FleetHost, Job)| Ok(host.start_ready(&job.confine(as_nobody(rank)))?.0);
    let mut ranks: Vec<_> = hosts.iter().zip(ranks).map(start).collect::<Result<_>>()?;
    let _neighbour = hosts[0].start_ready(&neighbour)?;
    let of_job = |metric: &str| format!(r#"{metric}{{kind="slurm",workload="4242",user="nobody"}}"#);
    let (now, peak) =
        (of_job("gputrace_gpu_allocations_bytes"), of_job("gputrace_gpu_allocations_peak_bytes"));
    prometheus.await_values(&peak, &[128 * MIB, GIB, 2 * GIB, 3 * GIB])?;

    // Stopped, it cannot scrape during the spike by chance.
    prometheus.process.signal(Signal::STOP)?;
    ranks[1].advance_to("spiked")?;
    ranks[2].advance_to("refused")?;
    prometheus.process.signal(Signal::CONT)?;

    let spike_bytes = 15 * GIB + 128 * MIB;
    prometheus.await_values(&format!("max(max_over_time({peak}[1h]))"), &[spike_bytes])?;
    prometheus.await_values(&format!("sum(max_over_time({peak}[1h]))"), &[spike_bytes + 6 * GIB])?;
    let window = of_job("gputrace_gpu_allocations_window_max_bytes");
    prometheus.await_values(&window, &[GIB, 2 * GIB, 3 * GIB, spike_bytes])?;
    // No scrape saw it.
    prometheus.await_values(&format!("max(max_over_time({now}[1h]))"), &[3 * GIB])?;

    let held = of_job("workload_gpu:gputrace_held_bytes:peak");
    let with_contexts = [GIB, 2 * GIB, 3 * GIB].map(|bytes| bytes + Gpu::CONTEXT_BYTES);
    prometheus.await_values(&format!(r#"{held} unless on (instance) up{{instance="1"}}"#), &with_contexts)?;
    let share = (3 * GIB + Gpu::CONTEXT_BYTES) as f64 / (Gpu::CAPACITY_BYTES - Gpu::RESERVED_BYTES) as f64;
    let used = r#"gpu:gputrace_device_memory_used:ratio{instance="0",gpu="1"}"#;
    prometheus.await_answer(used, |answer| answer == [share])?;
    let firing = r#"ALERTS{alertstate="firing",workload="4242""#;
    for alert in [
        r#"alertname="GpuWorkloadNearCapacity",instance="1""#,
        r#"alertname="GpuWorkloadOutOfMemory",instance="2",cause="capacity""#,
    ] {
        prometheus.await_values(&format!("{firing},{alert}}}"), &[1])?;
    }
    prometheus.await_values(r#"count(ALERTS{alertstate="firing"})"#, &[2])?;
    // The three small ranks' GPUs, and not the spike's or the neighbour's 5 GiB.
    prometheus.await_values(r#"count(ALERTS{alertname="GpuWorkloadOverProvisioned"})"#, &[3])?;

    check_dashboard(&prometheus)?;
    daemons.iter().try_for_each(check_metrics)
}

/// Every query has an answer, but the one for kills, of which there were none.
fn check_dashboard(prometheus: &Prometheus) -> Result<()> {
    let dashboard: Value = serde_json::from_slice(&fs::read(deployed("grafana/dashboard.json"))?)?;
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let targets = list(&dashboard["panels"]).into_iter().flat_map(|panel| list(&panel["targets"]));
    let mut queries: Vec<_> =
        targets.map(|target| target["expr"].as_str().unwrap_or("").to_owned()).collect();
    ensure!(!queries.is_empty(), "the dashboard has no query");
    for variable in list(&dashboard["templating"]["list"]).iter().filter(|it| it["type"] == "query") {
        let arguments = variable["query"].as_str().and_then(|query| query.strip_prefix("label_values("));
        let arguments = arguments.and_then(|it| it.strip_suffix(')')?.rsplit_once(", "));
        let (series, label) = arguments.with_context(|| format!("not understood: {variable}"))?;
        // This keeps only the series that have the label.
        queries.push(format!("{series} unless on ({label}) vector(1)"));
    }
    let variables = [
        ("$instance", ".*"),
        ("$kind", "slurm"),
        ("$workload", "4242"),
        ("$__range", "6h"),
        ("$__rate_interval", "1m"),
    ];
    for query in queries {
        let query = variables.iter().fold(query, |query, (name, value)| query.replace(name, value));
        if let Some(kills) = query.strip_suffix(" > 0").filter(|query| query.contains("oom_kills")) {
            prometheus.await_values(kills, &[0, 0, 0])?;
            prometheus.await_values(&query, &[])?;
        } else {
            prometheus.await_answer(&query, |answer| !answer.is_empty())?;
        }
    }
    Ok(())
}

fn check_metrics(daemon: &Daemon) -> Result<()> {
    let mut check = Process::spawn(promtool()?.args(["check", "metrics"]))?;
    check.send(daemon.scrape()?.text.trim_end())?;
    check.finish(0).map(drop)
}

fn the_rules_pass_their_unit_tests() -> Result<()> {
    let mut command = promtool()?;
    command.args(["test", "rules"]).arg(deployed("prometheus/rules.test.yml"));
    Process::spawn(&mut command)?.finish(0).map(drop)
}
