//! Talks to a child process line by line, and never waits for it without a limit.

use std::fmt;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use serde_json::Value;

const PATIENCE: Duration = Duration::from_secs(60);

/// Polls until `condition` gives a value.
pub fn eventually<T>(what: &str, mut condition: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(value) = condition()? {
            return Ok(value);
        }
        ensure!(Instant::now() < deadline, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

/// All that a process printed.
pub struct Output {
    pub stdout: Vec<String>,
    pub stderr: Vec<String>,
}

impl Output {
    /// The first number after `word`, from each line of standard output that starts with it.
    pub fn numbers(&self, word: &str) -> Vec<u64> {
        self.stdout
            .iter()
            .filter_map(|line| line.strip_prefix(word)?.strip_prefix(' '))
            .filter_map(|rest| rest.split(' ').next()?.parse().ok())
            .collect()
    }

    /// The lines of standard output that are JSON objects.
    pub fn json_lines(&self) -> Vec<Value> {
        self.stdout
            .iter()
            .filter_map(|line| serde_json::from_str(line).ok())
            .filter(Value::is_object)
            .collect()
    }
}

impl fmt::Display for Output {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        (self.stdout.iter().chain(&self.stderr)).try_for_each(|line| writeln!(formatter, "{line}"))
    }
}

struct Stream {
    incoming: Receiver<String>,
    seen: Vec<String>,
}

impl Stream {
    fn follow(pipe: impl Read + Send + 'static) -> Self {
        let (sender, incoming) = mpsc::channel();
        let mut lines = BufReader::new(pipe).lines().map_while(Result::ok);
        thread::spawn(move || lines.try_for_each(|line| sender.send(line)));
        Self { incoming, seen: Vec::new() }
    }

    /// The rest of the next line that starts with `prefix`, or with `None`, the end of the stream.
    fn read_until(&mut self, prefix: Option<&str>) -> Result<String> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let patience = deadline.saturating_duration_since(Instant::now());
            match self.incoming.recv_timeout(patience) {
                Ok(line) => self.seen.push(line),
                Err(RecvTimeoutError::Disconnected) if prefix.is_none() => return Ok(String::new()),
                Err(error) => bail!("waiting for {}: {error}", prefix.unwrap_or("the end")),
            }
            if let Some(rest) = prefix.and_then(|prefix| self.seen.last()?.strip_prefix(prefix)) {
                return Ok(rest.trim().to_owned());
            }
        }
    }

    fn so_far(&mut self) -> Vec<String> {
        self.seen.extend(self.incoming.try_iter());
        self.seen.clone()
    }
}

/// A child in a process group of its own, which is killed if the test ends first.
pub struct Process {
    child: Child,
    stdout: Stream,
    stderr: Stream,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Result<Self> {
        let mut child = command
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .with_context(|| format!("cannot start {}", command.get_program().display()))?;
        Ok(Self {
            stdout: Stream::follow(child.stdout.take().context("no standard output")?),
            stderr: Stream::follow(child.stderr.take().context("no standard error")?),
            child,
        })
    }

    pub fn pid(&self) -> u64 {
        self.child.id().into()
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.child), signal)?)
    }

    pub fn send(&mut self, line: &str) -> Result<()> {
        let stdin = self.child.stdin.as_mut().context("input is closed")?;
        writeln!(stdin, "{line}").with_context(|| self.output().to_string())
    }

    /// The rest of the next line of standard output that starts with `prefix`.
    pub fn expect(&mut self, prefix: &str) -> Result<String> {
        let rest = self.stdout.read_until(Some(prefix));
        rest.with_context(|| self.situation())
    }

    pub fn expect_on_stderr(&mut self, prefix: &str) -> Result<String> {
        let rest = self.stderr.read_until(Some(prefix));
        rest.with_context(|| self.situation())
    }

    /// Lets a workload go on from one `wait` to the next, which says `word`.
    pub fn advance_to(&mut self, word: &str) -> Result<()> {
        self.send("")?;
        self.expect(word).map(drop)
    }

    pub fn output(&mut self) -> Output {
        Output { stdout: self.stdout.so_far(), stderr: self.stderr.so_far() }
    }

    /// Its output, and what each thread of its group is waiting for.
    fn situation(&mut self) -> String {
        let listing = Command::new("ps").args(["-eLo", "pgid,pid,tid,stat,time,wchan:32,comm"]).output();
        let listing = String::from_utf8_lossy(&listing.map(|it| it.stdout).unwrap_or_default()).into_owned();
        let group = format!("{} ", self.pid());
        let threads: Vec<_> = listing.lines().filter(|line| line.trim_start().starts_with(&group)).collect();
        format!("{}{}", self.output(), threads.join("\n"))
    }

    /// As [`Self::end`], where the exit code is known.
    pub fn finish(&mut self, exit_code: i32) -> Result<Output> {
        let (actual, output) = self.end()?;
        ensure!(actual == exit_code, "expected exit code {exit_code}, got {actual}:\n{output}");
        Ok(output)
    }

    /// Closes the input, and waits for the process and for all that share its output.
    ///
    /// Death by a signal counts as an exit code of 128 plus its number, as in a shell.
    pub fn end(&mut self) -> Result<(i32, Output)> {
        self.child.stdin = None;
        let ended = (self.stdout.read_until(None)).and_then(|_| self.stderr.read_until(None));
        ended.with_context(|| self.situation())?;
        let output = self.output();
        let status = eventually("the process exits", || Ok(self.child.try_wait()?))?;
        let exit_code = status.code().or(status.signal().map(|signal| 128 + signal));
        Ok((exit_code.context("no exit status")?, output))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Once reaped, the pid may be someone else's; workloads then end with their input.
        if let Ok(None) = self.child.try_wait() {
            let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
            let _ = self.child.wait();
        }
    }
}
