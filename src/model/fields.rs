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
    MicroTime,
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

/// How a strategic merge patch treats a field.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Strategy {
    /// Maps merge, and lists are replaced.
    Default,
    /// A list that merges: by its `merge_key`, or as a set if it has none.
    Merge,
    MergeRetainKeys,
    RetainKeys,
    Replace,
}

/// An offset into `NAMES`, as bytes so that it needs no padding, and a length.
#[derive(Debug)]
struct Name([u8; 2], u8);

impl Name {
    fn text(&self) -> &'static str {
        &NAMES[u16::from_le_bytes(self.0).into()..][..self.1.into()]
    }
}

#[derive(Debug)]
pub struct Field {
    name: Name,
    key: Name,
    /// The protobuf number of the message that holds the field, if JSON shows that message inline. Else zero.
    pub(super) embedded: u8,
    /// Zero if protobuf has no such field.
    pub(super) number: u8,
    pub patch: Strategy,
    pub shape: Shape,
    /// The type of the value, or of each item of a list or map.
    pub element: Type,
}

impl Field {
    pub fn name(&self) -> &'static str {
        self.name.text()
    }

    /// Whether a strategic merge patch merges this list, rather than replacing it.
    pub fn merges(&self) -> bool {
        matches!(self.patch, Strategy::Merge | Strategy::MergeRetainKeys)
    }

    /// The field that tells the items of this list apart.
    pub fn merge_key(&self) -> Option<&'static str> {
        Some(self.key.text()).filter(|key| !key.is_empty())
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
