//! Plain data that the other layers exchange.

pub mod call;
pub mod event;
pub mod figure;
pub mod host;
pub mod stack;
pub mod torch;
pub mod units;
pub mod workload;

/// A process id as gputrace's own PID namespace gives it.
pub type Pid = u32;

/// Tells one thread from another; not an id that any tool shows.
pub type ThreadKey = u32;

/// A device's number within one process, which the visible-device variables decide.
pub type Ordinal = u32;
