//! Keeps the one consistent snapshot of GPU memory that lies nearest to the peak.

use super::scope::Usage;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MakeUp {
    pub at_ns: u64,
    /// Tensors and reserved bytes; none without PyTorch.
    pub torch: Option<(u64, u64)>,
    /// Everything taken through allocation calls, PyTorch's included.
    pub footprint_bytes: u64,
    /// Whether the footprint is all there is, so that the rest is the driver's own.
    pub is_footprint_whole: bool,
    /// What the driver charges beyond the footprint; none if it had not been asked.
    pub rest_bytes: Option<u64>,
}

impl MakeUp {
    pub fn total_bytes(&self) -> u64 {
        self.footprint_bytes + self.rest_bytes.unwrap_or(0)
    }

    pub fn offer(best: &mut Option<Self>, usage: &Usage, at_ns: u64) {
        if usage.stale_allocators > 0 {
            return;
        }
        // The highs of two allocators need not have come together.
        let tensors =
            if usage.torch_allocators == 1 { usage.tensors_high_bytes } else { usage.tensors_bytes };
        // Counters that were caught changing can show more tensors than there is room for.
        let tensors = tensors.min(usage.reserved_bytes);
        let new = Self {
            at_ns,
            torch: (usage.torch_allocators > 0).then_some((tensors as u64, usage.reserved_bytes as u64)),
            footprint_bytes: usage.footprint_bytes as u64,
            is_footprint_whole: usage.blind_processes == 0,
            rest_bytes: (usage.charged_processes > 0)
                .then_some((usage.charged_bytes - usage.footprint_bytes).max(0) as u64),
        };
        *best = match *best {
            // A cache holds the footprint level for most of a run. On that plateau the moment of
            // most tensors is the telling one, and the driver is asked too seldom to catch it.
            Some(old) if old.footprint_bytes == new.footprint_bytes => {
                let fuller = if new.torch > old.torch { new } else { old };
                Some(Self { rest_bytes: old.rest_bytes.max(new.rest_bytes), ..fuller })
            }
            // Of equal totals, the one with more explained.
            old if old.map_or((0, 0), Self::rank) < new.rank() => Some(new),
            old => old,
        };
    }

    fn rank(self) -> (u64, u64) {
        (self.total_bytes(), self.footprint_bytes)
    }
}
