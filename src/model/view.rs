//! Declares typed views of JSON.
//!
//! A view is a list of names and a list of `&dyn` fields that one shared loop walks, which is a small
//! fraction of the code that serde derives. Unknown fields are ignored, and `null` means absent.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use crate::sys::clock::{Timestamp, Uptime};
use crate::sys::{Error, Result};

pub trait FromJson {
    /// Overwrites what `value`, which is not null, gives.
    fn fill(&mut self, value: &Value) -> Result<()>;

    fn read(value: &Value) -> Result<Self>
    where
        Self: Default,
    {
        let mut view = Self::default();
        fill(&mut view, value).map(|()| view)
    }
}

pub trait ToJson {
    fn to_value(&self) -> Value;

    /// Whether Go's `omitempty` would leave this out.
    fn is_omitted(&self) -> bool {
        false
    }
}

/// Declares structs with public fields. A field's JSON name is its own in camel case unless `as "name"`
/// gives another; a name that ends in `!` is written even when the field is empty.
macro_rules! views {
    ($($(#[$meta:meta])* pub struct $name:ident {
        $($(#[$field_meta:meta])* $field:ident $(as $json:literal)?: $type:ty,)+
    })+) => {$(
        $(#[$meta])*
        #[derive(Clone, Debug, Default, PartialEq, Eq)]
        pub struct $name {
            $($(#[$field_meta])* pub $field: $type,)+
        }

        impl $name {
            const NAMES: &str = concat!($(json_name!($field $($json)?), " ",)+);
        }

        impl $crate::model::FromJson for $name {
            fn fill(&mut self, value: &serde_json::Value) -> $crate::sys::Result<()> {
                $crate::model::view::fill_fields(Self::NAMES, &mut [$(&mut self.$field),+], value)
            }
        }

        impl $crate::model::ToJson for $name {
            fn to_value(&self) -> serde_json::Value {
                $crate::model::view::write_fields(Self::NAMES, &[$(&self.$field),+])
            }
        }

        serde_by_value!($name);
    )+};
}

macro_rules! json_name {
    ($field:ident) => {
        stringify!($field)
    };
    ($field:ident $json:literal) => {
        $json
    };
}

/// Declares enums of strings. The first variant is the default, which an empty string also means.
macro_rules! choices {
    ($($(#[$meta:meta])* pub enum $name:ident {
        $first:ident $(as $first_json:literal)?, $($variant:ident $(as $json:literal)?,)+
    })+) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
        pub enum $name {
            #[default]
            $first,
            $($variant,)+
        }

        impl $name {
            pub fn as_str(self) -> &'static str {
                match self {
                    Self::$first => json_name!($first $($first_json)?),
                    $(Self::$variant => json_name!($variant $($json)?),)+
                }
            }

            pub fn parse(text: &str) -> Option<Self> {
                [Self::$first, $(Self::$variant),+].into_iter().find(|choice| text.is_empty() || choice.as_str() == text)
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                out.pad(self.as_str())
            }
        }

        impl $crate::model::FromJson for $name {
            fn fill(&mut self, value: &serde_json::Value) -> $crate::sys::Result<()> {
                $crate::model::view::set(self, value.as_str().and_then(Self::parse), value)
            }
        }

        impl $crate::model::ToJson for $name {
            fn to_value(&self) -> serde_json::Value {
                self.as_str().into()
            }
        }

        serde_by_value!($name);
    )+};
}

/// Lets a view sit inside a serde type. It costs nothing where none does.
macro_rules! serde_by_value {
    ($name:ident) => {
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
                serde::Serialize::serialize(&$crate::model::ToJson::to_value(self), serializer)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
                let value: serde_json::Value = serde::Deserialize::deserialize(deserializer)?;
                $crate::model::FromJson::read(&value).map_err(serde::de::Error::custom)
            }
        }
    };
}

fn fill(view: &mut dyn FromJson, value: &Value) -> Result<()> {
    if value.is_null() { Ok(()) } else { view.fill(value) }
}

pub fn set<T>(target: &mut T, parsed: Option<T>, value: &Value) -> Result<()> {
    *target = parsed.ok_or_else(|| unexpected(value))?;
    Ok(())
}

#[cold]
pub(super) fn unexpected(value: &Value) -> Error {
    match value {
        Value::Array(_) => Error::new("unexpected list"),
        Value::Object(_) => Error::new("unexpected map"),
        _ => Error::new(format!("unexpected value {:.64}", value.to_string())),
    }
}

pub(super) fn camel_case(name: &str, out: &mut String) {
    out.clear();
    let mut capital = false;
    for c in name.chars() {
        if c != '_' && c != '!' {
            out.push(if capital { c.to_ascii_uppercase() } else { c });
        }
        capital = c == '_';
    }
}

pub fn fill_fields(names: &str, fields: &mut [&mut dyn FromJson], value: &Value) -> Result<()> {
    let map = value.as_object().ok_or_else(|| unexpected(value))?;
    let mut key = String::new();
    for (name, field) in names.split(' ').zip(fields) {
        camel_case(name, &mut key);
        if let Some(value) = map.get(key.as_str()) {
            fill(*field, value).map_err(|error| error.during(key.as_str()))?;
        }
    }
    Ok(())
}

pub fn write_fields(names: &str, fields: &[&dyn ToJson]) -> Value {
    let mut map = Map::new();
    for (name, field) in names.split(' ').zip(fields) {
        if name.ends_with('!') || !field.is_omitted() {
            let mut key = String::new();
            camel_case(name, &mut key);
            map.insert(key, field.to_value());
        }
    }
    Value::Object(map)
}

macro_rules! scalars {
    ($($type:ty: $parse:expr,)+) => {$(
        impl FromJson for $type {
            fn fill(&mut self, value: &Value) -> Result<()> {
                let parse: fn(&Value) -> Option<Self> = $parse;
                set(self, parse(value), value)
            }
        }

        impl ToJson for $type {
            fn to_value(&self) -> Value {
                self.to_owned().into()
            }

            fn is_omitted(&self) -> bool {
                *self == Self::default()
            }
        }
    )+};
}

scalars! {
    String: |value| value.as_str().map(str::to_owned),
    bool: Value::as_bool,
    i64: Value::as_i64,
    i32: |value| value.as_i64()?.try_into().ok(),
    u32: |value| value.as_i64()?.try_into().ok(),
    u16: |value| value.as_i64()?.try_into().ok(),
    Value: |value| Some(value.clone()),
}

impl FromJson for Timestamp {
    fn fill(&mut self, value: &Value) -> Result<()> {
        set(self, value.as_str().and_then(Self::parse), value)
    }
}

impl ToJson for Timestamp {
    fn to_value(&self) -> Value {
        self.to_string().into()
    }
}

impl FromJson for Uptime {
    fn fill(&mut self, value: &Value) -> Result<()> {
        set(self, value.as_u64().map(Self), value)
    }
}

impl ToJson for Uptime {
    fn to_value(&self) -> Value {
        self.0.into()
    }

    fn is_omitted(&self) -> bool {
        self.0 == 0
    }
}

impl<T: FromJson + Default> FromJson for Option<T> {
    fn fill(&mut self, value: &Value) -> Result<()> {
        self.get_or_insert_default().fill(value)
    }
}

impl<T: ToJson> ToJson for Option<T> {
    fn to_value(&self) -> Value {
        self.as_ref().map_or(Value::Null, T::to_value)
    }

    fn is_omitted(&self) -> bool {
        self.is_none()
    }
}

impl<T: FromJson> FromJson for Box<T> {
    fn fill(&mut self, value: &Value) -> Result<()> {
        T::fill(self, value)
    }
}

impl<T: ToJson> ToJson for Box<T> {
    fn to_value(&self) -> Value {
        T::to_value(self)
    }
}

impl<T: FromJson + Default> FromJson for Vec<T> {
    fn fill(&mut self, value: &Value) -> Result<()> {
        let items = value.as_array().ok_or_else(|| unexpected(value))?;
        self.reserve_exact(items.len());
        for item in items {
            fill(self.push_mut(T::default()), item)?;
        }
        Ok(())
    }
}

impl<T: ToJson> ToJson for Vec<T> {
    fn to_value(&self) -> Value {
        let mut items = Vec::new();
        for item in self {
            items.push(item.to_value());
        }
        Value::Array(items)
    }

    fn is_omitted(&self) -> bool {
        self.is_empty()
    }
}

impl<T: FromJson + Default> FromJson for BTreeMap<String, T> {
    fn fill(&mut self, value: &Value) -> Result<()> {
        for (key, item) in value.as_object().ok_or_else(|| unexpected(value))? {
            self.insert(key.clone(), T::read(item)?);
        }
        Ok(())
    }
}

impl<T: ToJson> ToJson for BTreeMap<String, T> {
    fn to_value(&self) -> Value {
        let mut map = Map::new();
        for (key, item) in self {
            map.insert(key.clone(), item.to_value());
        }
        Value::Object(map)
    }

    fn is_omitted(&self) -> bool {
        self.is_empty()
    }
}
