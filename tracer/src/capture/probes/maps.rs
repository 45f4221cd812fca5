//! Typed handles on the kernel programs' maps.

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    maps::{Array, HashMap, Map, MapData, MapError},
};
use aya_obj::generated::BPF_EXIST;
use tracer_common::maps::{SIEVE_SLOTS, scatter};
use zerocopy::{FromBytes, IntoBytes};

use crate::model::Pid;

/// Lets a type of plain integers be a map's value.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct MapValue<T>(pub T);

// SAFETY: `FromBytes` and `IntoBytes` mean that every bit pattern is valid and none is padding.
unsafe impl<T: Copy + FromBytes + IntoBytes + 'static> aya::Pod for MapValue<T> {}

pub fn take_map<M: TryFrom<Map, Error = MapError>>(ebpf: &mut Ebpf, name: &str) -> Result<M> {
    let map = ebpf.take_map(name).with_context(|| format!("no map {name}"))?;
    Ok(map.try_into()?)
}

/// What the programs are told of each process, with its sieve. No pid is ever taken out of the
/// sieve: one left over costs a lookup and nothing else.
pub struct PidMap<T> {
    values: HashMap<MapData, Pid, MapValue<T>>,
    sieve: Array<MapData, i64>,
}

impl<T: Copy + FromBytes + IntoBytes + 'static> PidMap<T> {
    pub fn take(ebpf: &mut Ebpf, name: &str) -> Result<Self> {
        Ok(Self { values: take_map(ebpf, name)?, sieve: take_map(ebpf, &format!("{name}_SIEVE"))? })
    }

    pub fn get(&self, pid: Pid) -> Option<T> {
        self.values.get(&pid, 0).ok().map(|MapValue(value)| value)
    }

    pub fn insert(&mut self, pid: Pid, value: T) -> Result<(), MapError> {
        self.sieve.set(scatter(pid.into(), SIEVE_SLOTS), 1, 0)?;
        self.values.insert(pid, MapValue(value), 0)
    }

    /// Does nothing once the programs have removed the entry.
    pub fn replace(&mut self, pid: Pid, value: T) {
        let _ = self.values.insert(pid, MapValue(value), BPF_EXIST.into());
    }

    pub fn remove(&mut self, pid: Pid) {
        let _ = self.values.remove(&pid);
    }
}
