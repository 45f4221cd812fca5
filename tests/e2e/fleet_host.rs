//! One host of a fleet: namespaces with simulated GPUs of their own, where a daemon and its jobs run.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use testbed::{Output, Process, eventually};

use crate::harness::{Job, Machine, Need, gputrace_path};

pub const NEEDS: &[Need] = &[Need::Root, Need::Program("unshare"), Need::Program("nsenter")];

/// The node's logs and state are its own, so that a test can write a kubelet's or Docker's files.
const INIT: &str = "mount -t tmpfs -o mode=755 log /var/log && mount -t tmpfs -o mode=755 lib /var/lib \
                    && echo ready && read line";

/// Everything in it is killed when this is dropped.
pub struct FleetHost {
    init: Process,
    pub machine: Machine,
}

impl FleetHost {
    /// The cgroup namespace hides whatever unit or container the tests themselves run in.
    pub fn new(machine: Machine) -> Result<Self> {
        let words =
            ["unshare", "--pid", "--cgroup", "--fork", "--kill-child", "--mount-proc", "sh", "-c", INIT];
        Ok(Self { init: machine.start_ready(&words.map(Into::into).to_vec())?, machine })
    }

    /// Where the test finds one of the host's absolute paths.
    pub fn path(&self, path: &str) -> PathBuf {
        format!("/proc/{}/root{path}", self.init.pid()).into()
    }

    /// The same job, which first enters this host. The pids that it prints are the host's.
    pub fn inside(&self, job: &Job) -> Job {
        let namespaces = [("pid", "pid_for_children"), ("mount", "mnt"), ("cgroup", "cgroup")]
            .map(|(option, file)| format!("--{option}=/proc/{}/ns/{file}", self.init.pid()).into());
        let mut words: Job = vec!["nsenter".into()];
        words.extend(namespaces);
        words.extend(["sh", "-c", r#"cd "$0" && exec "$@""#].map(Into::into));
        words.push(self.machine.scratch.path().into());
        words.extend(job.iter().cloned());
        words
    }

    pub fn start(&self, job: &Job) -> Result<Process> {
        self.machine.start(&self.inside(job))
    }

    /// Waits until the job says `ready`, and returns it with its pid on this host.
    pub fn start_ready(&self, job: &Job) -> Result<(Process, String)> {
        let mut process = self.start(job)?;
        let pid = process.expect("ready")?;
        Ok((process, pid))
    }

    /// Starts `gputrace daemon` on a free port of loopback, and waits until it serves.
    pub fn daemon(&self, options: &[&str]) -> Result<Daemon> {
        self.daemon_of(&gputrace_path()?, options)
    }

    /// The same, with another copy of the program.
    pub fn daemon_of(&self, program: &Path, options: &[&str]) -> Result<Daemon> {
        let mut job: Job = ["sh", "-c", r#"echo ready $$ && exec "$@""#, "sh"].map(Into::into).to_vec();
        job.push(program.into());
        job.extend(["daemon", "--listen", "127.0.0.1:0"].iter().chain(options).map(Into::into));
        let (mut process, pid) = self.start_ready(&job)?;
        let url = process.expect_on_stderr("gputrace: serving http://")?;
        Ok(Daemon { process, pid, address: url.trim_end_matches("/metrics").to_owned() })
    }

    /// Sends the daemon a signal, such as `TERM`, and waits for its exit code.
    pub fn stop(&self, mut daemon: Daemon, signal: &str, exit_code: i32) -> Result<Output> {
        let kill = format!("kill -s {signal} {}", daemon.pid);
        self.start(&vec!["sh".into(), "-c".into(), kill.into()])?.finish(0)?;
        daemon.process.finish(exit_code)
    }
}

pub struct Daemon {
    pub process: Process,
    /// On its own host.
    pub pid: String,
    /// As in `127.0.0.1:40000`.
    pub address: String,
}

impl Daemon {
    /// Sends these bytes, and returns all of the answer.
    pub fn exchange(&self, request: &[u8]) -> Result<String> {
        let mut stream = TcpStream::connect(&self.address)?;
        stream.set_read_timeout(Some(Duration::from_secs(60)))?;
        stream.write_all(request)?;
        let mut answer = String::new();
        stream.read_to_string(&mut answer)?;
        Ok(answer)
    }

    /// The status and the body.
    pub fn get(&self, path: &str) -> Result<(u16, String)> {
        let answer = self.exchange(format!("GET {path} HTTP/1.1\r\nHost: test\r\n\r\n").as_bytes())?;
        let (head, body) = answer.split_once("\r\n\r\n").context("no HTTP answer")?;
        Ok((head.split(' ').nth(1).context("no status")?.parse()?, body.to_owned()))
    }

    pub fn scrape(&self) -> Result<Scrape> {
        let (status, text) = self.get("/metrics")?;
        ensure!(status == 200, "status {status}: {text}");
        let lines = text.lines().filter(|line| !line.starts_with('#'));
        let parse = |line| Series::parse(line).with_context(|| format!("not a series: {line}"));
        let series: Vec<_> = lines.map(parse).collect::<Result<_>>()?;
        let mut keys: Vec<_> = series.iter().map(|series| (&series.name, &series.labels)).collect();
        keys.sort();
        ensure!(keys.windows(2).all(|pair| pair[0] != pair[1]), "a series is repeated in:\n{text}");
        Ok(Scrape { series, text })
    }

    /// The first scrape of which `holds` is true.
    pub fn scrape_until(&self, what: &str, holds: impl Fn(&Scrape) -> bool) -> Result<Scrape> {
        let mut last = String::new();
        let found = eventually(what, || {
            let scrape = self.scrape()?;
            last = scrape.to_string();
            Ok(Some(scrape).filter(&holds))
        });
        found.with_context(|| last)
    }

    /// The first scrape in which the series has this value.
    pub fn await_value(&self, name: &str, labels: &[(&str, &str)], value: u64) -> Result<Scrape> {
        self.scrape_until(&format!("{name}{labels:?} is {value}"), |it| it.value(name, labels) == Some(value))
    }
}

pub struct Series {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub value: f64,
}

impl Series {
    fn parse(line: &str) -> Option<Self> {
        let (series, value) = line.rsplit_once(' ')?;
        let (name, mut rest) = series.split_once('{').unwrap_or((series, "}"));
        let mut labels = BTreeMap::new();
        while rest != "}" {
            // The format's three escapes are all JSON's too.
            let (label, quoted) = rest.trim_start_matches(',').split_once('=')?;
            let mut strings = serde_json::Deserializer::from_str(quoted).into_iter::<String>();
            labels.insert(label.to_owned(), strings.next()?.ok()?);
            rest = &quoted[strings.byte_offset()..];
        }
        Some(Self { name: name.to_owned(), labels, value: value.parse().ok()? })
    }

    fn has(&self, labels: &[(&str, &str)]) -> bool {
        labels.iter().all(|(label, value)| self.labels.get(*label).is_some_and(|own| own == value))
    }
}

pub struct Scrape {
    pub series: Vec<Series>,
    pub text: String,
}

impl Scrape {
    /// Those of this name that have at least these labels.
    pub fn select(&self, name: &str, labels: &[(&str, &str)]) -> Vec<&Series> {
        self.series.iter().filter(|series| series.name == name && series.has(labels)).collect()
    }

    /// Of the only such series.
    #[track_caller]
    pub fn value(&self, name: &str, labels: &[(&str, &str)]) -> Option<u64> {
        let found = self.select(name, labels);
        assert!(found.len() <= 1, "several of {name}{labels:?} in:\n{self}");
        found.first().map(|series| series.value as u64)
    }

    #[track_caller]
    pub fn assert(&self, name: &str, labels: &[(&str, &str)], value: impl Into<Option<u64>>) {
        let (actual, expected) = (self.value(name, labels), value.into());
        assert!(actual == expected, "{name}{labels:?} is {actual:?}, not {expected:?}, in:\n{self}");
    }
}

impl std::fmt::Display for Scrape {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut lines = self.text.lines().filter(|line| !line.starts_with('#'));
        lines.try_for_each(|line| writeln!(formatter, "{line}"))
    }
}
