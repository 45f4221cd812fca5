//! Parses what a DRM driver says of one open descriptor.

use std::collections::BTreeMap;

/// More than any client holds, and small enough to add up.
const MAX_BYTES: u64 = 1 << 48;

/// The keys that begin with `drm-`, without that.
#[derive(Clone, Debug, Default)]
pub struct Fdinfo(BTreeMap<String, String>);

impl Fdinfo {
    pub fn parse(text: &str) -> Self {
        let pairs = text.lines().filter_map(|line| line.strip_prefix("drm-")?.split_once(':'));
        Self(pairs.map(|(key, value)| (key.trim().to_owned(), value.trim().to_owned())).collect())
    }

    pub fn bus_id(&self) -> Option<&str> {
        self.0.get("pdev").map(String::as_str)
    }

    pub fn client_id(&self) -> Option<u64> {
        self.number("client-id")
    }

    /// What the client has allocated on the card.
    pub fn held_bytes(&self, shares_host_memory: bool) -> Option<u64> {
        self.bytes(["total-", "memory-", "resident-"], shares_host_memory)
    }

    /// The part of that which takes up room now.
    pub fn resident_bytes(&self, shares_host_memory: bool) -> Option<u64> {
        self.bytes(["resident-", "memory-", "total-"], shares_host_memory)
    }

    /// The families repeat each other, so only the first that is present counts.
    fn bytes(&self, families: [&str; 3], shares_host_memory: bool) -> Option<u64> {
        let regions: &[&str] =
            if shares_host_memory { &["vram", "gtt", "system", "stolen"] } else { &["vram", "local"] };
        let sizes = |family| -> Vec<_> {
            let counted =
                self.family(family).filter(|(name, _)| regions.iter().any(|it| name.starts_with(it)));
            counted.map(|(_, size)| size_bytes(size)).collect()
        };
        families.into_iter().map(sizes).find(|sizes| !sizes.is_empty())?.into_iter().sum()
    }

    /// The share of each class of engine that the client has kept busy since an earlier reading.
    pub fn busy_shares<'a>(&'a self, earlier: &Self, elapsed_ns: u64) -> Vec<(&'a str, f64)> {
        let gain = |key: String| Some(self.number(&key)?.saturating_sub(earlier.number(&key)?));
        let share = |engine: &'a str, busy: u64, whole: u64| {
            let capacity = self.number(&format!("engine-capacity-{engine}")).unwrap_or(1).max(1);
            (whole > 0).then(|| (engine, busy as f64 / whole as f64 / capacity as f64))
        };
        let by_cycles = self.family("cycles-").filter_map(|(engine, _)| {
            share(engine, gain(format!("cycles-{engine}"))?, gain(format!("total-cycles-{engine}"))?)
        });
        let by_time = (self.family("engine-").filter(|(_, value)| value.ends_with("ns")))
            .filter_map(|(engine, _)| share(engine, gain(format!("engine-{engine}"))?, elapsed_ns));
        by_cycles.chain(by_time).collect()
    }

    fn family<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = (&'a str, &'a str)> {
        self.0.iter().filter_map(move |(key, value)| Some((key.strip_prefix(prefix)?, value.as_str())))
    }

    fn number(&self, key: &str) -> Option<u64> {
        self.0.get(key)?.split_whitespace().next()?.parse().ok()
    }
}

fn size_bytes(size: &str) -> Option<u64> {
    let (number, unit) = size.split_once(' ').unwrap_or((size, ""));
    let unit_bytes = match unit {
        "" => 1,
        "KiB" => 1 << 10,
        "MiB" => 1 << 20,
        _ => return None,
    };
    number.parse::<u64>().ok()?.checked_mul(unit_bytes).filter(|&bytes| bytes < MAX_BYTES)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_bad_size_leaves_no_sum() {
        for size in ["3 GB", "-1", "", "18446744073709551615 MiB"] {
            let text =
                format!("drm-total-vram0:\t1 MiB\ndrm-total-vram1:\t{size}\ndrm-resident-vram0:\t512\n");
            assert_eq!(Fdinfo::parse(&text).held_bytes(false), None, "{size}");
            assert_eq!(Fdinfo::parse(&text).resident_bytes(false), Some(512));
        }
    }

    #[test]
    fn busy_time_is_divided_among_the_engines_of_a_class() {
        let at =
            |ns: u64| Fdinfo::parse(&format!("drm-engine-video:\t{ns} ns\ndrm-engine-capacity-video:\t2\n"));
        assert_eq!(at(1500).busy_shares(&at(1000), 1000), [("video", 0.25)]);
        assert_eq!(at(900).busy_shares(&at(1000), 1000), [("video", 0.0)]);
    }
}
