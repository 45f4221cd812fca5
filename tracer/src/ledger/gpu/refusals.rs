//! Tells PyTorch's own attempts at the driver from other libraries', thread by thread.
//!
//! PyTorch may be refused several times and recover, so its refusals are not failures. They matter
//! only as evidence of why its error came, if it does.

use rustc_hash::FxHashMap;

use super::{GpuProcess, Sight};
use crate::{
    ledger::devices::{DeviceId, Totals},
    model::{
        ThreadKey,
        call::{Failure, MemoryKind, Via},
        torch::{TensorChange, TorchCoverage},
    },
};

/// The size of each thread's last refused request, until one of its requests succeeds.
#[derive(Default)]
pub struct Refusals(FxHashMap<ThreadKey, u64>);

impl Refusals {
    pub fn note_success(&mut self, thread: ThreadKey) {
        if !self.0.is_empty() {
            self.0.remove(&thread);
        }
    }
}

/// What the driver had to do with one of PyTorch's errors.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DriverPart {
    Refused {
        bytes: u64,
    },
    /// PyTorch gave up without asking.
    NotAsked,
    Unseen,
}

impl GpuProcess {
    /// Says whether the refusal was of PyTorch's caching allocator, which will deal with it.
    pub fn absorb_refusal(&mut self, thread: ThreadKey, failure: &Failure) -> bool {
        if failure.kind != MemoryKind::Device {
            return false;
        }
        let is_followed =
            matches!(self.torch.coverage, Some(TorchCoverage::Followed { sees_errors: true, .. }));
        if !failure.is_out_of_memory {
            // It finds out which kinds of handle the driver supports by asking for them.
            return is_followed && matches!(failure.via, Via::Ordinal(_));
        }
        self.refusals.0.insert(thread, failure.bytes);
        // The counters were copied just before this call was reported.
        is_followed && self.torch.is_busy
    }

    pub fn refuse_tensor(
        &mut self,
        thread: ThreadKey,
        refusal: TensorChange,
        at_ns: u64,
        totals: &mut Totals,
    ) -> (DeviceId, DriverPart) {
        let position = self.take_totals(refusal, at_ns, totals);
        // An expandable segment gives back the pieces that it did get just before the error.
        self.note_frees_finished(at_ns);
        let part = match self.refusals.0.remove(&thread) {
            Some(bytes) => DriverPart::Refused { bytes },
            None if self.sight == Sight::None => DriverPart::Unseen,
            None => DriverPart::NotAsked,
        };
        (self.torch.allocators[position].device, part)
    }
}
