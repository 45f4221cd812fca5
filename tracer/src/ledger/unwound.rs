//! Which native stack each sample turned out to be, for as long as some memory is held under it.

use rustc_hash::FxHashMap;

use super::holders::{Holders, Tally};
use crate::model::stack::{SampleId, StackId};

/// A slow call returns after its sample is unwound, so the latest are kept though nothing has them yet.
const LATEST_KEPT: u32 = 16_384;

#[derive(Default)]
pub struct Unwound {
    stacks: FxHashMap<SampleId, StackId>,
    /// How many the last sweep left.
    kept: usize,
}

impl Unwound {
    pub fn stack(&self, sample: SampleId) -> Option<StackId> {
        self.stacks.get(&sample).copied()
    }

    pub fn insert(&mut self, sample: SampleId, stack: StackId, holders: Option<&mut Holders>) {
        let Some(holders) = holders else { return };
        self.stacks.insert(sample, stack);
        if self.stacks.len() < 2 * self.kept.max(LATEST_KEPT as usize) {
            return;
        }
        let is_recent = |known: SampleId| known.abs_diff(sample) < LATEST_KEPT;
        self.merge_ended(holders, is_recent);
        let held = holders.holdings().filter_map(|holding| holding.origin.native);
        let held: Vec<_> = held.filter_map(|held| Some((held, self.stack(held)?))).collect();
        self.stacks.retain(|&known, _| is_recent(known));
        self.stacks.extend(held);
        self.kept = self.stacks.len();
    }

    /// What ended processes left under one stack needs only one of its samples.
    fn merge_ended(&self, holders: &mut Holders, is_recent: impl Fn(SampleId) -> bool) {
        let mut first_samples = FxHashMap::default();
        for (mut holding, tally) in std::mem::take(&mut holders.at_end) {
            holding.origin.native = holding.origin.native.and_then(|sample| match self.stack(sample) {
                Some(stack) => Some(*first_samples.entry(stack).or_insert(sample)),
                None => is_recent(sample).then_some(sample),
            });
            let sum = holders.at_end.entry(holding).or_insert(Tally { count: 0, ..tally });
            sum.count += tally.count;
            sum.since_ns = sum.since_ns.min(tally.since_ns);
            sum.newest_ns = sum.newest_ns.max(tally.newest_ns);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        ledger::holders::{Book, Holding},
        model::stack::Origin,
    };

    fn holding(sample: SampleId, bytes: u64) -> Holding {
        Holding { origin: Origin { native: Some(sample), ..Origin::default() }, bytes }
    }

    #[test]
    fn a_long_run_keeps_few_samples_and_the_stack_of_every_holder() {
        const SAMPLES: u32 = 10 * LATEST_KEPT;
        let (mut unwound, mut holders, mut book) =
            (Unwound::default(), Some(Holders::default()), Book::default());
        // One block is freed after making the peak, and one is taken then and stays.
        book.enter(&mut holders, holding(0, 100), 1, 0);
        holders.as_mut().unwrap().settle(0);
        book.enter(&mut holders, holding(0, 100), -1, 0);
        book.enter(&mut holders, holding(1, 10), 1, 0);
        (0..2).for_each(|sample| unwound.insert(sample, 7 + sample, holders.as_mut()));
        // Each of the rest is unwound a thousand samples early, and left by a process that then ends.
        for sample in 2..SAMPLES + 1000 {
            unwound.insert(sample, sample % 2, holders.as_mut());
            assert!(unwound.stacks.len() < 3 * LATEST_KEPT as usize);
            let Some(block) = sample.checked_sub(1000).filter(|&it| it >= 2).map(|it| holding(it, 1)) else {
                continue;
            };
            let (mut book, at_ns) = (Book::default(), sample.into());
            book.enter(&mut holders, block, 1, at_ns);
            book.note_end(&mut holders, [block].into_iter());
            book.close(&mut holders, [block].into_iter(), at_ns);
        }
        assert_eq!([0, 1].map(|sample| unwound.stack(sample)), [Some(7), Some(8)]);
        let at_end = holders.unwrap().at_end;
        assert!(at_end.len() < 3 * LATEST_KEPT as usize);
        let under = |stack| {
            let own = at_end.iter().filter(|(it, _)| unwound.stack(it.origin.native.unwrap()) == Some(stack));
            own.fold((0, u64::MAX), |(count, since_ns), (_, it)| {
                (count + it.count, since_ns.min(it.since_ns))
            })
        };
        let each = i64::from(SAMPLES / 2 - 1);
        assert_eq!([0, 1].map(under), [(each, 1002), (each, 1003)]);
    }
}
