//! Provisions everything ahead of time, and prints where it is for use in a shell.

use anyhow::Result;
use testbed::{Interpreter, RealDriver, RealRuntime, Simulator, Torch, Workloads, find_program};

fn main() -> Result<()> {
    println!("{:#?}", Workloads::build()?);
    println!("{:#?}", Simulator::build()?);
    for version in Torch::versions() {
        println!("{:#?}", Torch::install(&version)?);
    }
    let runtime = RealRuntime::install()?;
    println!("{runtime:#?}");
    println!("{:?}", Workloads::scripted_with_real_runtime(&runtime)?);
    if find_program("micromamba").is_some() {
        println!("{:#?}", RealDriver::install()?);
        for minor_version in Interpreter::SUPPORTED {
            println!("{:#?}", Interpreter::install(minor_version)?);
        }
    }
    Ok(())
}
