//! Picks one copy of the weights from a model's folder, which often holds them in several formats.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};

/// The names that transformers loads, in its order, each whole or in shards.
pub const STANDARD: [&str; 2] = ["model.safetensors", "pytorch_model.bin"];

/// Anything smaller is a Git LFS pointer or a failed download.
const MIN_FILE_BYTES: u64 = 1024;

#[derive(Default)]
pub struct Folder {
    pub file_bytes: BTreeMap<String, u64>,
    /// The total that the index of each standard name gives.
    pub indexed_bytes: BTreeMap<&'static str, u64>,
}

#[derive(Default)]
struct Set {
    bytes: u64,
    files: usize,
    shards: usize,
}

impl Folder {
    /// The size, and the name of the file that it is from.
    pub fn weights(&self) -> Result<(u64, String)> {
        let mut sets = BTreeMap::<String, Set>::new();
        for (name, &bytes) in &self.file_bytes {
            let (whole_name, shards) = unsharded(name).unwrap_or((name.clone(), 1));
            // Shards left by an earlier save are a set of their own.
            let set = sets.entry(format!("{whole_name}/{shards}")).or_default();
            set.bytes = set.bytes.saturating_add(bytes);
            set.files += usize::from(bytes >= MIN_FILE_BYTES);
            set.shards = shards;
        }
        let whole = |wanted: &dyn Fn(&str) -> bool| {
            let whole = sets.iter().filter(|(_, set)| set.files == set.shards);
            let named = whole.filter_map(|(key, set)| Some((set.bytes, key.rsplit_once('/')?.0.to_owned())));
            named.filter(|(_, name)| wanted(name)).collect::<Vec<_>>()
        };
        // Files come before their index, which a tool that quantises may have copied unchanged.
        for standard in STANDARD {
            if let Some(found) = whole(&|name| name == standard).into_iter().next() {
                return Ok(found);
            }
            if let Some(&bytes) = self.indexed_bytes.get(standard) {
                return Ok((bytes, format!("{standard}.index.json")));
            }
        }
        let is_weights = |name: &str| {
            !name.starts_with("adapter_") && [".safetensors", ".gguf"].iter().any(|end| name.ends_with(end))
        };
        let mut others = whole(&is_weights);
        let names: Vec<_> = others.iter().map(|(_, name)| name.as_str()).collect();
        ensure!(
            names.len() < 2,
            "any of {} could be the weights; give their size with --weights",
            names.join(", ")
        );
        match others.pop() {
            Some(only) => Ok(only),
            None => bail!(
                "it has no whole set of weights and no index of them; download them, or give their size with --weights"
            ),
        }
    }
}

/// `model-00001-of-00004.safetensors` is one of four shards of `model.safetensors`.
fn unsharded(name: &str) -> Option<(String, usize)> {
    let (before, after) = name.rsplit_once("-of-")?;
    let (count, extension) = after.split_once('.')?;
    Some((format!("{}.{extension}", before.rsplit_once('-')?.0), count.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST: &str = "model-00001-of-00002.safetensors";
    const SECOND: &str = "model-00002-of-00002.safetensors";

    fn bytes(files: &[(&str, u64)], indexed_bytes: Option<u64>) -> Option<u64> {
        let folder = Folder {
            file_bytes: files.iter().map(|(name, bytes)| ((*name).to_owned(), *bytes)).collect(),
            indexed_bytes: indexed_bytes.map(|bytes| (STANDARD[0], bytes)).into_iter().collect(),
        };
        folder.weights().ok().map(|(bytes, _)| bytes)
    }

    #[test]
    fn one_format_counts() {
        let files =
            [(FIRST, 2000), (SECOND, 3000), ("pytorch_model.bin", 7000), ("consolidated.safetensors", 9000)];
        assert_eq!(bytes(&files, Some(1)), Some(5000));
        assert_eq!(bytes(&files[2..], None), Some(7000));
        assert_eq!(bytes(&files[3..], None), Some(9000));
        assert_eq!(bytes(&[("q4.gguf", 4000), ("q8.gguf", 8000)], None), None);
    }

    #[test]
    fn part_of_the_weights_never_passes_for_all() {
        assert_eq!(bytes(&[(FIRST, 2000)], None), None);
        assert_eq!(bytes(&[(FIRST, 2000), (SECOND, 135)], None), None);
        assert_eq!(bytes(&[(FIRST, 2000)], Some(5000)), Some(5000));
        assert_eq!(bytes(&[("adapter_model.safetensors", 2000)], None), None);
    }
}
