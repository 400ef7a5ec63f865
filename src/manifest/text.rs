//! Bytes to text: UTF-8, or UTF-16 with a byte-order mark, as Kubernetes accepts.

use std::borrow::Cow;

use super::MAX_BYTES;
use super::tree::Fault;

/// The text has no byte-order mark at the start of a line, and only `\n` ends a line.
pub fn decode(bytes: &[u8]) -> Result<String, Fault> {
    if bytes.len() as u64 > MAX_BYTES {
        return Err(Fault::new(1, format!("the text is larger than the limit of {MAX_BYTES} bytes")));
    }
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes)?.into(),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes)?.into(),
        _ => str::from_utf8(bytes).map(Cow::Borrowed).map_err(|error| {
            let line = line_after(bytes.get(..error.valid_up_to()).unwrap_or_default());
            Fault::new(line, "the text is not UTF-8. Save the file as UTF-8.")
        })?,
    };
    let mut clean = String::with_capacity(text.len());
    let mut previous = '\n';
    for c in text.chars() {
        match (previous, c) {
            // Files joined with `cat` keep their marks.
            ('\n' | '\r', '\u{feff}') => continue,
            ('\r', '\n') => {}
            (_, '\r' | '\n') => clean.push('\n'),
            (_, '\0'..' ') if c != '\t' => {
                let message = format!("the control character {c:?} is not allowed. Save the file as UTF-8 text.");
                return Err(Fault::new(line_after(clean.as_bytes()), message));
            }
            _ => clean.push(c),
        }
        previous = c;
    }
    Ok(clean)
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, Fault> {
    let (pairs, odd) = bytes.as_chunks();
    let text: Result<String, _> = char::decode_utf16(pairs.iter().copied().map(unit)).collect();
    text.ok()
        .filter(|_| odd.is_empty())
        .ok_or_else(|| Fault::new(1, "the UTF-16 text is damaged. Save the file again."))
}

fn line_after(before: &[u8]) -> usize {
    before.iter().filter(|&&byte| byte == b'\n').count() + 1
}
