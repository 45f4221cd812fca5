//! Provides what it takes to run gputrace with no GPU: a simulator, real libraries and workloads.
//!
//! Everything is built or fetched at first use into [`cache_directory`], which any user can read.

mod browser;
mod cache;
mod debian;
mod gpu;
mod guest;
mod interpreter;
mod next_driver;
mod nvidia;
mod old_glibc;
mod other_vendors;
mod peers;
mod perfetto;
mod process;
mod product;
mod prometheus;
mod python;
mod simulator;
mod stand_ins;
mod tools;
mod torch;
mod workloads;

pub use browser::ask_page;
pub use cache::cache_directory;
pub use gpu::Gpu;
pub use guest::Guest;
pub use interpreter::Interpreter;
pub use next_driver::build_next_driver;
pub use nvidia::{RealDriver, RealRuntime};
pub use old_glibc::OldGlibc;
pub use other_vendors::build_other_vendors;
pub use peers::Peers;
pub use perfetto::read_perfetto_trace;
pub use process::{Output, Process, eventually};
pub use product::gputrace_binary;
pub use prometheus::prometheus_program;
pub use simulator::Simulator;
pub use tools::find_program;
pub use torch::Torch;
pub use workloads::Workloads;

pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;
