//! Turns files into a report: one JSON report, one recording, or the recordings of one job.

use std::{
    cmp::Reverse,
    collections::BinaryHeap,
    fs::File,
    io::{BufRead, BufReader, Read},
    ops::Range,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use rustc_hash::FxHashMap;

use super::load_limits;
use crate::{
    ledger::{Ledger, window::Window},
    model::{
        event::{Event, What},
        units::seconds,
    },
    recording::{Reader, may_start_recording},
    report::{hosts::Sums, schema::Report},
};

/// A report of ten thousand processes is a tenth of this.
const MAX_JSON_BYTES: u64 = 256 << 20;

pub fn report(paths: &[PathBuf], window: &Window) -> Result<Report> {
    let (owned_paths, window) = (paths.to_vec(), window.clone());
    load_limits::within_memory(paths, move || read_files(&owned_paths, &window))
}

pub(super) fn read_files(paths: &[PathBuf], window: &Window) -> Result<Report> {
    let mut replays = Vec::new();
    for path in paths {
        let mut source = BufReader::new(File::open(path).with_context(|| cannot_read(path))?);
        let start = source.fill_buf().with_context(|| cannot_read(path))?;
        if !may_start_recording(start) {
            let report = read_json(source).with_context(|| cannot_read(path))?;
            ensure!(
                paths.len() == 1,
                "{} is a JSON report, and only recordings can be added together; record with `-o run.gputrace`",
                path.display()
            );
            ensure!(
                window.is_whole(),
                "{} is a JSON report, and only a recording can be narrowed; record with `-o run.gputrace`",
                path.display()
            );
            return Ok(report);
        }
        replays.push(Replay::open(path, source, window).with_context(|| cannot_read(path))?);
    }
    let report = match &mut replays[..] {
        [only] => {
            while only.advance()? {}
            Report::new(&only.ledger)
        }
        several => merge(several)?,
    };
    log::debug!("replayed {} events", replays.iter().map(|replay| replay.events).sum::<u64>());
    if !replays.iter().any(|replay| replay.ledger.window.has_opened) && !window.is_whole() {
        bail!("{}", replays[0].ledger.why_window_is_empty());
    }
    Ok(report)
}

fn cannot_read(path: &Path) -> String {
    format!("cannot read {}", path.display())
}

fn read_json(source: impl Read) -> Result<Report> {
    let text = read_text(source, MAX_JSON_BYTES)?
        .context("it is not a recording, and is past the limit of 256 MiB for a JSON report")?;
    Report::from_json(&text)
}

/// None if it is longer than `most_bytes`.
pub fn read_text(source: impl Read, most_bytes: u64) -> Result<Option<String>> {
    let mut bytes = Vec::new();
    source.take(most_bytes + 1).read_to_end(&mut bytes)?;
    // Editors and PowerShell add a byte-order mark, and may save as UTF-16.
    Ok((bytes.len() as u64 <= most_bytes).then(|| encoding_rs::UTF_8.decode(&bytes).0.into_owned()))
}

struct Replay<'a> {
    path: &'a Path,
    reader: Reader<BufReader<File>>,
    ledger: Ledger,
    next: Option<Event>,
    events: u64,
}

impl<'a> Replay<'a> {
    /// Reads as far as the start of the run.
    fn open(path: &'a Path, source: BufReader<File>, window: &Window) -> Result<Self> {
        let mut reader = Reader::new(source)?;
        let mut ledger = Ledger::within(window.clone());
        while ledger.run.is_none() {
            ledger.apply(
                reader
                    .next_event()?
                    .context("it was cut short before the run began, so there is nothing to report")?,
            );
            load_limits::check(&ledger)?;
        }
        Ok(Self { path, next: reader.next_event()?, reader, ledger, events: 0 })
    }

    /// False once there is nothing left.
    fn advance(&mut self) -> Result<bool> {
        let Some(event) = self.next.take() else { return Ok(false) };
        if !matches!(event.what, What::Ended { .. }) {
            self.next = self.reader.next_event().with_context(|| cannot_read(self.path))?;
        }
        self.ledger.apply(event);
        load_limits::check(&self.ledger).with_context(|| cannot_read(self.path))?;
        self.events += 1;
        Ok(true)
    }

    fn began_unix_ns(&self) -> u64 {
        self.ledger.run.as_ref().map_or(0, |run| run.began_unix_ns)
    }

    fn unix_ns(&self, at_ns: u64) -> u64 {
        self.began_unix_ns().saturating_add(at_ns.saturating_sub(self.ledger.began_ns))
    }
}

fn merge(replays: &mut [Replay<'_>]) -> Result<Report> {
    for (position, replay) in replays.iter().enumerate() {
        let identity = |replay: &Replay<'_>| {
            replay.ledger.run.as_ref().map(|run| (run.host.name.clone(), run.root, run.began_unix_ns))
        };
        if let Some(twin) = replays[..position].iter().find(|other| identity(other) == identity(replay)) {
            bail!(
                "{} and {} are the same recording; give each part once",
                twin.path.display(),
                replay.path.display()
            );
        }
    }
    let began_unix_ns = replays.iter().map(Replay::began_unix_ns).min().unwrap_or(0);
    let mut sums = Sums::new(replays.len(), began_unix_ns);
    let mut queue: BinaryHeap<_> =
        replays.iter().enumerate().map(|(part, replay)| Reverse((replay.began_unix_ns(), part))).collect();
    while let Some(Reverse((unix_ns, part))) = queue.pop() {
        let replay = &mut replays[part];
        replay.advance()?;
        sums.observe(part, &replay.ledger, replay.next.is_none(), unix_ns);
        queue.extend(replay.next.as_ref().map(|event| Reverse((replay.unix_ns(event.at_ns), part))));
    }
    refuse_overlap(replays)?;
    let part = |replay: &Replay<'_>| {
        let name = replay.path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        (name, Report::new(&replay.ledger), seconds(replay.began_unix_ns() - began_unix_ns))
    };
    Ok(sums.merge(replays.iter().map(part).collect()))
}

/// A process that two tracers followed at once would count twice.
fn refuse_overlap(replays: &[Replay<'_>]) -> Result<()> {
    let mut seen = FxHashMap::<_, Vec<(&Replay<'_>, Range<u64>)>>::default();
    for replay in replays {
        let Ledger { run: Some(run), tree, now_ns, .. } = &replay.ledger else { continue };
        // Ranks in containers may have both a host name and a pid in common.
        let is_other_rank = |other: &Replay<'_>| {
            let rank = other.ledger.run.as_ref().and_then(|run| run.rank);
            rank.zip(run.rank).is_some_and(|(theirs, ours)| theirs != ours)
        };
        for process in tree.ended.iter().chain(tree.live.values().map(|live| &live.process)) {
            let life =
                replay.unix_ns(process.started_ns)..replay.unix_ns(process.ended_ns.unwrap_or(*now_ns));
            let lives = seen.entry((&run.host.name, process.pid)).or_default();
            let twin = lives.iter().find(|(other, known)| {
                other.path != replay.path
                    && !is_other_rank(other)
                    && known.start < life.end
                    && life.start < known.end
            });
            if let Some((other, _)) = twin {
                bail!(
                    "{} and {} both traced pid {} on one host, which would count twice; report on them separately",
                    other.path.display(),
                    replay.path.display(),
                    process.pid
                );
            }
            lives.push((replay, life));
        }
    }
    Ok(())
}
