//! How much freed memory each of a process's stream-ordered pools was told to keep.

use crate::model::{Ordinal, call::Via};

/// A position in the table. A pool that is not in it is taken to keep nothing.
pub type PoolId = u8;

#[derive(Default)]
struct Pool {
    handle: u64,
    /// The device whose streams allocate from it.
    serves: Option<Ordinal>,
    threshold_bytes: u64,
}

#[derive(Default)]
pub struct Pools(Vec<Pool>);

impl Pools {
    fn entry(&mut self, handle: u64) -> Option<&mut Pool> {
        if self.0.len() <= PoolId::MAX.into() && self.0.iter().all(|pool| pool.handle != handle) {
            self.0.push(Pool { handle, ..Pool::default() });
        }
        self.0.iter_mut().find(|pool| pool.handle == handle)
    }

    pub fn keep(&mut self, handle: u64, threshold_bytes: u64) {
        self.entry(handle).into_iter().for_each(|pool| pool.threshold_bytes = threshold_bytes);
    }

    pub fn serve(&mut self, handle: u64, ordinal: Ordinal) {
        self.entry(handle).into_iter().for_each(|pool| pool.serves = Some(ordinal));
    }

    /// The handle now stands for something new.
    pub fn forget(&mut self, handle: u64) {
        self.0.iter_mut().filter(|pool| pool.handle == handle).for_each(|pool| pool.threshold_bytes = 0);
    }

    pub fn find(&self, via: Via, ordinal: Option<Ordinal>) -> Option<PoolId> {
        let position = self.0.iter().rposition(|pool| match via {
            Via::Handle(handle) => pool.handle == handle,
            Via::Stream(_) => ordinal.is_some() && pool.serves == ordinal,
            _ => false,
        });
        position.map(|position| position as PoolId)
    }

    pub fn threshold_bytes(&self, id: Option<PoolId>) -> i64 {
        id.map_or(0, |id| self.0[usize::from(id)].threshold_bytes.min(i64::MAX as u64) as i64)
    }
}
