//! Keeps a job's own text from being obeyed by a terminal.

/// Whether it could move the cursor, change colours or reverse the text.
pub fn is_unsafe(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Spells out the characters that are unsafe on a terminal.
pub fn printable(text: &str) -> String {
    let spell = |character: char| {
        if is_unsafe(character) { character.escape_default().to_string() } else { character.to_string() }
    };
    text.chars().map(spell).collect()
}
