//! A stream of JSON values. serde_json judges the syntax; this only adds the lines, which it does not keep.

use serde::de::IgnoredAny;
use serde_json::{Deserializer, Map, Value};

use super::scalar;
use super::tree::{Builder, Fault, Tree};

pub fn check(text: &str) -> Result<(), Fault> {
    let error = Deserializer::from_str(text).into_iter::<IgnoredAny>().find_map(Result::err);
    error.map_or(Ok(()), |error| Err(Fault::new(error.line(), format!("invalid JSON: {error}"))))
}

/// `text` has passed `check`.
pub fn parse(text: &str) -> Result<Tree, Fault> {
    let (mut builder, mut line, mut rest) = (Builder::default(), 1, text);
    while let Some(first) = rest.bytes().next() {
        let mut length = 1;
        match first {
            b'\n' => line += 1,
            b' ' | b'\t' | b',' | b':' => {}
            b'{' => builder.begin(Value::Object(Map::new()), line, 0)?,
            b'[' => builder.begin(Value::Array(Vec::new()), line, 0)?,
            b'}' | b']' => builder.end()?,
            _ => {
                let mut values = Deserializer::from_str(rest).into_iter::<Value>();
                let Some(Ok(mut value)) = values.next() else {
                    return Err(Fault::new(line, "invalid JSON: a number is too large or a \\u escape is incomplete"));
                };
                length = values.byte_offset();
                if value.is_f64() {
                    value = rest.get(..length).and_then(scalar::number).unwrap_or(value);
                }
                builder.scalar(value, line, 0)?;
            }
        }
        rest = rest.get(length..).unwrap_or_default();
    }
    Ok(builder.finish())
}
