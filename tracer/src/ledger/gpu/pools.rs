//! What is known of a process's stream-ordered pools: whom each serves, and how much it keeps.

use crate::model::{Ordinal, call::Via};

/// A position in the table. A pool that is not in it is taken to keep nothing.
pub type PoolId = u8;

#[derive(Default)]
pub struct Pool {
    /// None while the entry is unused.
    handle: Option<u64>,
    /// The device whose streams were told to allocate from it.
    serves: Option<Ordinal>,
    /// The device whose streams do so unless told otherwise.
    pub default_of: Option<Ordinal>,
    pub is_managed: bool,
    pub threshold_bytes: u64,
}

#[derive(Default)]
pub struct Pools(Vec<Pool>);

impl Pools {
    /// None if the table is full.
    pub fn entry(&mut self, handle: u64) -> Option<&mut Pool> {
        if self.0.len() <= PoolId::MAX.into() && self.0.iter().all(|pool| pool.handle.is_some()) {
            self.0.push(Pool::default());
        }
        let id = self.position(|pool| pool.handle == Some(handle));
        let id = id.or_else(|| self.position(|pool| pool.handle.is_none()))?;
        let pool = &mut self.0[usize::from(id)];
        pool.handle = Some(handle);
        Some(pool)
    }

    pub fn serve(&mut self, handle: u64, ordinal: Ordinal) {
        self.0.iter_mut().for_each(|pool| pool.serves = pool.serves.filter(|&served| served != ordinal));
        self.entry(handle).into_iter().for_each(|pool| pool.serves = Some(ordinal));
    }

    /// The pool has gone, or its handle now stands for something new.
    pub fn forget(&mut self, handle: u64) {
        self.0.iter_mut().filter(|pool| pool.handle == Some(handle)).for_each(|pool| *pool = Pool::default());
    }

    pub fn find(&self, via: Via, ordinal: Option<Ordinal>) -> Option<PoolId> {
        match via {
            Via::Handle(handle) => self.position(|pool| pool.handle == Some(handle)),
            Via::Stream(_) if ordinal.is_some() => (self.position(|pool| pool.serves == ordinal))
                .or_else(|| self.position(|pool| pool.default_of == ordinal)),
            _ => None,
        }
    }

    pub fn is_managed(&self, id: Option<PoolId>) -> bool {
        id.is_some_and(|id| self.0[usize::from(id)].is_managed)
    }

    pub fn threshold_bytes(&self, id: Option<PoolId>) -> i64 {
        id.map_or(0, |id| self.0[usize::from(id)].threshold_bytes.min(i64::MAX as u64) as i64)
    }

    fn position(&self, is_wanted: impl Fn(&Pool) -> bool) -> Option<PoolId> {
        self.0.iter().position(is_wanted).map(|position| position as PoolId)
    }
}
