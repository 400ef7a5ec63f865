//! Reads JSON whose shape and size are not certain.

use serde_json::Value;

use crate::sys::{Error, Result};

/// Keys and values in one document from outside. Each takes about 100 bytes, so the size of the text is no bound:
/// 1 MiB of tiny maps would take 90 MiB.
pub const MAX_VALUES: usize = 250_000;
/// A map takes as much memory as this many other values. So does a null in a list, which is read as a struct.
pub const MAP_WEIGHT: usize = 7;

/// For JSON that coracle did not write.
pub fn parse_json(bytes: &[u8]) -> Result<Value> {
    parse_json_within(bytes, MAX_VALUES)
}

pub fn parse_json_within(bytes: &[u8], max_values: usize) -> Result<Value> {
    if count_values(bytes) > max_values {
        return Err(Error::new(format!("it holds more than the limit of {max_values} JSON values")));
    }
    Ok(serde_json::from_slice(bytes)?)
}

/// About as many as parsing would make, by weight.
pub fn count_values(json: &[u8]) -> usize {
    let (mut values, mut quoted, mut previous, mut rest) = (0usize, false, b':', json.iter());
    while let Some(&byte) = rest.next() {
        let weight = match byte {
            b'"' => {
                quoted = !quoted;
                continue;
            }
            b'\\' => {
                rest.next();
                continue;
            }
            _ if quoted => continue,
            b'{' => MAP_WEIGHT,
            b'n' if previous != b':' => MAP_WEIGHT - 1,
            // A list starts with room for several items.
            b'[' => 2,
            b',' | b':' => 1,
            _ => continue,
        };
        (values, previous) = (values.saturating_add(weight), byte);
    }
    values
}

/// Empty for anything but text.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Empty for anything but a list.
pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_counted_by_the_memory_that_they_take() {
        for (json, want) in [(r#"{"a":null,"b":1}"#, 10), (r#"["{[,:n\"{"]"#, 2), ("[null, {}]", 16)] {
            assert_eq!(count_values(json.as_bytes()), want, "{json}");
            assert!(parse_json_within(json.as_bytes(), want).is_ok());
            assert!(parse_json_within(json.as_bytes(), want - 1).unwrap_err().to_string().contains("limit"));
        }
    }
}
