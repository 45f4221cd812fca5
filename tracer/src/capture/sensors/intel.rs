//! Reads the driver's files.

use super::drivers::Opened;

pub fn open() -> Result<Option<Opened>, String> {
    Ok(None)
}
