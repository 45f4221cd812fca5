//! Makes a valid job out of random numbers, and finds its peaks by adding up everything after each step.
//!
//! The ledger's property test runs the same jobs as events, so this depends on nothing.

pub const SLOTS: usize = 3;
pub const DEVICES: usize = 3;
pub const THREADS: usize = 3;
pub const MAX_BLOCKS: usize = 24;
pub const GRANULE_BYTES: u64 = 2 << 20;
/// Each block that can be mapped has this much of its process's reserved addresses.
pub const SPAN_BYTES: u64 = 16 * GRANULE_BYTES;
/// In the order of [`Peaks`].
pub const METRICS: [&str; 3] = ["gpu_allocations", "gpu_managed", "host_pinned"];

pub type Peaks = [u64; 3];
pub type Choice = [u8; 6];

macro_rules! kinds {
    ($($kind:ident)+) => {
        #[derive(Clone, Copy, Debug, Eq, PartialEq)]
        pub enum Kind { $($kind),+ }
        const KINDS: &[Kind] = &[$(Kind::$kind),+];
    };
}
kinds!(Plain Array Managed Pinned Registered Stream Pool HostPool Virtual HostVirtual Imported);

impl Kind {
    pub fn has_handle(self) -> bool {
        matches!(self, Self::Virtual | Self::HostVirtual | Self::Imported)
    }

    fn belongs_to_context(self) -> bool {
        matches!(self, Self::Plain | Self::Array | Self::Managed | Self::Pinned | Self::Registered)
    }

    fn metric(self) -> Option<usize> {
        match self {
            Self::Plain | Self::Array | Self::Stream | Self::Pool | Self::Virtual => Some(0),
            Self::Managed => Some(1),
            Self::Pinned | Self::Registered | Self::HostPool | Self::HostVirtual => Some(2),
            Self::Imported => None,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Block {
    /// Used again as soon as it is free, as are handles.
    pub id: usize,
    pub kind: Kind,
    pub bytes: u64,
    pub device: usize,
    pub handle: usize,
    pub is_mapped: bool,
    references: u32,
}

#[derive(Clone, Copy, Debug)]
pub enum Action {
    Allocate(Block),
    Free(Block),
    Retain(Block),
    Release(Block),
    Unmap(Block),
    Refuse,
    /// Of the thread's device.
    Reset,
    Exec,
    /// Another process takes the slot.
    Exit,
}

#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub slot: usize,
    pub thread: usize,
    /// The thread's current one, which need not be the block's.
    pub device: usize,
    pub action: Action,
}

#[derive(Debug, Default)]
pub struct RandomJob {
    pub steps: Vec<Step>,
    pub tree: Peaks,
    pub devices: [Peaks; DEVICES],
    /// The first of each slot, and then one for each exit.
    pub processes: Vec<Peaks>,
}

impl RandomJob {
    pub fn new(choices: &[Choice], has_arrays: bool) -> Self {
        let mut job = Self { processes: vec![Peaks::default(); SLOTS], ..Self::default() };
        let mut live: [Vec<Block>; SLOTS] = Default::default();
        let mut serials: [usize; SLOTS] = std::array::from_fn(|slot| slot);
        for choice in choices {
            let [slot, thread, device, rest @ ..] = choice.map(usize::from);
            let (slot, thread, device) = (slot % SLOTS, thread % THREADS, device % DEVICES);
            let action = act(&mut live[slot], device, rest, has_arrays);
            job.steps.push(Step { slot, thread, device, action });
            if let Action::Exit = action {
                serials[slot] = job.processes.len();
                job.processes.push(Peaks::default());
            }
            raise(&mut job.tree, live.iter().flatten());
            raise(&mut job.processes[serials[slot]], &live[slot]);
            for (device, peaks) in job.devices.iter_mut().enumerate() {
                raise(peaks, live.iter().flatten().filter(|block| block.device == device));
            }
        }
        job
    }
}

fn raise<'a>(peaks: &mut Peaks, blocks: impl IntoIterator<Item = &'a Block>) {
    let mut sums = Peaks::default();
    for block in blocks {
        block.kind.metric().into_iter().for_each(|metric| sums[metric] += block.bytes);
    }
    *peaks = std::array::from_fn(|metric| peaks[metric].max(sums[metric]));
}

fn act(live: &mut Vec<Block>, current: usize, [what, which, how]: [usize; 3], has_arrays: bool) -> Action {
    use Kind::*;
    let unused = |is_used: &dyn Fn(&Block, usize) -> bool| {
        (0..).find(|&number| !live.iter().any(|block| is_used(block, number))).unwrap_or_default()
    };
    let id = unused(&|block, id| block.id == id);
    let handle = unused(&|block, handle| block.references > 0 && block.handle == handle);
    match what % 64 {
        number @ (0 | 1) => {
            live.clear();
            [Action::Exit, Action::Exec][number]
        }
        2..=4 => {
            live.retain(|block| !(block.kind.belongs_to_context() && block.device == current));
            Action::Reset
        }
        5 => Action::Refuse,
        6..=36 if id < MAX_BLOCKS => {
            let kind = match KINDS.get(which % (KINDS.len() + 1)) {
                Some(Array) if !has_arrays => Plain,
                Some(&kind) => kind,
                // It has the most ways to be freed, and so a second chance.
                None => Virtual,
            };
            let block = Block {
                id,
                kind,
                bytes: (1 + how as u64 % 8) * GRANULE_BYTES,
                device: if kind.belongs_to_context() { current } else { how / 8 % DEVICES },
                handle,
                is_mapped: kind.has_handle() && how >= 32,
                references: kind.has_handle().into(),
            };
            live.push(block);
            Action::Allocate(block)
        }
        _ if live.is_empty() => Action::Refuse,
        _ => {
            let position = which % live.len();
            let block = &mut live[position];
            let action = if !block.kind.has_handle() {
                Action::Free(*block)
            } else if block.is_mapped && how % 4 == 0 {
                block.handle = if block.references == 0 { handle } else { block.handle };
                block.references += 1;
                Action::Retain(*block)
            } else if block.is_mapped && (how % 4 == 1 || block.references == 0) {
                block.is_mapped = false;
                Action::Unmap(*block)
            } else {
                block.references -= 1;
                Action::Release(*block)
            };
            if block.references == 0 && !block.is_mapped {
                live.remove(position);
            }
            action
        }
    }
}
