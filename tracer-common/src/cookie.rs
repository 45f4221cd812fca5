//! The eight bytes attached to each uprobe, which tell a generic program what it is probing.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Some of the job's memory to fetch when a call returns: the first `bytes` that an argument points at.
#[derive(Clone, Copy, Debug, FromBytes, Immutable, IntoBytes, PartialEq, Eq)]
#[repr(C)]
pub struct Fetch {
    pub argument: u8,
    pub bytes: u8,
}

impl Fetch {
    pub const NOTHING: Self = Self { argument: 0, bytes: 0 };
    /// The seventh argument, which on x86-64 is on the stack.
    pub const LAST_ARGUMENT: u8 = 6;
}

/// Describes one driver or runtime function.
#[derive(Clone, Copy, Debug, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct CallCookie {
    /// The function's row in the loader's catalog.
    pub row: u8,
    pub flags: u8,
    /// Differs between attachments, so that one file reached by two paths still counts once.
    pub attachment: u16,
    /// The address or handle that the call gives back.
    pub result: Fetch,
    /// A structure that says more.
    pub detail: Fetch,
}

impl CallCookie {
    /// Report at return rather than at entry.
    pub const AT_RETURN: u8 = 1 << 0;
    /// In the runtime library: ignored once the process's driver calls are seen.
    pub const RUNTIME: u8 = 1 << 1;
    /// May take memory.
    pub const GROWS: u8 = 1 << 2;
    /// May give memory back.
    pub const SHRINKS: u8 = 1 << 3;
    /// The loader must act on it at once.
    pub const URGENT: u8 = 1 << 4;
    /// Its library sets itself up on first use, and has no call of its own that must come first.
    pub const STARTS_LAZILY: u8 = 1 << 5;
    /// Only its result and first three arguments matter.
    pub const BRIEF: u8 = 1 << 6;

    pub const fn has(self, flags: u8) -> bool {
        self.flags & flags != 0
    }
}

/// Describes any other function.
#[derive(Clone, Copy, Debug, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct HookCookie {
    /// What the program that it is attached with makes of it.
    pub value: u32,
    /// As in [`CallCookie`].
    pub attachment: u32,
}
