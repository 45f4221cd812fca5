//! A host with AMD's and Intel's cards: their drivers' files, mounted where the kernel would put them.

use std::fmt::Display;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::thread::UnshareFlags;
use testbed::{GIB, Process};

use crate::harness::{Job, Machine, Need, Tracer};
use crate::report::{Report, Scope};

pub const NEEDS: &[Need] = &[Need::Root, Need::Program("python3")];
pub const VRAM_BYTES: u64 = 16 * GIB;

pub struct DrmHost {
    pub machine: Machine,
    class: PathBuf,
}

/// Runs a test on a thread with a mount namespace of its own, which its children inherit.
pub fn on_host(test: impl FnOnce(&DrmHost) -> Result<()> + Send) -> Result<()> {
    let machine = Machine::new()?;
    let mut path = testbed::build_other_vendors()?.into_os_string();
    path.push(":");
    path.push(&machine.gpu.env()[std::ffi::OsStr::new("LD_LIBRARY_PATH")]);
    let class = machine.scratch.path().join("class");
    fs::create_dir(&class)?;
    let host = DrmHost { machine: machine.with("LD_LIBRARY_PATH", path), class };
    let isolated = || {
        // SAFETY: the descriptor table stays shared with the other threads.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }?;
        mount(Command::new("mount").args(["--make-rprivate", "/"]))?;
        bind(&host.class, "/sys/class")?;
        test(&host)
    };
    std::thread::scope(|scope| scope.spawn(isolated).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn mount(command: &mut Command) -> Result<()> {
    let output = command.output()?;
    ensure!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

fn bind(source: &Path, target: &str) -> Result<()> {
    mount(Command::new("mount").args(["--no-canonicalize", "--bind"]).arg(source).arg(target))
}

/// In one step, as sysfs never shows half a value.
fn write(path: &Path, content: impl Display) -> Result<()> {
    fs::create_dir_all(path.parent().context("no parent")?)?;
    let draft = path.with_extension("draft");
    fs::write(&draft, format!("{content}\n"))?;
    Ok(fs::rename(draft, path)?)
}

impl DrmHost {
    /// Sets a file of the device behind a render node.
    pub fn set(&self, minor: u32, file: &str, content: impl Display) -> Result<()> {
        write(&self.device_file(minor, file), content)
    }

    pub fn remove(&self, minor: u32, file: &str) -> Result<()> {
        Ok(fs::remove_file(self.device_file(minor, file))?)
    }

    fn device_file(&self, minor: u32, file: &str) -> PathBuf {
        self.class.join(format!("drm/renderD{minor}/device/{file}"))
    }

    /// With no address, it is a partition other than the first.
    pub fn add_card(&self, minor: u32, driver: &str, bus_id: Option<&str>) -> Result<()> {
        let slot = bus_id.map(|bus_id| format!("\nPCI_SLOT_NAME={bus_id}")).unwrap_or_default();
        self.set(minor, "uevent", format!("DRIVER={driver}{slot}"))?;
        self.set(minor, &format!("drm/renderD{minor}/dev"), format!("226:{minor}"))?;
        self.set(minor, "power/runtime_status", "active")
    }

    /// A KFD node, whose `gpu_id` is 1000 more than its render minor, after the CPU's.
    pub fn add_node(&self, node: u32, minor: u32, location: u32, properties: &str) -> Result<()> {
        self.set_node(0, "gpu_id", 0)?;
        self.set_node(0, "properties", "cpu_cores_count 64\nsimd_count 0\ndrm_render_minor 0")?;
        self.set_node(node, "gpu_id", 1000 + minor)?;
        let place = format!("location_id {location}\ndomain 0\ndrm_render_minor {minor}");
        self.set_node(node, "properties", format!("cpu_cores_count 0\nsimd_count 416\n{place}\n{properties}"))
    }

    pub fn set_node(&self, node: u32, file: &str, content: impl Display) -> Result<()> {
        write(&self.class.join(format!("kfd/kfd/topology/nodes/{node}/{file}")), content)
    }

    /// An idle card, whose `unique_id` and PCI bus are its render minor.
    pub fn add_amd(&self, node: u32, minor: u32) -> Result<()> {
        self.add_card(minor, "amdgpu", Some(&format!("0000:{minor:02x}:00.0")))?;
        self.add_node(node, minor, minor << 8, &format!("unique_id {minor}"))?;
        self.set(minor, "mem_info_vram_total", VRAM_BYTES)?;
        self.set(minor, "mem_info_vram_used", 0)?;
        self.set(minor, "gpu_busy_percent", 0)
    }

    /// Gives a card of xe's its size, where the device memory controller publishes that.
    pub fn add_dmem(&self, bus_id: &str) -> Result<()> {
        let root = self.machine.scratch.path().join("cgroup");
        let file = root.join("dmem.capacity");
        let others = fs::read_to_string(&file).unwrap_or_default();
        write(&file, format!("{others}drm/{bus_id}/vram0 {VRAM_BYTES}\ndrm/{bus_id}/stolen 67108864"))?;
        bind(&root, "/sys/fs/cgroup")
    }

    pub fn charge(&self, host_pid: u64, minor: u32, bytes: impl Display) -> Result<()> {
        write(&self.class.join(format!("kfd/kfd/proc/{host_pid}/vram_{}", 1000 + minor)), bytes)
    }

    /// Shows a process as having these render nodes open, each with its fdinfo.
    pub fn open(&self, pid: u64, descriptors: &[(u32, &str)]) -> Result<()> {
        let root = self.machine.scratch.path().join(pid.to_string());
        let is_new = !root.exists();
        for (number, (minor, fdinfo)) in descriptors.iter().enumerate() {
            write(&root.join(format!("fdinfo/{number}")), format!("pos:\t0\nflags:\t02100002\n{fdinfo}"))?;
            if is_new {
                fs::create_dir_all(root.join("fd"))?;
                symlink(format!("/dev/dri/renderD{minor}"), root.join(format!("fd/{number}")))?;
            }
        }
        let mut directories = ["fdinfo", "fd"].into_iter().filter(|_| is_new);
        directories.try_for_each(|name| bind(&root.join(name), &format!("/proc/{pid}/{name}")))
    }

    pub fn job(&self) -> Job {
        vec!["python3".into(), "-BS".into(), self.machine.workloads.directory.join("calls.py").into()]
    }

    /// Launches the workload, and gives its pid once it has made these calls.
    pub fn launch(&self, calls: &str) -> Result<(Tracer, u64)> {
        let mut tracer = self.machine.launch(&[], &self.job())?;
        let pid = call(&mut tracer.process, calls)?;
        Ok((tracer, pid))
    }
}

/// Gives the pid of the workload that made them.
pub fn call(job: &mut Process, calls: &str) -> Result<u64> {
    job.send(calls)?;
    Ok(job.expect("done")?.parse()?)
}

#[track_caller]
pub fn device<'a>(report: &'a Report, vendor: &str, index: u32) -> Scope<'a> {
    let found = report.list("devices").iter().find(|it| it["vendor"] == vendor && it["index"] == index);
    report.scope(format!("{vendor} device {index}"), found)
}

#[track_caller]
pub fn assert_reason(scope: &Scope<'_>, metric: &str, phrase: &str) {
    let figure = scope.peak(metric).json;
    assert!(figure["reason"].as_str().is_some_and(|it| it.contains(phrase)), "no {phrase:?} in {figure}");
}
