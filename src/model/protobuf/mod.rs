//! Reads the protobuf bodies that kubectl and client-go send, by the field table, into the JSON of the same object.
//!
//! No struct of the table contains itself, so the table bounds the nesting. Unknown fields are skipped, as
//! Kubernetes skips them.

#[cfg(test)]
mod tests;

use base64::Engine;
use serde_json::{Map, Value};

use super::fields::{Field, Kind, Shape, Struct, Type};
use super::normal::{normalise, written_time};
use crate::model::{MAP_WEIGHT, MAX_VALUES};
use crate::sys::clock::Timestamp;
use crate::sys::{Context, Error, Result};

/// What the API server accepts in a request.
const MAX_BYTES: usize = 3 << 20;
/// Of the JSON that a message can carry, such as a ControllerRevision's data.
const MAX_JSON_DEPTH: usize = 64;
/// The years 1 to 9999, which is what RFC 3339 can write.
const SECONDS: std::ops::RangeInclusive<i64> = -62_135_596_800..=253_402_300_799;

/// The result is normalised, and has its `apiVersion` and `kind`.
pub fn decode(body: &[u8]) -> Result<Value> {
    object(body).context(|| "cannot read the protobuf body")
}

/// Of an object of any kind, or of its metadata alone.
pub fn resource_version(body: &[u8]) -> Result<String> {
    let [metadata, ..] = first_fields::<3>(open(body)?[1].bytes()?)?;
    let [.., version] = first_fields::<6>(metadata.bytes()?)?;
    version.text()
}

/// The message that names the kind, and the object's own.
fn open(body: &[u8]) -> Result<[Wire<'_>; 2]> {
    if body.len() > MAX_BYTES {
        return Err(Error::new("the limit is 3 MiB"));
    }
    let envelope = body.strip_prefix(b"k8s\0").ok_or_else(|| Error::new("it does not start with k8s and a zero"))?;
    let [names, raw, encoding] = first_fields(envelope)?;
    if !encoding.bytes()?.is_empty() {
        return Err(Error::new("it is compressed"));
    }
    Ok([names, raw])
}

fn object(body: &[u8]) -> Result<Value> {
    let [names, raw] = open(body)?;
    let [api_version, kind, _] = first_fields(names.bytes()?)?;
    let (api_version, kind) = (api_version.text()?, kind.text()?);
    // Every group has this kind.
    let listed = Kind::find(if kind == "DeleteOptions" { "v1" } else { &api_version }, &kind);
    let Some(fields) = listed.and_then(|kind| kind.fields) else {
        return Err(Error::new(format!("the kind \"{kind:.64}\" of \"{api_version:.64}\" is not served")));
    };
    let mut map = Map::new();
    Decoder { room: MAX_VALUES }.message(fields, 0, raw.bytes()?, &mut map)?;
    map.insert("apiVersion".into(), api_version.into());
    map.insert("kind".into(), kind.into());
    let mut object = Value::Object(map);
    normalise(fields, &mut object);
    Ok(object)
}

/// The value of one field on the wire.
#[derive(Clone, Copy)]
enum Wire<'a> {
    Absent,
    Number(u64),
    Bytes(&'a [u8]),
    /// A fixed-width number, which no Kubernetes field is.
    Fixed,
}

impl<'a> Wire<'a> {
    fn bytes(self) -> Result<&'a [u8]> {
        match self {
            Self::Absent => Ok(&[]),
            Self::Bytes(bytes) => Ok(bytes),
            _ => Err(Error::new("expected bytes, found a number")),
        }
    }

    fn text(self) -> Result<String> {
        Ok(String::from_utf8_lossy(self.bytes()?).into())
    }

    fn int64(self) -> Result<i64> {
        match self {
            Self::Absent => Ok(0),
            Self::Number(number) => Ok(number.cast_signed()),
            _ => Err(Error::new("expected a varint")),
        }
    }

    /// Keeps the low half, as protobuf says.
    fn int32(self) -> Result<i32> {
        let [a, b, c, d, ..] = self.int64()?.to_le_bytes();
        Ok(i32::from_le_bytes([a, b, c, d]))
    }
}

fn varint(input: &mut &[u8]) -> Result<u64> {
    let mut number = 0;
    for shift in (0..64).step_by(7) {
        let Some(byte) = input.split_off_first() else { break };
        number |= u64::from(byte & 0x7f) << shift;
        if *byte < 0x80 {
            return Ok(number);
        }
    }
    Err(Error::new("a number is cut short or too long"))
}

fn next_field<'a>(input: &mut &'a [u8]) -> Result<(u64, Wire<'a>)> {
    let tag = varint(input)?;
    let length = match (tag >> 3, tag & 7) {
        (1.., 0) => return Ok((tag >> 3, Wire::Number(varint(input)?))),
        (1.., 1) => 8,
        (1.., 2) => varint(input)?,
        (1.., 5) => 4,
        _ => return Err(Error::new(format!("{tag} is no tag of a field"))),
    };
    let bytes = usize::try_from(length).ok().and_then(|length| input.split_off(..length));
    let bytes = bytes.ok_or_else(|| Error::new("a field is cut short"))?;
    Ok((tag >> 3, if tag & 7 == 2 { Wire::Bytes(bytes) } else { Wire::Fixed }))
}

/// Fields 1 to `N` of a message, without the table.
fn first_fields<const N: usize>(mut input: &[u8]) -> Result<[Wire<'_>; N]> {
    let mut fields = [Wire::Absent; N];
    while !input.is_empty() {
        let (number, wire) = next_field(&mut input)?;
        if let Some(slot) = usize::try_from(number - 1).ok().and_then(|index| fields.get_mut(index)) {
            *slot = wire;
        }
    }
    Ok(fields)
}

struct Decoder {
    /// How many more values may be made.
    room: usize,
}

impl Decoder {
    fn spend(&mut self, values: usize) -> Result<()> {
        self.room = self.room.checked_sub(values).ok_or_else(|| Error::new("the limit is 250,000 values"))?;
        Ok(())
    }

    /// `embedded` is the number of this message in its parent if JSON shows it inline, or else zero.
    fn message(&mut self, fields: Struct, embedded: u64, mut input: &[u8], map: &mut Map<String, Value>) -> Result<()> {
        while !input.is_empty() {
            let (number, wire) = next_field(&mut input)?;
            let is_at = |field: &&Field| (field.embedded.into(), field.number.into()) == (embedded, number);
            if let Some(field) = fields.fields().iter().find(is_at) {
                self.field(field, wire, map.entry(field.name()).or_insert(Value::Null)).context(|| field.name())?;
            } else if embedded == 0 && fields.fields().iter().any(|field| u64::from(field.embedded) == number) {
                self.message(fields, number, wire.bytes()?, map)?;
            }
        }
        Ok(())
    }

    fn field(&mut self, field: &Field, wire: Wire, slot: &mut Value) -> Result<()> {
        match field.shape {
            Shape::List if slot.is_null() => *slot = Value::Array(Vec::new()),
            Shape::Map if slot.is_null() => *slot = Value::Object(Map::new()),
            _ => {}
        }
        match (field.shape, slot, field.element, wire) {
            (Shape::List, Value::Array(items), Type::Int32 | Type::Int64, Wire::Bytes(mut packed)) => {
                while !packed.is_empty() {
                    self.one(field.element, Wire::Number(varint(&mut packed)?), items.push_mut(Value::Null))?;
                }
                Ok(())
            }
            (Shape::List, Value::Array(items), ..) => self.one(field.element, wire, items.push_mut(Value::Null)),
            (Shape::Map, Value::Object(items), ..) => {
                let [key, value, _] = first_fields(wire.bytes()?)?;
                self.one(field.element, value, items.entry(key.text()?).or_insert(Value::Null))
            }
            (_, slot, ..) => self.one(field.element, wire, slot),
        }
    }

    fn one(&mut self, wanted: Type, wire: Wire, slot: &mut Value) -> Result<()> {
        self.spend(1)?;
        let parts = || first_fields::<3>(wire.bytes()?);
        *slot = match wanted {
            Type::Struct(fields) => {
                self.spend(MAP_WEIGHT)?;
                // A message that comes twice is merged.
                let mut map = if let Value::Object(map) = slot.take() { map } else { Map::new() };
                self.message(fields, 0, wire.bytes()?, &mut map)?;
                Value::Object(map)
            }
            Type::Bool => (wire.int64()? != 0).into(),
            Type::Int32 => wire.int32()?.into(),
            Type::Int64 => wire.int64()?.into(),
            Type::String => wire.text()?.into(),
            Type::Bytes => base64::engine::general_purpose::STANDARD.encode(wire.bytes()?).into(),
            Type::Quantity => match parts()? {
                [Wire::Absent, ..] => "0".into(),
                [text, ..] => text.text()?.into(),
            },
            Type::IntOrString => {
                let [which, number, text] = parts()?;
                if which.int64()? == 0 { number.int32()?.into() } else { text.text()?.into() }
            }
            Type::Time | Type::MicroTime if wire.bytes()?.is_empty() => Value::Null,
            Type::Time | Type::MicroTime => {
                let [seconds, nanos, _] = parts()?;
                match (seconds.int64()?, u32::try_from(nanos.int32()?)) {
                    (seconds, Ok(nanos @ ..1_000_000_000)) if SECONDS.contains(&seconds) => {
                        written_time(wanted, Timestamp { seconds, nanos })
                    }
                    _ => return Err(Error::new("the time is outside the years 1 to 9999")),
                }
            }
            Type::Any => self.json(parts()?[0].bytes()?)?,
        };
        Ok(())
    }

    /// Measures the text before parsing it.
    fn json(&mut self, text: &[u8]) -> Result<Value> {
        let (mut depth, mut is_quoted, mut is_escaped) = (0usize, false, false);
        for byte in text {
            match byte {
                _ if is_escaped => is_escaped = false,
                b'\\' => is_escaped = true,
                b'"' => is_quoted = !is_quoted,
                _ if is_quoted => {}
                b',' => self.spend(1)?,
                b'[' | b'{' if depth == MAX_JSON_DEPTH => return Err(Error::new("the limit is 64 levels of nesting")),
                b'[' | b'{' => {
                    depth += 1;
                    self.spend(MAP_WEIGHT)?;
                }
                b']' | b'}' => depth = depth.saturating_sub(1),
                _ => {}
            }
        }
        if text.is_empty() {
            return Ok(Value::Null);
        }
        serde_json::from_slice(text).map_err(|error| Error::new(format!("expected JSON: {error}")))
    }
}
