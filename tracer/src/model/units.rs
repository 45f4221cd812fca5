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
        match self.scale(bytes) {
            (name, _, 0) => format!("{bytes} {name}"),
            (name, size_bytes, decimals) => format!("{:.decimals$} {name}", bytes as f64 / size_bytes),
        }
    }

    /// The name and size of the unit that `bytes` is shown in, and with how many decimals.
    pub fn scale(self, bytes: u64) -> (&'static str, f64, usize) {
        match self {
            Self::Auto => match bytes {
                0..0x400 => Self::Bytes,
                0x400..0x10_0000 => Self::KiB,
                0x10_0000..0x4000_0000 => Self::MiB,
                _ => Self::GiB,
            }
            .scale(bytes),
            Self::Bytes => ("B", 1.0, 0),
            Self::KiB => ("KiB", 1024.0, 1),
            Self::MiB => ("MiB", 1_048_576.0, 1),
            Self::GiB => ("GiB", 1_073_741_824.0, 2),
            Self::MB => ("MB", 1e6, 1),
            Self::GB => ("GB", 1e9, 2),
        }
    }
}

/// A size as people type it. A bare `G` is a GiB, as in Slurm and Docker; `GB` is a power of ten.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let text = text.trim().replace('_', "");
    let (number, unit) = text.split_at(text.trim_end_matches(char::is_alphabetic).len());
    if number.contains(',') {
        return Err(format!(
            "\"{text}\" has a comma, which could mark thousands or a fraction; write 1500M or 1.5G"
        ));
    }
    let unit = unit.to_lowercase();
    let power = |letter: &str| {
        ["k", "m", "g", "t"].iter().position(|known| *known == letter).map(|position| position as i32 + 1)
    };
    let unit_bytes = match unit.split_at_checked(1).unwrap_or_default() {
        ("" | "b", "") | ("b", "ytes") if unit.is_ascii() => Some(1.0),
        (letter, "" | "i" | "ib") => power(letter).map(|power| 1024_f64.powi(power)),
        (letter, "b") => power(letter).map(|power| 1000_f64.powi(power)),
        _ => None,
    };
    let bytes =
        number.trim().parse::<f64>().ok().zip(unit_bytes).map(|(number, unit_bytes)| number * unit_bytes);
    let bytes = bytes
        .filter(|bytes| (0.0..1e18).contains(bytes))
        .ok_or_else(|| format!("\"{text}\" is not a size; write it like 20GiB, 512M or 1.5GB"))?;
    // Nobody means a limit of twenty bytes.
    if unit.is_empty() && bytes > 0.0 && bytes < 1e6 {
        return Err(format!("\"{text}\" has no unit; write {text}G, {text}M or {text}B"));
    }
    Ok(bytes.round() as u64)
}

pub fn seconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e9
}

pub fn nanoseconds(seconds: f64) -> u64 {
    (seconds * 1e9).round() as u64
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
    fn sizes_are_read_as_people_type_them() {
        let sizes = [
            ("20G", 20 << 30),
            ("20 gib", 20 << 30),
            (" 20Gi ", 20 << 30),
            ("1.5GB", 1_500_000_000),
            ("512m", 512 << 20),
            ("0", 0),
            ("7 B", 7),
            ("21_474_836_480", 20 << 30),
        ];
        for (text, bytes) in sizes {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
        for text in ["", "G", "-1G", "1,5G", "20", "20 gallons", "nan", "inf", "1e30", "2é"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn decimal_units_are_powers_of_ten() {
        assert_eq!(Unit::MB.format(1 << 30), "1073.7 MB");
    }
}
