//! Declares tests and their needs, and runs gputrace and workloads on a simulated machine.

use std::ffi::{OsStr, OsString};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use libtest_mimic::{Completion, Trial};
use rustix::process::Signal;
use tempfile::TempDir;
use testbed::{Gpu, Process, Simulator, Torch, Workloads, find_program};

pub use testbed::gputrace_binary as gputrace_path;

use crate::cgroup::Cgroup;
use crate::report::Report;

/// Long enough for two polls of NVML's process lists, the slowest regular source.
pub const POLLS_MS: u64 = 1200;

const NOBODY: u32 = 65534;

static TRACERS: AtomicUsize = AtomicUsize::new(0);

/// Something a test cannot do without, and cannot provide for itself.
#[derive(Clone, Copy)]
pub enum Need {
    Root,
    /// A program on `PATH`, such as `sudo` or `micromamba`.
    Program(&'static str),
    /// A library that the system's loader knows, by its soname.
    Library(&'static str),
    /// For tests that expect NVIDIA's real libraries to be absent, or to find no device.
    NoRealGpu,
    /// The right to make a cgroup with a memory limit.
    MemoryCgroup,
    /// For tests that tell the host's pids from those of a namespace.
    HostPids,
    /// The right to make a cgroup of version 2, whatever its controllers.
    UnifiedCgroup,
    /// Linux 5.10, which is too old for the probes.
    OldKernel,
    /// The tarball and the .deb, in `GPUTRACE_PACKAGES`.
    Packages,
}

impl Need {
    fn why_unmet(self) -> Option<String> {
        match self {
            Self::Root => (!is_root()).then(|| "needs root".into()),
            Self::Program(name) => find_program(name).is_none().then(|| format!("needs {name}")),
            Self::Library(name) => {
                let cache = fs::read("/etc/ld.so.cache").unwrap_or_default();
                (!String::from_utf8_lossy(&cache).contains(name)).then(|| format!("needs {name}"))
            }
            Self::HostPids => (!fs::read_link("/proc/self/ns/pid")
                .is_ok_and(|it| it == Path::new("pid:[4026531836]")))
            .then(|| "needs the host's PID namespace".into()),
            Self::NoRealGpu => Path::new("/proc/driver/nvidia")
                .exists()
                .then(|| "needs a host without an NVIDIA driver".into()),
            Self::OldKernel => (!rustix::system::uname().release().to_bytes().starts_with(b"5.10."))
                .then(|| "needs Linux 5.10, which `cargo xtask vm-test` boots".into()),
            Self::Packages => std::env::var_os("GPUTRACE_PACKAGES").is_none().then(|| {
                "needs the packages, which `cargo xtask test` makes with micromamba and dpkg".into()
            }),
            Self::UnifiedCgroup => {
                Cgroup::unified().err().map(|error| format!("needs a cgroup of version 2: {error:#}"))
            }
            Self::MemoryCgroup => {
                Cgroup::new().err().map(|error| format!("needs a memory cgroup: {error:#}"))
            }
        }
    }
}

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// A test that is reported as ignored, with the reason, where one of its needs is not met.
pub fn trial(
    name: impl Into<String>,
    needs: &[Need],
    body: impl FnOnce() -> Result<()> + Send + 'static,
) -> Trial {
    let unmet = needs.iter().find_map(|need| need.why_unmet());
    Trial::ignorable_test(name, move || match unmet {
        Some(reason) => Ok(Completion::ignored_with(reason)),
        None => match body() {
            Ok(()) => Ok(Completion::Completed),
            Err(error) => Err(format!("{error:#}").into()),
        },
    })
}

/// Tests with the same needs, named after their module and function.
macro_rules! trials {
    ($needs:expr; $($test:ident),+ $(,)?) => {
        vec![$($crate::harness::trial(
            concat!(module_path!(), "::", stringify!($test)).trim_start_matches("e2e::"),
            $needs,
            $test,
        )),+]
    };
}
pub(crate) use trials;

/// Tests that take a machine with PyTorch, for each of the given versions and allocator modes.
macro_rules! torch_trials {
    ($versions:expr, $modes:expr; $($test:ident),+ $(,)?) => {
        [$($crate::harness::trials_on_torch(
            concat!(module_path!(), "::", stringify!($test)).trim_start_matches("e2e::"),
            $versions,
            $modes,
            $test,
        )),+].into_iter().flatten().collect::<Vec<_>>()
    };
}
pub(crate) use torch_trials;

/// The name of each mode of PyTorch's own allocator, and its setting.
pub const MODES: [(&str, &str); 2] = [("default", ""), ("expandable", "expandable_segments:True")];

pub fn trials_on_torch(
    name: &str,
    versions: &[String],
    modes: &[(&str, &'static str)],
    test: fn(Machine) -> Result<()>,
) -> Vec<Trial> {
    let mut trials = Vec::new();
    for version in versions {
        for &(mode, setting) in modes {
            let version = version.clone();
            trials.push(trial(format!("{name}::{version}::{mode}"), &[Need::Root], move || {
                test(Machine::with_torch(&version)?.with("PYTORCH_CUDA_ALLOC_CONF", setting))
            }));
        }
    }
    trials
}

/// Lets gputrace poll every source while the job stands still.
pub fn await_polls() {
    thread::sleep(Duration::from_millis(POLLS_MS));
}

/// A program and its arguments.
pub type Job = Vec<OsString>;

/// A simulated machine of a test's own, with the workloads and a scratch directory.
pub struct Machine {
    pub gpu: Gpu,
    pub simulator: Simulator,
    pub workloads: Workloads,
    pub scratch: TempDir,
    python: Option<PathBuf>,
    unprivileged: bool,
}

impl Machine {
    pub fn new() -> Result<Self> {
        Self::over(Simulator::build()?, None)
    }

    pub fn with_torch(version: &str) -> Result<Self> {
        let torch = Torch::install(version)?;
        Self::over(torch.simulator, Some(torch.python))
    }

    fn over(simulator: Simulator, python: Option<PathBuf>) -> Result<Self> {
        let scratch = tempfile::tempdir_in(testbed::cache_directory()?)?;
        fs::set_permissions(&scratch, Permissions::from_mode(0o755))?;
        Ok(Self {
            gpu: simulator.gpu()?,
            simulator,
            workloads: Workloads::build()?,
            scratch,
            python,
            unprivileged: false,
        })
    }

    /// Sets a variable for everything that runs here.
    pub fn with(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.gpu = self.gpu.with(name, value);
        self
    }

    /// Runs everything from now on without privileges.
    pub fn unprivileged(mut self) -> Result<Self> {
        if is_root() {
            std::os::unix::fs::chown(&self.scratch, Some(NOBODY), Some(NOBODY))?;
        }
        self.unprivileged = true;
        Ok(self)
    }

    /// Copies a file into the scratch directory, where any user can run it.
    pub fn copy_in(&self, file: &Path, name: &str) -> Result<PathBuf> {
        let copy = self.scratch.path().join(name);
        // By another process: a descriptor of ours could leak into a fork and keep the file busy.
        let status = Command::new("install").arg(file).arg(&copy).status()?;
        ensure!(status.success(), "cannot copy {}", file.display());
        Ok(copy)
    }

    /// Builds a file of `tests/workloads` with a compiler's command, which must take `-o`.
    pub fn compile(&self, compiler: &[&str], source: &str) -> Result<PathBuf> {
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("workloads").join(source);
        let program = self.scratch.path().join(source.file_stem().unwrap_or_default());
        let mut command = Command::new(compiler[0]);
        command.args(&compiler[1..]).arg("-o").arg(&program).arg(&source);
        let status = command.env("GOCACHE", testbed::cache_directory()?.join("go")).status()?;
        ensure!(status.success(), "cannot compile {}", source.display());
        Ok(program)
    }

    /// The scripted C workload.
    pub fn script(&self, script: &str) -> Job {
        vec![self.workloads.scripted.clone().into(), script.into()]
    }

    /// The scripted PyTorch workload.
    pub fn tensors(&self, script: &str) -> Job {
        self.python(&self.workloads.tensors_py, script)
    }

    /// The training workload.
    pub fn train(&self, options: &str) -> Job {
        self.python(&self.workloads.train_py, options)
    }

    /// Any other PyTorch workload, by its file name.
    pub fn workload(&self, name: &str, arguments: &str) -> Job {
        self.python(&self.workloads.directory.join(name), arguments)
    }

    fn python(&self, program: &Path, arguments: &str) -> Job {
        let python = self.python.as_ref().expect("a machine with PyTorch");
        let mut job: Job = vec![python.into(), "-B".into(), program.into()];
        job.extend(arguments.split_whitespace().map(OsString::from));
        job
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.gpu.command(program);
        command.current_dir(&self.scratch);
        if self.unprivileged && is_root() {
            command.uid(NOBODY).gid(NOBODY).env("HOME", self.scratch.path());
        }
        command
    }

    pub fn gputrace(&self) -> Result<Command> {
        let mut program = gputrace_path()?;
        if self.unprivileged {
            program = self.copy_in(&program, "gputrace")?;
        }
        Ok(self.command(program))
    }

    /// Starts a job with no tracer.
    pub fn start(&self, job: &Job) -> Result<Process> {
        Process::spawn(self.command(&job[0]).args(&job[1..]))
    }

    /// Starts a job with no tracer, and waits until it says `ready`.
    pub fn start_ready(&self, job: &Job) -> Result<Process> {
        let mut process = self.start(job)?;
        process.expect("ready")?;
        Ok(process)
    }

    /// Starts a job under gputrace; its input and output are the tracer's.
    pub fn launch(&self, options: &[&str], job: &Job) -> Result<Tracer> {
        self.launch_behind(&[], options, job)
    }

    /// The same, with gputrace itself started by a command such as `unshare`.
    pub fn launch_behind(&self, wrapper: &[&str], options: &[&str], job: &Job) -> Result<Tracer> {
        self.start_tracer(wrapper, |command| command.args(options).arg("--").args(job))
    }

    /// Runs a job under gputrace to its successful end.
    pub fn trace(&self, job: &Job) -> Result<Report> {
        self.launch(&[], job)?.finish()
    }

    /// Attaches to a running job, and waits until tracing is live.
    pub fn attach(&self, options: &[&str], job: &Process) -> Result<Tracer> {
        self.attach_by(&[options, &["--pid", &job.pid().to_string()]].concat())
    }

    /// The same, where the options name the target.
    pub fn attach_by(&self, options: &[&str]) -> Result<Tracer> {
        let mut tracer = self.start_tracer(&[], |command| command.args(options))?;
        tracer.process.expect_on_stderr("gputrace: attached to")?;
        Ok(tracer)
    }

    fn start_tracer(
        &self,
        wrapper: &[&str],
        finish: impl FnOnce(&mut Command) -> &mut Command,
    ) -> Result<Tracer> {
        // Another run's report must not pass for this one's.
        let report_path =
            self.scratch.path().join(format!("report-{}.json", TRACERS.fetch_add(1, Ordering::Relaxed)));
        let mut words: Job = wrapper.iter().map(Into::into).collect();
        words.push(self.gputrace()?.get_program().into());
        let mut command = self.command(&words[0]);
        command.args(&words[1..]).arg("-o").arg(&report_path);
        Ok(Tracer { process: Process::spawn(finish(&mut command))?, report_path })
    }
}

/// A running gputrace.
pub struct Tracer {
    pub process: Process,
    report_path: PathBuf,
}

impl Tracer {
    pub fn finish(self) -> Result<Report> {
        self.finish_with(0)
    }

    pub fn finish_with(mut self, exit_code: i32) -> Result<Report> {
        let output = self.process.finish(exit_code)?;
        let json =
            fs::read_to_string(&self.report_path).with_context(|| format!("no report after:\n{output}"))?;
        Report::parse(&json, output)
    }

    /// Ends tracing as Ctrl-C does.
    pub fn interrupt(self) -> Result<Report> {
        self.process.signal(Signal::INT)?;
        self.finish()
    }
}
