//! Loads the kernel programs and hands out their parts.

pub mod attach;
mod btf;
pub mod catalog;
pub mod maps;
mod multi_link;
pub mod ring;
pub mod seccomp;
pub mod site;
pub mod totals;

use std::{
    io::Read,
    os::fd::{AsFd, OwnedFd},
    panic::resume_unwind,
    thread,
};

use anyhow::{Context, Result, anyhow, ensure};
use aya::{
    Btf, Ebpf, EbpfLoader,
    maps::{Array, HashMap, MapData, RingBuf},
    programs::{BtfTracePoint, Iter, Program, RawTracePoint},
};
use aya_log::EbpfLogger;
use rustix::thread::CapabilitySet;
use tracer_common::{
    maps::{State, TorchWatch},
    offsets::PLAIN_COUNTER_BYTES,
};
use zerocopy::IntoBytes;

use super::{NO_THREAD, Settings, stacks::python::Interpreters, target::Target};
use crate::model::Pid;
use attach::{Attacher, Uprobe};
use maps::{MapValue, PidMap, take_map};
use multi_link::MultiPrograms;
use totals::KernelTotals;

#[cfg(target_arch = "x86_64")]
static OBJECT: &[u8] = aya::include_bytes_aligned!("../../../ebpf/x86_64.o");
#[cfg(target_arch = "aarch64")]
static OBJECT: &[u8] = aya::include_bytes_aligned!("../../../ebpf/aarch64.o");

/// Some 50,000 calls: a tenth of a second of one core doing nothing else.
const RING_BYTES: u32 = 4 << 20;
/// With a record for each tensor: half a second at 500,000 a second.
const DETAILED_RING_BYTES: u32 = 16 << 20;

/// A pass can miss a child that is forked during it, so passes repeat until one finds nothing.
const MAX_ADOPTION_PASSES: usize = 16;

pub type TorchWatches = PidMap<TorchWatch>;

pub struct Probes {
    pub attacher: Attacher,
    pub ring: RingBuf<MapData>,
    pub totals: KernelTotals,
    pub torch_watches: TorchWatches,
    pub interpreters: Interpreters,
    pub logger: Option<EbpfLogger<&'static dyn log::Log>>,
    /// Why resident memory is not probed, if it is not.
    pub host_memory_problem: Option<String>,
}

pub fn is_permitted() -> bool {
    let held = rustix::thread::capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective);
    held.contains(CapabilitySet::SYS_ADMIN) || held.contains(CapabilitySet::BPF | CapabilitySet::PERFMON)
}

impl Probes {
    /// Loads the programs and starts following processes, of which there are none yet.
    pub fn load(settings: &Settings) -> Result<Self> {
        let detail = &settings.detail;
        ensure!(is_permitted(), "eBPF needs root");
        // Each of these reads the kernel's types.
        let (offsets, mut loader) = alongside(btf::kernel_offsets, EbpfLoader::new)?;
        let mut offsets = offsets?;
        if settings.skips_faults {
            offsets.mm_rss_stride = 0;
        }
        let wants_everyone = u8::from(settings.fleet.is_some());
        let is_verbose = log::log_enabled!(log::Level::Debug);
        let log_level: u8 = if is_verbose { u8::MAX } else { 0 };
        let wants_stacks = u8::from(detail.stacks);
        let mut ebpf = loader
            .btf(None)
            .override_global("OFFSETS", offsets.as_bytes(), true)
            .override_global("AYA_LOG_LEVEL", &log_level, true)
            .override_global("WANTS_STACKS", &wants_stacks, true)
            .override_global("WANTS_EVERYONE", &wants_everyone, true)
            .map_max_entries(
                "RING",
                if detail.stacks || detail.phases { DETAILED_RING_BYTES } else { RING_BYTES },
            )
            .load(OBJECT)
            .map_err(|error| explain(error.into()))?;
        let mut multi = MultiPrograms::new(OBJECT, &ebpf, Uprobe::InterpreterFinalising.name())?;
        // Ready beforehand, they also leave less time for a driver that is loaded later to go unprobed.
        let verify_calls = || {
            let Some(multi) = &mut multi else { return };
            for program in [Uprobe::CallEntered, Uprobe::CallReturned] {
                // A refusal comes again, and is reported, when the program is attached.
                let _ = multi.load(program.name());
            }
        };
        let has_faults = offsets.mm_rss_stride != 0;
        let ((), started) = alongside(verify_calls, || start(&mut ebpf, has_faults))?;
        let (lifecycle_programs, host_memory) = started?;

        // A map must stay open for the programs that are loaded later, so one of no use is not taken.
        let address_spaces =
            host_memory.is_ok().then(|| take_map(&mut ebpf, "ADDRESS_SPACES")).transpose()?;
        Ok(Self {
            ring: take_map(&mut ebpf, "RING")?,
            torch_watches: PidMap::take(&mut ebpf, "TORCH_WATCHES")?,
            interpreters: Interpreters::new(&mut ebpf)?,
            totals: KernelTotals {
                state: take_map::<Array<_, _>>(&mut ebpf, "STATE")?,
                recent_peak: take_map(&mut ebpf, "RECENT_PEAK")?,
                address_spaces,
                lifecycle_programs,
                thread_error_bytes: (offsets.mm_rss_stride == PLAIN_COUNTER_BYTES)
                    .then(super::sensors::host::thread_error_bytes),
                most_threads: 0,
                last_resident: None,
                last_lost: 0,
                skipped_runs: 0,
            },
            logger: if is_verbose { Some(EbpfLogger::init(&mut ebpf)?) } else { None },
            host_memory_problem: host_memory.err().map(|error| format!("{error:#}")),
            attacher: Attacher { ebpf, multi },
        })
    }

    /// Puts before the verifier the programs that are otherwise loaded only when first attached.
    pub fn verify_uprobes(&mut self) -> Result<()> {
        for (_, program) in self.attacher.ebpf.programs_mut() {
            if let Program::UProbe(uprobe) = program {
                uprobe.load().map_err(|error| explain(error.into()))?;
            }
        }
        Ok(())
    }

    /// Adds the target and its descendants to the tree. From then on the kernel follows it alone.
    pub fn adopt(&mut self, target: &Target) -> Result<()> {
        let mut state = State { root_is_held: (!target.is_running()).into(), ..State::default() };
        if let Target::Cgroup(cgroup) = target {
            (state.cgroup_hierarchy, state.cgroup_id) = cgroup.identity()?;
            for (name, tracepoint) in
                [("cgroup_attach_task", "cgroup_attach_task"), ("cgroup_fork", "sched_process_fork")]
            {
                let program =
                    attach_tracepoint(&mut self.attacher.ebpf, name, tracepoint).map_err(explain)?;
                self.totals.lifecycle_programs.push(program);
            }
        }
        self.totals.state.set(0, MapValue(state), 0)?;
        let mut known = 0;
        for _ in 0..MAX_ADOPTION_PASSES {
            self.attacher.adopt(&target.roots())?;
            let adopted = self.totals.state.get(&0, 0)?.0.adopted;
            if std::mem::replace(&mut known, adopted) == adopted || !target.is_running() {
                break;
            }
        }
        ensure!(
            known > 0 || matches!(target, Target::Host),
            "{target} could not be found by the kernel programs"
        );
        Ok(())
    }
}

impl Attacher {
    /// One pass over the host's tasks, which adds these processes and the descendants of any member.
    pub fn adopt(&mut self, roots: &[Pid]) -> Result<()> {
        let mut wanted: HashMap<_, Pid, u8> =
            self.ebpf.map_mut("ROOTS").context("no map ROOTS")?.try_into()?;
        wanted.keys().flatten().collect::<Vec<_>>().iter().try_for_each(|pid| wanted.remove(pid))?;
        roots.iter().try_for_each(|pid| wanted.insert(pid, 1, 0))?;
        let adopt: &mut Iter = self.ebpf.program_mut("adopt").context("no adopt program")?.try_into()?;
        let link = adopt.attach()?;
        let mut pass = adopt.take_link(link)?.into_file()?;
        // The program prints nothing, and the kernel gives up a read after a million such tasks.
        while pass.read(&mut [0]).is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock) {}
        Ok(())
    }
}

/// Parsing types and verifying programs are most of the time that gputrace takes to start.
fn alongside<A: Send, B>(elsewhere: impl FnOnce() -> A + Send, here: impl FnOnce() -> B) -> Result<(A, B)> {
    thread::scope(|scope| {
        let other = thread::Builder::new().spawn_scoped(scope, elsewhere).context(NO_THREAD)?;
        let own = here();
        Ok((other.join().unwrap_or_else(|panic| resume_unwind(panic)), own))
    })
}

/// Starts all but the uprobes. Returns the lifecycle programs, and whether faults are followed.
fn start(ebpf: &mut Ebpf, has_faults: bool) -> Result<(Vec<OwnedFd>, Result<()>)> {
    let (lifecycle_programs, kernel_types) = alongside(|| follow_processes(ebpf), Btf::from_sys_fs)?;
    let (lifecycle_programs, kernel_types) = (lifecycle_programs?, kernel_types?);
    let host_memory = if has_faults {
        follow_faults(ebpf, &kernel_types).map_err(explain)
    } else {
        Err(anyhow!("this kernel counts resident memory in a way that is not known"))
    };
    let adopt: &mut Iter = ebpf.program_mut("adopt").context("no adopt program")?.try_into()?;
    adopt.load("task", &kernel_types).map_err(|error| explain(error.into()))?;
    // The types took some 20 MiB.
    drop(kernel_types);
    super::release_free_memory();
    Ok((lifecycle_programs, host_memory))
}

/// Returns the programs whose every run matters.
fn follow_processes(ebpf: &mut Ebpf) -> Result<Vec<OwnedFd>> {
    let mut attach = |name| attach_tracepoint(ebpf, name, name).map_err(explain);
    // Exits first: a process must not be able to join the tree and leave it unseen.
    let lifecycle = ["sched_process_exit", "sched_process_exec", "sched_process_fork"];
    let lifecycle_programs = lifecycle.into_iter().map(&mut attach).collect::<Result<_>>()?;
    attach("signal_deliver")?;
    // Only a kernel built without the out-of-memory killer lacks it.
    let _ = attach("mark_victim");
    Ok(lifecycle_programs)
}

fn follow_faults(ebpf: &mut Ebpf, kernel_types: &Btf) -> Result<()> {
    let program: &mut BtfTracePoint = ebpf.program_mut("rss_stat").context("no such program")?.try_into()?;
    program.load("rss_stat", kernel_types)?;
    program.attach().map(drop).context("cannot attach to rss_stat")
}

fn attach_tracepoint(ebpf: &mut Ebpf, name: &str, tracepoint: &str) -> Result<OwnedFd> {
    let program: &mut RawTracePoint = ebpf.program_mut(name).context("no such program")?.try_into()?;
    program.load()?;
    program.attach(tracepoint).with_context(|| format!("cannot attach to {tracepoint}"))?;
    Ok(program.fd()?.as_fd().try_clone_to_owned()?)
}

/// The verifier's log runs to pages, so it is shown only on request.
fn explain(error: anyhow::Error) -> anyhow::Error {
    format!("{error:#}").lines().for_each(|line| log::debug!("{line}"));
    anyhow!(
        "the kernel refused the eBPF programs ({}); they need Linux 5.15 or later, and -v shows why",
        error.root_cause()
    )
}
