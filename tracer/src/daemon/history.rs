//! Summaries of finished workloads, and recordings of out-of-memory events, in one bounded folder.
//!
//! A file is named `TIME_KIND_ID_NAME.json` or `.gputrace`. It belongs to the workload's user and is
//! readable by no one else, so the kernel decides who may open it. The folder is ours alone to write.

use std::{
    collections::BTreeMap,
    fs::{self, DirBuilder, File, Permissions},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown},
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};

use crate::{
    fleet::{Excerpt, Keepsake},
    model::{units::Unit, workload::Identity},
    recording::{self, Writer},
    render::Format,
};

pub const DEFAULT_DIRECTORY: &str = "/var/lib/gputrace";
const SUMMARY: &str = ".json";
const DRAFT: &str = ".draft";
const MAX_FILES: usize = 20_000;
const BLOCK_BYTES: u64 = 4096;

pub struct History {
    directory: PathBuf,
    limit_bytes: u64,
    /// Each file's size as it was written, oldest first. Its owner could make it larger.
    files: BTreeMap<String, u64>,
    pub bytes: u64,
    last_ms: u64,
    /// Keeps a second daemon from pruning and overwriting this one's files.
    _lock: File,
}

/// A keepsake as it waits for the disk. A report is some fifty times the size of its compressed JSON.
pub struct Entry {
    identity: Arc<Identity>,
    content: Content,
}

enum Content {
    CompressedSummary(Vec<u8>),
    Recording(Excerpt),
}

impl Entry {
    pub fn new(keepsake: Keepsake) -> io::Result<Self> {
        Ok(match keepsake {
            Keepsake::Summary(identity, report) => {
                let compressed = zstd::bulk::compress(&Format::Json.render(&report, Unit::Auto), 1)?;
                // The compressor's buffer has room for the worst case.
                Self { identity, content: Content::CompressedSummary(compressed.as_slice().to_vec()) }
            }
            Keepsake::Recording(identity, excerpt) => Self { identity, content: Content::Recording(excerpt) },
        })
    }
}

/// Whether a name is of the form that is written here. Nothing else in the folder is ever removed.
fn fields(name: &str) -> Option<[&str; 4]> {
    let stem = name.strip_suffix(SUMMARY).or(name.strip_suffix(recording::EXTENSION))?;
    let fields: [&str; 4] = stem.split('_').collect::<Vec<_>>().try_into().ok()?;
    (fields[0].len() == 13 && fields[0].bytes().all(|byte| byte.is_ascii_digit())).then_some(fields)
}

fn safe(text: &str) -> String {
    text.chars()
        .take(80)
        .map(|character| if character.is_ascii_alphanumeric() || character == '.' { character } else { '-' })
        .collect()
}

impl History {
    pub fn open(directory: &Path, limit_bytes: u64) -> Result<Self> {
        let remedy = || {
            format!(
                "cannot keep a history in {}; choose another --history folder, or pass --no-history",
                directory.display()
            )
        };
        DirBuilder::new().recursive(true).mode(0o755).create(directory).with_context(remedy)?;
        let lock = File::open(directory).with_context(remedy)?;
        let folder = lock.metadata()?;
        let is_ours = folder.uid() == rustix::process::geteuid().as_raw() && folder.mode() & 0o022 == 0;
        ensure!(
            is_ours,
            "{} must belong to the daemon's user and be writable by no one else; change that, or choose another --history folder",
            directory.display()
        );
        ensure!(
            lock.try_lock().is_ok(),
            "another gputrace daemon keeps its history in {}; stop it, or choose another --history folder",
            directory.display()
        );
        let _ = fs::remove_file(directory.join(DRAFT));
        let entries = fs::read_dir(directory).with_context(remedy)?.flatten();
        let files: BTreeMap<_, _> = entries
            .filter_map(|entry| {
                Some((
                    entry.file_name().into_string().ok().filter(|name| fields(name).is_some())?,
                    entry.metadata().ok()?.len().next_multiple_of(BLOCK_BYTES),
                ))
            })
            .collect();
        let mut history = Self {
            directory: directory.to_owned(),
            limit_bytes,
            bytes: files.values().sum(),
            files,
            last_ms: 0,
            _lock: lock,
        };
        history.make_room(0);
        Ok(history)
    }

    pub fn keep(&mut self, Entry { identity, content }: Entry) -> io::Result<()> {
        let (extension, bytes) = match content {
            Content::CompressedSummary(json) => (SUMMARY, zstd::decode_all(&json[..])?),
            Content::Recording(excerpt) => {
                (recording::EXTENSION, Writer::write_all(Vec::new(), excerpt.events())?)
            }
        };
        let stored_bytes = (bytes.len() as u64).next_multiple_of(BLOCK_BYTES);
        if stored_bytes > self.limit_bytes {
            return Err(io::Error::other("it is larger than --history-size"));
        }
        self.make_room(stored_bytes);
        self.last_ms =
            (std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64).max(self.last_ms + 1);
        let known_as = identity.pod.as_ref().or(identity.name.as_ref()).map_or("", String::as_str);
        let name = format!(
            "{:013}_{}_{}_{}{extension}",
            self.last_ms,
            identity.kind.name(),
            safe(&identity.id),
            safe(known_as)
        );
        let draft = self.directory.join(DRAFT);
        let written = write_private(&draft, &bytes, &identity)
            .and_then(|()| fs::rename(&draft, self.directory.join(&name)));
        written.inspect_err(|_| drop(fs::remove_file(&draft)))?;
        self.files.insert(name, stored_bytes);
        self.bytes += stored_bytes;
        Ok(())
    }

    fn make_room(&mut self, bytes: u64) {
        while self.bytes + bytes > self.limit_bytes || self.files.len() >= MAX_FILES {
            let Some((oldest, stored_bytes)) = self.files.pop_first() else { return };
            let _ = fs::remove_file(self.directory.join(oldest));
            self.bytes -= stored_bytes;
        }
    }
}

fn write_private(path: &Path, bytes: &[u8], identity: &Identity) -> io::Result<()> {
    let mut file = File::options().write(true).create_new(true).mode(0o400).open(path)?;
    file.write_all(bytes)?;
    file.set_permissions(Permissions::from_mode(0o400))?;
    // A daemon without the right to give files away keeps them to itself.
    let _ = fchown(&file, identity.uid, None);
    file.sync_data()
}

/// The latest summary, or recording, of the workload with this id, container name or pod.
pub fn find(directory: &Path, job: &str, wants_recording: bool) -> Result<PathBuf> {
    let entries = fs::read_dir(directory).with_context(|| format!("cannot read the history in {}; is `gputrace daemon` running here? --history names another folder", directory.display()))?;
    let (wanted, extension) = (safe(job), if wants_recording { recording::EXTENSION } else { SUMMARY });
    // A container's id is kept as its first twelve digits, and may be given in full.
    let is_wanted = |[_, _, id, name]: [&str; 4]| {
        id == wanted || name == wanted || (id.len() == 12 && wanted.len() == 64 && wanted.starts_with(id))
    };
    let names = entries.flatten().filter_map(|entry| entry.file_name().into_string().ok());
    let mut matches: Vec<_> = names
        .filter(|name| name.ends_with(extension) && fields(name).is_some_and(is_wanted))
        .map(|name| directory.join(name))
        .collect();
    matches.sort();
    match matches.iter().rfind(|path| File::open(path).is_ok()) {
        Some(path) => Ok(path.clone()),
        None if !matches.is_empty() => {
            bail!("job {job} is another user's; only its owner and root can open it")
        }
        None if wants_recording => bail!(
            "{} has no out-of-memory recording of job {job}; leave out --oom for its summary",
            directory.display()
        ),
        None => bail!(
            "{} has no summary of job {job}; one is written a few seconds after a job's last GPU process ends, on the host where it ran",
            directory.display()
        ),
    }
}
