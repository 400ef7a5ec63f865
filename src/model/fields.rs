//! Every field of the kinds that coracle knows, from `fields.txt` by way of `build.rs`.

use serde_json::Value;

include!(concat!(env!("OUT_DIR"), "/fields.rs"));

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Struct(u16);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    Any,
    Bool,
    /// Base64 text.
    Bytes,
    Int32,
    Int64,
    IntOrString,
    Quantity,
    String,
    Time,
    Struct(Struct),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// One value, whose zero means the same as its absence.
    Plain,
    /// The same, but written out even when zero.
    Required,
    /// One value, whose zero differs from its absence.
    Pointer,
    List,
    Map,
}

#[derive(Debug)]
pub struct Field {
    at: u16,
    length: u8,
    pub shape: Shape,
    /// The type of the value, or of each item of a list or map.
    pub element: Type,
}

impl Field {
    pub fn name(&self) -> &'static str {
        &NAMES[self.at.into()..][..self.length.into()]
    }
}

impl Struct {
    /// The fields of the object's kind, if they are listed.
    pub fn of(object: &Value) -> Option<Self> {
        Kind::find(object["apiVersion"].as_str()?, object["kind"].as_str()?)?.fields
    }

    pub fn fields(self) -> &'static [Field] {
        let index = usize::from(self.0);
        &FIELDS[STARTS[index].into()..STARTS[index + 1].into()]
    }

    pub fn field(self, name: &str) -> Option<&'static Field> {
        self.fields().iter().find(|field| field.name() == name)
    }
}

/// A kind that Kubernetes serves by default.
#[derive(Clone, Copy, Debug)]
pub struct Kind {
    pub api_version: &'static str,
    pub name: &'static str,
    /// `None` for a kind known by name only.
    pub fields: Option<Struct>,
}

impl Kind {
    pub fn all() -> impl Iterator<Item = Self> {
        KINDS.lines().filter_map(|line| {
            let (api_version, rest) = line.split_once(' ')?;
            let (name, index) = rest.split_once(' ')?;
            Some(Self { api_version, name, fields: index.parse().ok().map(Struct) })
        })
    }

    pub fn find(api_version: &str, name: &str) -> Option<Self> {
        Self::all().find(|kind| kind.api_version == api_version && kind.name == name)
    }
}
