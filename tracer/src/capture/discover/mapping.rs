//! Code that a process has mapped, and the way to the file behind it.

use std::{
    ffi::OsStr,
    fs::File,
    io::{BufRead, BufReader},
    os::{
        fd::AsRawFd,
        unix::{ffi::OsStrExt, fs::MetadataExt},
    },
    path::{Path, PathBuf},
    time::SystemTime,
};

use rustix::fs::{Mode, OFlags};

use crate::model::Pid;

/// What is known of a file without opening it.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct MappedFile {
    pub device: (u32, u32),
    pub inode: u64,
    /// In the process's own mount namespace.
    pub path: PathBuf,
}

/// Tells a file from a later one with its number: an inode is reused, and an overlay keeps it on copy-up.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub struct FileVersion {
    device: u64,
    inode: u64,
    created: Option<SystemTime>,
    modified: Option<SystemTime>,
}

impl FileVersion {
    pub fn of(file: &File) -> Option<Self> {
        let found = file.metadata().ok()?;
        let (created, modified) = (found.created().ok(), found.modified().ok());
        Some(Self { device: found.dev(), inode: found.ino(), created, modified })
    }

    pub fn is_same_inode(&self, other: &Self) -> bool {
        (self.device, self.inode, self.created) == (other.device, other.inode, other.created)
    }
}

#[derive(Clone, Debug)]
pub struct Mapping {
    pub pid: Pid,
    pub start: u64,
    pub end: u64,
    pub offset: u64,
    pub file: MappedFile,
}

impl Mapping {
    /// The process's executable mappings of files, lowest address first.
    pub fn all_of(pid: Pid) -> Vec<Self> {
        // procfs's parser refuses the whole file over one path that is not UTF-8.
        let Ok(maps) = File::open(format!("/proc/{pid}/maps")) else { return Vec::new() };
        let lines = BufReader::new(maps).split(b'\n').map_while(Result::ok);
        lines.filter_map(|line| Self::parse(pid, &line)).collect()
    }

    fn parse(pid: Pid, line: &[u8]) -> Option<Self> {
        let (fields, path) = line.split_at(line.iter().position(|&byte| byte == b'/')?);
        let fields: Vec<_> =
            str::from_utf8(fields).ok()?.split([' ', ':']).filter(|field| !field.is_empty()).collect();
        let [range, permissions, offset, major, minor, inode] = fields[..] else { return None };
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let (start, end) = range.split_once('-').filter(|_| permissions.contains('x'))?;
        let device = (hex(major)? as u32, hex(minor)? as u32);
        let file = MappedFile { device, inode: inode.parse().ok()?, path: OsStr::from_bytes(path).into() };
        Some(Self { pid, start: hex(start)?, end: hex(end)?, offset: hex(offset)?, file })
    }

    /// The mapping itself leads to the right file even if it was deleted or replaced. Once the
    /// process has gone, only the path is left.
    pub fn open(&self) -> Option<File> {
        let through_mapping = format!("/proc/{}/map_files/{:x}-{:x}", self.pid, self.start, self.end);
        // On some kernels an overlay's file has one inode number in the maps and another to `stat`.
        if std::fs::read_link(&through_mapping)
            .is_ok_and(|target| target.ends_with(self.file.path.strip_prefix("/").unwrap_or(&self.file.path)))
            && let Some(file) = open_regular(Path::new(&through_mapping))
        {
            return Some(file);
        }
        let candidates =
            [through_mapping.into(), self.seen_from_outside(&self.file.path), self.file.path.clone()];
        candidates
            .iter()
            .filter_map(|path| open_regular(path))
            .find(|file| file.metadata().is_ok_and(|found| found.ino() == self.file.inode))
    }

    pub fn seen_from_outside(&self, path: &Path) -> PathBuf {
        Path::new(&format!("/proc/{}/root", self.pid)).join(path.strip_prefix("/").unwrap_or(path))
    }
}

/// Opens a path that someone else chose. Opening a device or a pipe could act or block.
pub fn open_regular(path: &Path) -> Option<File> {
    let handle = File::from(rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?);
    handle
        .metadata()
        .ok()?
        .is_file()
        .then(|| File::open(format!("/proc/self/fd/{}", handle.as_raw_fd())).ok())?
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz;

    #[test]
    fn only_executable_file_mappings_are_kept_whatever_their_names() {
        let code = Mapping::parse(1, b"7f00-7f10 r-xp 00001000 fe:01 42     /opt/a b:\xff.so").unwrap();
        assert_eq!((code.start, code.end, code.offset), (0x7f00, 0x7f10, 0x1000));
        assert_eq!((code.file.device, code.file.inode), ((0xfe, 1), 42));
        assert_eq!(code.file.path.as_os_str().as_bytes(), b"/opt/a b:\xff.so");
        assert!(Mapping::parse(1, b"7f00-7f10 r--p 00000000 fe:01 42 /opt/a.so").is_none());
        assert!(Mapping::parse(1, b"7f00-7f10 r-xp 00000000 00:00 0 [vdso]").is_none());
    }

    #[test]
    fn fuzz_the_names_in_maps() {
        const TOKENS: [&str; 6] = ["/", " ", ":", "-", " (deleted)", "1000-2000 r-xp 00000000 08:01 7 /"];
        fuzz::run(2000, |dice| {
            let path = [b"/".to_vec(), dice.garble("opt/libcuda.so.1", &TOKENS)].concat();
            let line = |fields: &str| [fields.as_bytes(), &path].concat();
            let code = Mapping::parse(1, &line("7f00-7f10 r-xp 00001000 fe:01 42     ")).unwrap();
            assert_eq!((code.start, code.end, code.offset, code.file.inode), (0x7f00, 0x7f10, 0x1000, 42));
            assert_eq!(code.file.path.as_os_str().as_bytes(), path);
            assert!(Mapping::parse(1, &line("7f00-7f10 rw-p 00001000 fe:01 42     ")).is_none());
            // A process may name its anonymous memory.
            assert!(Mapping::parse(1, &line("7f00-7f10 r-xp 00000000 00:00 0      [anon:")).is_none());
            Mapping::parse(1, &dice.garble(line("7f00-7f10 r-xp 00001000 fe:01 42 "), &TOKENS)).is_some()
        });
    }
}
