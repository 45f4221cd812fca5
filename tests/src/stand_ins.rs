//! Works out which NVIDIA libraries and symbols a PyTorch wheel needs in order to load.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result};
use object::read::elf::{ElfFile64, Sym};
use object::{Endianness, ReadCache, elf};

use crate::tools::files_in;

/// What is imported from one library.
#[derive(Clone, Debug, Default, Hash)]
pub(crate) struct Imports {
    pub symbols: BTreeSet<String>,
    /// NVIDIA gives all of a library's symbols one version, or none.
    pub version: Option<String>,
}

/// Imports by soname.
pub(crate) type StandIns = BTreeMap<String, Imports>;

/// A symbol without a version does not name its library, but its prefix does.
const OWNER_BY_PREFIX: &[(&str, &str)] = &[
    ("cublas", "libcublas"),
    ("cuFile", "libcufile"),
    ("curand", "libcurand"),
    ("cusparseLt", "libcusparseLt"),
    ("nccl", "libnccl"),
    ("nvshmem", "libnvshmem_host"),
    ("nvtx", "libnvToolsExt"),
];

/// The soname up to `.so`.
pub(crate) fn stem(soname: &str) -> &str {
    soname.split(".so").next().unwrap_or(soname)
}

pub(crate) fn needed_by(library_directory: &Path) -> Result<StandIns> {
    let mut stand_ins = StandIns::new();
    let mut unversioned = BTreeSet::new();
    for path in files_in(library_directory)? {
        if path.extension().is_some_and(|extension| extension == "so") {
            read_imports(&path, &mut stand_ins, &mut unversioned)
                .with_context(|| format!("cannot read {}", path.display()))?;
        }
    }
    stand_ins.retain(|soname, _| {
        let is_nvidia = ["libcu", "libnv", "libnccl"].iter().any(|prefix| soname.starts_with(prefix));
        is_nvidia && !library_directory.join(soname).exists()
    });
    for (soname, imports) in &mut stand_ins {
        let owned = unversioned.iter().filter(|symbol| owner(symbol) == Some(stem(soname)));
        imports.symbols.extend(owned.cloned());
    }
    Ok(stand_ins)
}

fn owner(symbol: &str) -> Option<&'static str> {
    let is_driver_call = symbol.strip_prefix("cu").is_some_and(|rest| rest.starts_with(char::is_uppercase));
    OWNER_BY_PREFIX
        .iter()
        .find(|(prefix, _)| symbol.starts_with(prefix))
        .map(|(_, library)| *library)
        .or(is_driver_call.then_some("libcuda"))
}

fn read_imports(path: &Path, stand_ins: &mut StandIns, unversioned: &mut BTreeSet<String>) -> Result<()> {
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    // Read on demand: the libraries run to hundreds of megabytes.
    let data = &ReadCache::new(File::open(path)?);
    let file = ElfFile64::<Endianness, _>::parse(data)?;
    let (endian, sections) = (file.endian(), file.elf_section_table());

    let dynamic = sections.dynamic_table(endian, data)?;
    for entry in &dynamic {
        if entry.tag == elf::DT_NEEDED {
            stand_ins.entry(text(dynamic.string(entry)?)).or_default();
        }
    }

    let versions = sections.versions(endian, data)?.unwrap_or_default();
    let symbols = file.elf_dynamic_symbol_table();
    for (index, symbol) in symbols.enumerate() {
        if !symbol.is_undefined(endian) {
            continue;
        }
        let name = text(symbols.symbol_name(endian, symbol)?);
        let version = versions.version(versions.version_index(endian, index))?;
        match version.and_then(|version| Some((version.file()?, version.name()))) {
            Some((soname, version)) => {
                let imports = stand_ins.entry(text(soname)).or_default();
                imports.symbols.insert(name);
                imports.version = Some(text(version));
            }
            None => drop(unversioned.insert(name)),
        }
    }
    Ok(())
}
