//! Compiles the simulated libraries of AMD and Intel.

use std::path::PathBuf;

use anyhow::Result;

use crate::cache::provision;
use crate::tools::{C_FLAGS, contents, gcc, run, sources};

const LIBRARIES: [(&str, &str); 2] =
    [("libamdhip64.so.5", "sim/hip"), ("libze_loader.so.1", "sim/level_zero")];

/// A directory that holds both, for `LD_LIBRARY_PATH`.
pub fn build_other_vendors() -> Result<PathBuf> {
    let inputs = (contents(&LIBRARIES.map(|(_, directory)| directory))?, C_FLAGS, LIBRARIES);
    provision("other-vendors", inputs, |root| {
        LIBRARIES.into_iter().try_for_each(|(soname, directory)| {
            let mut command = gcc(&root.join(soname));
            command.args(["-shared", "-fPIC", "-s", &format!("-Wl,-soname,{soname}")]);
            run(command.args(sources(&[directory], "c")?)).map(drop)
        })
    })
}
