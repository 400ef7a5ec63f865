//! Keeps other people's text from acting on a terminal or forging a log line.

use std::borrow::Cow;

/// Escapes control characters, line breaks included, and those that reorder text.
pub fn printable(text: &str) -> Cow<'_, str> {
    let acts = |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if !text.contains(acts) {
        return Cow::Borrowed(text);
    }
    let mut safe = String::with_capacity(text.len() + 8);
    for c in text.chars() {
        if acts(c) { safe.extend(c.escape_default()) } else { safe.push(c) }
    }
    Cow::Owned(safe)
}

#[cfg(test)]
mod tests {
    #[test]
    fn escapes_only_what_acts() {
        assert_eq!(super::printable("caf\u{e9} \"x\""), "caf\u{e9} \"x\"");
        assert_eq!(super::printable("a\nb\x1b[2J\u{202e}"), "a\\nb\\u{1b}[2J\\u{202e}");
    }
}
