//! Boots one of Debian's kernels under QEMU's software emulation, with this machine's files.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::cache::provision;
use crate::debian::Suite;
use crate::tools::{files_in, run};

const EMULATOR_PACKAGES: &[&str] =
    &["qemu-system-x86", "qemu-system-common", "qemu-system-data", "seabios", "busybox-static"];

/// What `vm/init` loads, and what those modules need on any of the kernels.
const MODULES: &[&str] = &["virtio_pci*", "virtio", "virtio_ring", "9p*", "netfs", "fscache", "overlay"];

const TIME_LIMIT_S: u32 = 900;

/// A virtual machine with no network but loopback. It reads the host's files, and its changes end with it.
pub struct Guest {
    emulator: PathBuf,
    kernel: PathBuf,
    pub cpus: u32,
}

impl Guest {
    /// A guest with the kernel of that Debian release, such as `bookworm`.
    pub fn install(codename: &str) -> Result<Self> {
        let emulator = provision("qemu", EMULATOR_PACKAGES, |directory| {
            Suite::own()?.unpack_with_dependencies(EMULATOR_PACKAGES, directory)
        })?;
        let kernel =
            provision(&format!("kernel-{codename}"), MODULES, |directory| fetch_kernel(codename, directory))?;
        Ok(Self { emulator, kernel, cpus: 2 })
    }

    /// Runs a program as root, and hands over each line of the console.
    pub fn run(&self, words: &[String], mut on_line: impl FnMut(&str)) -> Result<()> {
        let scratch = tempfile::tempdir()?;
        let initrd = self.pack(words, scratch.path())?;
        let mut child = self.qemu(&initrd).spawn().context("cannot start QEMU")?;
        let mut has_finished = false;
        for line in BufReader::new(child.stdout.take().context("no console")?).split(b'\n') {
            let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
            has_finished |= line == "guest finished";
            if !has_finished {
                on_line(&line);
            }
        }
        // QEMU's own status says nothing of what happened inside.
        let ending = child.wait()?;
        ensure!(has_finished, "the guest crashed or took over {TIME_LIMIT_S} s ({ending}); see its console");
        Ok(())
    }

    fn pack(&self, words: &[String], scratch: &Path) -> Result<PathBuf> {
        let (root, initrd) = (scratch.join("root"), scratch.join("initrd"));
        fs::create_dir_all(root.join("bin"))?;
        let busybox = ["bin/busybox", "usr/bin/busybox"].map(|path| self.emulator.join(path));
        fs::copy(busybox.iter().find(|it| it.exists()).context("no busybox")?, root.join("bin/busybox"))?;
        run(Command::new("cp").arg("-r").arg(self.kernel.join("lib")).arg(&root))?;
        fs::write(root.join("init"), include_str!("../vm/init"))?;
        fs::set_permissions(root.join("init"), fs::Permissions::from_mode(0o755))?;

        let cache = quote(&fs::canonicalize(crate::cache_directory()?)?.to_string_lossy());
        fs::write(root.join("settings"), format!("CACHE={cache}\n"))?;
        let command = words.iter().map(|word| quote(word)).collect::<Vec<_>>().join(" ");
        let path = quote(&std::env::var("PATH")?);
        fs::write(root.join("job"), format!("export PATH={path} GPUTRACE_CACHE={cache}\n{command}\n"))?;
        let script = "bin/busybox find . | bin/busybox cpio -o -H newc > \"$0\"";
        run(Command::new("sh").args(["-c", script]).arg(&initrd).current_dir(&root))?;
        Ok(initrd)
    }

    fn qemu(&self, initrd: &Path) -> Command {
        let part = |path: &str| self.emulator.join(path).display().to_string();
        let libraries = [part("usr/lib/x86_64-linux-gnu"), part("lib/x86_64-linux-gnu")];
        let mut command = Command::new("timeout");
        command
            .args(["--foreground", &TIME_LIMIT_S.to_string(), &part("usr/bin/qemu-system-x86_64")])
            .env("LD_LIBRARY_PATH", libraries.join(":"))
            .env("QEMU_MODULE_DIR", part("usr/lib/x86_64-linux-gnu/qemu"))
            .args(["-L", &part("usr/share/qemu"), "-L", &part("usr/share/seabios")])
            // QEMU 7.2's cmpxchg16b crashes Linux 6.12, and rdrand readies the random generator.
            .args(["-cpu", "qemu64,-cx16,+rdrand", "-m", "2048"])
            // With a thread each, processors spin for one another whenever the host is busy.
            .args(["-accel", "tcg,thread=single", "-smp", &self.cpus.to_string()])
            .args(["-nodefaults", "-nic", "none", "-display", "none", "-serial", "stdio", "-no-reboot"])
            .args(["-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"])
            // QEMU translates a program anew for each address that it is loaded at.
            .args(["-append", "console=ttyS0 loglevel=1 panic=-1 mitigations=off norandmaps", "-kernel"])
            .arg(self.kernel.join("vmlinuz"))
            .arg("-initrd")
            .arg(initrd)
            .stdin(Stdio::null())
            .stdout(Stdio::piped());
        command
    }
}

/// Keeps only the image and the few modules. The cloud flavour is smaller, but lacks 9p.
fn fetch_kernel(codename: &str, directory: &Path) -> Result<()> {
    let suite = Suite::open(codename)?;
    let package = suite.resolve("linux-image-amd64")?;
    let unpacked = tempfile::tempdir_in(directory)?;
    suite.unpack(&package, unpacked.path())?;

    let release = package.trim_start_matches("linux-image-");
    fs::copy(unpacked.path().join(format!("boot/vmlinuz-{release}")), directory.join("vmlinuz"))?;
    let modules = directory.join("lib/modules").join(release);
    fs::create_dir_all(&modules)?;
    for module in MODULES {
        let mut find = Command::new("find");
        find.arg(unpacked.path()).args(["-name", &format!("{module}.ko*"), "-exec", "cp", "{}"]);
        run(find.arg(&modules).arg(";"))?;
    }
    for module in files_in(&modules)?.iter().filter(|path| path.extension().is_some_and(|it| it == "xz")) {
        run(Command::new("unxz").arg(module))?;
    }
    Ok(())
}

fn quote(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}
