//! Finds an instruction's line in each of CPython's three encodings of a line table.

/// `is_whole` is false for a table that was cut. None if the instruction has no line.
pub fn find(
    minor_version: u64,
    table: &[u8],
    is_whole: bool,
    first_line: i32,
    offset_bytes: u64,
) -> Option<u32> {
    let lines_down = match minor_version {
        ..=9 => in_starts(table, is_whole, offset_bytes),
        10 => in_ranges(table, offset_bytes),
        _ => in_locations(table, offset_bytes),
    };
    u32::try_from(i64::from(first_line) + lines_down?).ok()
}

/// Up to 3.9: pairs of steps, in bytes and in lines, to where each line starts.
fn in_starts(table: &[u8], is_whole: bool, offset_bytes: u64) -> Option<i64> {
    let (mut start_bytes, mut line) = (0, 0);
    for &[bytes, lines] in table.as_chunks().0 {
        start_bytes += u64::from(bytes);
        if start_bytes > offset_bytes {
            return Some(line);
        }
        line += i64::from(lines as i8);
    }
    is_whole.then_some(line)
}

/// 3.10: pairs of a range's length and the step to its line.
fn in_ranges(table: &[u8], offset_bytes: u64) -> Option<i64> {
    let (mut end_bytes, mut line) = (0, 0);
    for &[bytes, lines] in table.as_chunks().0 {
        let step = Some(lines as i8).filter(|&step| step != i8::MIN);
        line += i64::from(step.unwrap_or(0));
        end_bytes += u64::from(bytes);
        if end_bytes > offset_bytes {
            return step.map(|_| line);
        }
    }
    None
}

/// From 3.11: entries of any length, in which only the first byte has its top bit set.
fn in_locations(table: &[u8], offset_bytes: u64) -> Option<i64> {
    let (mut end_bytes, mut line) = (0, 0);
    for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
        let step = match entry[0] >> 3 & 15 {
            0..=9 => Some(0),
            form @ 10..=12 => Some(i64::from(form - 10)),
            13 | 14 => Some(signed_number(&entry[1..])?),
            _ => None,
        };
        line += step.unwrap_or(0);
        end_bytes += 2 * u64::from((entry[0] & 7) + 1);
        if end_bytes > offset_bytes {
            return step.map(|_| line);
        }
    }
    None
}

/// Six bits a byte, lowest first, with a seventh for "more". The number's lowest bit is its sign.
fn signed_number(bytes: &[u8]) -> Option<i64> {
    let last = bytes.iter().take(6).position(|byte| byte & 64 == 0)?;
    let number = bytes[..=last].iter().rev().fold(0, |high, byte| high << 6 | i64::from(byte & 63));
    Some(if number & 1 == 0 { number >> 1 } else { -(number >> 1) })
}

#[cfg(test)]
mod tests {
    use super::find;
    use crate::fuzz;

    #[test]
    fn an_instruction_without_a_line_has_none_and_does_not_shift_the_next() {
        let ranges = [2, 1, 2, 0x80, 2, 0xfe];
        let locations = [0x80 | 11 << 3, 0, 0, 0x80 | 15 << 3, 0x80 | 13 << 3, 5];
        for (version, table) in [(10, ranges), (11, locations)] {
            let lines = [0, 2, 4, 6].map(|offset_bytes| find(version, &table, true, 7, offset_bytes));
            assert_eq!(lines, [Some(8), None, Some(6), None]);
        }
    }

    #[test]
    fn a_cut_table_gives_no_line_past_its_end() {
        assert_eq!(find(9, &[4, 1], true, 7, 100), Some(8));
        assert_eq!(find(9, &[4, 1], false, 7, 100), None);
        assert_eq!(find(9, &[4, 1], false, 7, 2), Some(7));
        assert_eq!(find(11, &[0x80 | 13 << 3, 64 | 2], false, 7, 0), None);
    }

    /// An entry for two bytes of code, as that version writes it.
    fn entry(minor_version: u64, step: i8, is_first: bool) -> Vec<u8> {
        let number = step.unsigned_abs() << 1 | u8::from(step < 0);
        match minor_version {
            9 if is_first => vec![0, step as u8],
            9 | 10 => vec![2, step as u8],
            _ => vec![0x80 | 13 << 3, 64 | number & 63, number >> 6],
        }
    }

    #[test]
    fn fuzz_tables_that_are_cut_or_damaged() {
        fuzz::run(2000, |dice| {
            let version = 9 + dice.below(3);
            let steps: Vec<i8> = (0..=dice.below(40)).map(|_| (dice.below(255) as i64 - 127) as i8).collect();
            let entries = steps.iter().enumerate().map(|(at, &step)| entry(version, step, at == 0));
            let mut table: Vec<u8> = entries.flatten().collect();
            let at = dice.index(steps.len());
            let line =
                steps[..=at].iter().fold(10_000, |line: u32, &step| line.strict_add_signed(step.into()));
            let line_in = |table: &[u8], is_whole| find(version, table, is_whole, 10_000, 2 * at as u64);
            assert_eq!(line_in(&table, true), Some(line));
            let cut = &table[..dice.index(table.len())];
            assert!(line_in(cut, false).is_none_or(|found| found == line));

            dice.damage(&mut table);
            find(version, &table, true, dice.extreme() as i32, dice.extreme());
            line_in(&table, true).is_some()
        });
    }
}
