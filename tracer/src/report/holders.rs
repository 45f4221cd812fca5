//! Groups the ledger's holdings by stack.

use std::{cmp::Reverse, collections::BTreeMap};

use super::{
    figures::Figures,
    schema::{Holder, HolderOrigin, HoldersPeak, Peaks, SizeCount},
};
use crate::{
    ledger::{
        devices::Totals,
        holders::{Holders, Holding, Tally},
    },
    model::{
        figure::{Figure, Metric, Quality},
        stack::{Caller, Frame, StackId},
    },
};

const SIZES_LISTED: usize = 8;

/// The Python stack and the native one.
type Stacks = (Caller, Option<StackId>);
/// How many of each size.
type Members = Vec<(u64, Tally)>;

#[derive(Default)]
pub struct AllHolders {
    pub peak: Option<HoldersPeak>,
    pub at_peak: Vec<Holder>,
    pub at_end: Vec<Holder>,
    pub of_allocations: Vec<Holder>,
}

impl Figures<'_> {
    /// The frames, and whether any are missing.
    pub fn python_stack(&self, caller: Caller) -> (Vec<Frame>, bool) {
        match caller {
            Caller::Python(id) => self
                .0
                .stacks
                .get(&id)
                .map_or((Vec::new(), true), |stack| (stack.frames.clone(), stack.is_cut)),
            _ => (Vec::new(), caller == Caller::Cut),
        }
    }

    pub fn holders(&self, totals: &Totals, tree_peaks: &Peaks) -> AllHolders {
        let (Some(tensors), Some(allocations)) = (&totals.tensor_holders, &totals.allocation_holders) else {
            return AllHolders::default();
        };
        let (metric, leading) = if tensors.peak.is_some() {
            (Metric::TorchAllocated, tensors)
        } else {
            (Metric::GpuAllocations, allocations)
        };
        AllHolders {
            peak: self.holders_peak(metric, leading, &tree_peaks[&metric]),
            at_peak: self.group(leading.at_peak(), metric),
            at_end: self.group(leading.at_end.iter().map(|(holding, tally)| (*holding, *tally)), metric),
            of_allocations: self.group(allocations.at_peak(), Metric::GpuAllocations),
        }
    }

    fn holders_peak(&self, metric: Metric, holders: &Holders, whole: &Figure) -> Option<HoldersPeak> {
        let peak = holders.peak?;
        let mut figure = Figure {
            bytes: Some(peak.bytes),
            at_seconds: peak.at_ns.map(|at_ns| self.seconds(at_ns)),
            ..whole.clone()
        };
        if figure.bytes != whole.bytes {
            figure.quality = Quality::Partial;
            figure.reason = Some(
                "the highest level since the probes came; the job's own peak was before that".to_owned(),
            );
        }
        Some(HoldersPeak { metric, figure })
    }

    fn group(&self, holdings: impl Iterator<Item = (Holding, Tally)>, metric: Metric) -> Vec<Holder> {
        let mut groups = BTreeMap::<Stacks, Members>::new();
        for (Holding { origin, bytes }, tally) in holdings {
            let native = origin.native.and_then(|sample| self.0.unwound.stack(sample));
            groups.entry((origin.caller, native)).or_default().push((bytes, tally));
        }
        let describe = |((caller, native), members): (Stacks, Members)| {
            let mut counts = BTreeMap::<u64, u64>::new();
            members
                .iter()
                .for_each(|(bytes, tally)| *counts.entry(*bytes).or_default() += tally.count as u64);
            let is_counted = caller != Caller::Earlier;
            let sizes = counts.iter().rev().take(if is_counted { SIZES_LISTED } else { 0 });
            let (stack, stack_is_cut) = self.python_stack(caller);
            let native = native.and_then(|id| self.0.stacks.get(&id));
            Holder {
                bytes: counts.iter().map(|(bytes, count)| bytes * count).sum(),
                count: is_counted.then(|| counts.values().sum()),
                sizes: sizes.map(|(&bytes, &count)| SizeCount { bytes, count }).collect(),
                origin: match caller {
                    Caller::Python(_) => HolderOrigin::Python,
                    Caller::Backward => HolderOrigin::Backward,
                    Caller::Native => HolderOrigin::Native,
                    Caller::Cut => HolderOrigin::Cut,
                    Caller::Earlier => HolderOrigin::BeforeAttach,
                },
                stack,
                stack_is_cut,
                native_stack: native.map(|stack| stack.frames.clone()).unwrap_or_default(),
                native_stack_is_cut: native
                    .map_or(metric == Metric::GpuAllocations && is_counted, |stack| stack.is_cut),
                since_seconds: self
                    .seconds(members.iter().map(|(_, tally)| tally.since_ns).min().unwrap_or(0)),
                newest_seconds: self
                    .seconds(members.iter().map(|(_, tally)| tally.newest_ns).max().unwrap_or(0)),
            }
        };
        let mut holders: Vec<_> = groups.into_iter().map(describe).collect();
        holders.sort_by_key(|holder| Reverse(holder.bytes));
        holders
    }
}
