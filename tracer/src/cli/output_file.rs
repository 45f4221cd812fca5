//! A report's destination: checked before the job starts, written after, with the invoker's rights.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};
use std::process;
use std::time::UNIX_EPOCH;

use anyhow::anyhow;
use nix::sys::signal::{SigSet, Signal};
use rustix::fs::{OFlags, PROC_SUPER_MAGIC, fcntl_setfl, statfs};

use crate::capture::launch::{Account, Invoker};

/// The kernel's own limit on a chain of symbolic links.
const MAX_LINKS: usize = 40;

/// A path that the invoker could write to when the job started.
pub struct OutputFile {
    path: PathBuf,
    /// Whose rights apply, if not our own. The kernel does the checking, so no link or race can
    /// lead root to a place where that user could not write.
    account: Option<Account>,
    /// A pipe, a device or one of our own streams. A file is looked up afresh at the end, since
    /// jobs often delete and recreate their output directory.
    stream: Option<File>,
}

impl OutputFile {
    /// Checks that `path` can be written, and leaves it as it was.
    pub fn prepare(path: &Path, invoker: &Invoker) -> anyhow::Result<OutputFile> {
        let account = invoker.account().cloned();
        let stream =
            act(account.as_ref(), || check(path)).map_err(|error| explain(path, account.as_ref(), &error))?;
        Ok(OutputFile { path: path.to_owned(), account, stream })
    }

    /// Opens the destination, emptied, to be written bit by bit.
    pub fn opener(&mut self) -> impl FnOnce() -> io::Result<File> + Send + use<> {
        let (path, account, stream) = (self.path.clone(), self.account.clone(), self.stream.take());
        move || {
            survive_size_limit();
            stream.map_or_else(|| act(account.as_ref(), || File::create(path)), Ok)
        }
    }

    pub fn explain(&self, error: &io::Error) -> anyhow::Error {
        explain(&self.path, self.account.as_ref(), error)
    }

    /// Makes `bytes` the file's content. If that fails, an older file is left whole where possible.
    pub fn write(self, bytes: &[u8]) -> anyhow::Result<()> {
        survive_size_limit();
        act(self.account.as_ref(), || match self.stream {
            Some(mut stream) => stream.write_all(bytes),
            None => write_file(&self.path, bytes),
        })
        .map_err(|error| explain(&self.path, self.account.as_ref(), &error))
    }
}

/// Makes this thread's write past `ulimit -f` an error, where it would otherwise kill us.
fn survive_size_limit() {
    let _ = SigSet::from(Signal::SIGXFSZ).thread_block();
}

fn act<T: Send>(account: Option<&Account>, action: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    match account {
        Some(account) => account.act(action),
        None => action(),
    }
}

fn explain(path: &Path, account: Option<&Account>, error: &io::Error) -> anyhow::Error {
    let remedy = match error.kind() {
        ErrorKind::NotFound => "create its directory first, or choose another path",
        ErrorKind::IsADirectory => "choose the name of a file",
        ErrorKind::PermissionDenied if account.is_some() => {
            "choose a path that you can write to without sudo"
        }
        ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => "choose a path that you can write to",
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => {
            "free some space, or choose a path on another disk"
        }
        _ => "choose another path",
    };
    anyhow!("cannot write {}: {error}; {remedy}", path.display())
}

/// Tries what writing will need. Returns the destination, open, if it is a stream.
fn check(path: &Path) -> io::Result<Option<File>> {
    let Some(existing) = metadata_if_present(path)? else {
        // `Path` overlooks these endings, which only a directory can have.
        let text = path.as_os_str().as_encoded_bytes();
        if text.ends_with(b"/") || text.ends_with(b"/.") {
            return Err(ErrorKind::IsADirectory.into());
        }
        let target = follow_links(path)?.ok_or(ErrorKind::NotFound)?;
        return Draft::beside(&target).map(|_| None);
    };
    if let Some(stream) = own_stream(&existing) {
        return Ok(Some(stream));
    }
    let opened = File::options().write(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path);
    match opened {
        Ok(_) if existing.is_file() => Ok(None),
        Ok(stream) => {
            fcntl_setfl(&stream, OFlags::empty())?;
            Ok(Some(stream))
        }
        // A FIFO that we may write to, whose reader has until the end of the job to arrive.
        Err(error) if error.raw_os_error() == Some(libc::ENXIO) && existing.file_type().is_fifo() => Ok(None),
        Err(error) => Err(error),
    }
}

/// Our standard output or error, if it is `file`. Opening it anew would overwrite what the job
/// has printed there.
fn own_stream(file: &Metadata) -> Option<File> {
    [io::stdout().as_fd(), io::stderr().as_fd()]
        .into_iter()
        .filter_map(|stream| stream.try_clone_to_owned().ok().map(File::from))
        .find(|stream| {
            let stream = stream.metadata();
            stream.is_ok_and(|stream| (stream.dev(), stream.ino()) == (file.dev(), file.ino()))
        })
}

fn write_file(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let older = metadata_if_present(path)?;
    if older.as_ref().is_none_or(is_replaceable)
        && let Some(target) = follow_links(path)?
    {
        match replace(&target, older.as_ref(), bytes) {
            // The file may be writable though its directory is not, have a group that we cannot
            // give, or be a mount point.
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::PermissionDenied
                        | ErrorKind::ReadOnlyFilesystem
                        | ErrorKind::InvalidInput
                        | ErrorKind::ResourceBusy
                ) => {}
            outcome => return outcome,
        }
    }
    fs::write(path, bytes)
}

/// Whether a new file in its place would be the same to everyone who uses it.
fn is_replaceable(file: &Metadata) -> bool {
    file.is_file() && file.nlink() == 1 && file.uid() == rustix::process::geteuid().as_raw()
}

fn replace(target: &Path, older: Option<&Metadata>, bytes: &[u8]) -> io::Result<()> {
    let mut draft = Draft::beside(target)?;
    if let Some(older) = older {
        fchown(&draft.file, None, Some(older.gid()))?;
        draft.file.set_permissions(older.permissions())?;
    }
    draft.file.write_all(bytes)?;
    // Network file systems report a full disk only now.
    draft.file.sync_data()?;
    fs::rename(&draft.path, target)
}

fn metadata_if_present(path: &Path) -> io::Result<Option<Metadata>> {
    match fs::metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        found => found.map(Some),
    }
}

/// The name at the end of a chain of links, which need not exist. `None` if the chain passes
/// through `/proc`, where a link such as `/dev/fd/3` stands for an open file and not for a name.
fn follow_links(path: &Path) -> io::Result<Option<PathBuf>> {
    let mut path = path.to_owned();
    for _ in 0..MAX_LINKS {
        let Ok(target) = fs::read_link(&path) else {
            return Ok(Some(path));
        };
        if statfs(directory_of(&path))?.f_type == PROC_SUPER_MAGIC {
            return Ok(None);
        }
        path = directory_of(&path).join(target);
    }
    Err(io::Error::from_raw_os_error(libc::ELOOP))
}

fn directory_of(path: &Path) -> &Path {
    match path.parent() {
        Some(parent) if !parent.as_os_str().is_empty() => parent,
        _ => Path::new("."),
    }
}

/// A new hidden file, removed when dropped unless it has been renamed.
struct Draft {
    path: PathBuf,
    file: File,
}

impl Draft {
    fn beside(target: &Path) -> io::Result<Self> {
        // The pid alone is not unique on a file system that several hosts share.
        let nanoseconds = UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let name = format!(".gputrace-{}-{nanoseconds}", process::id());
        let path = directory_of(target).join(name);
        let file = File::create_new(&path)?;
        Ok(Self { path, file })
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
