//! Builds the simulated driver with its code at other offsets, as its next version would have it.

use std::path::Path;

use anyhow::Result;

use crate::tools::{gcc, run, sources};

pub fn build_next_driver(output: &Path) -> Result<()> {
    let sources = sources(&["sim/driver", "sim/common"], "c")?;
    run(gcc(output).args(["-O1", "-shared", "-fPIC"]).args(sources.iter().rev())).map(drop)
}
