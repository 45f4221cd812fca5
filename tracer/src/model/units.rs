//! Sizes as people read them.

use clap::ValueEnum;

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, ValueEnum)]
pub enum Unit {
    /// KiB, MiB or GiB, whichever suits each figure
    #[default]
    Auto,
    #[value(name = "B", alias = "bytes")]
    Bytes,
    #[value(name = "KiB", alias = "K")]
    KiB,
    #[value(name = "MiB", alias = "M")]
    MiB,
    #[value(name = "GiB", alias = "G")]
    GiB,
    #[value(name = "MB")]
    MB,
    #[value(name = "GB")]
    GB,
}

impl Unit {
    pub fn format_change(self, bytes: i64) -> String {
        let sign = ["-", "", "+"][(bytes.signum() + 1) as usize];
        format!("{sign}{}", self.format(bytes.unsigned_abs()))
    }

    pub fn format(self, bytes: u64) -> String {
        let (name, size_bytes, decimals) = match self {
            Self::Auto => {
                return match bytes {
                    0..0x400 => Self::Bytes,
                    0x400..0x10_0000 => Self::KiB,
                    0x10_0000..0x4000_0000 => Self::MiB,
                    _ => Self::GiB,
                }
                .format(bytes);
            }
            Self::Bytes => return format!("{bytes} B"),
            Self::KiB => ("KiB", 1024.0, 1),
            Self::MiB => ("MiB", 1_048_576.0, 1),
            Self::GiB => ("GiB", 1_073_741_824.0, 2),
            Self::MB => ("MB", 1e6, 1),
            Self::GB => ("GB", 1e9, 2),
        };
        format!("{:.decimals$} {name}", bytes as f64 / size_bytes)
    }
}

pub fn seconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e9
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn auto_picks_the_largest_binary_unit_that_fits() {
        let shown = [0, 1023, 1024, 3 << 19, 5 << 29].map(|bytes| Unit::Auto.format(bytes));
        assert_eq!(shown, ["0 B", "1023 B", "1.0 KiB", "1.5 MiB", "2.50 GiB"]);
    }

    #[test]
    fn decimal_units_are_powers_of_ten() {
        assert_eq!(Unit::MB.format(1 << 30), "1073.7 MB");
    }
}
