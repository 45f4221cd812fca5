//! Runs the command as it would have run without us, and without the sudo in front of us.

mod account;
mod error;
mod exec;
mod invoker;
mod job;
mod keeper;
mod process;
mod relay;
mod signals;
mod sudo;
mod witness;

pub use error::LaunchError;
pub use invoker::Invoker;
pub use job::HeldJob;

pub(crate) use account::Account;
