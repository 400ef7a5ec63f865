//! Reads the node's declarations of devices, from `--device` and from a file.

use std::path::{Component, Path};

use serde_json::Value;

use crate::model::validate::names;
use crate::sys::{Context, Error, Result, files};

/// Given to a name that has no domain.
pub const PREFIX: &str = "coracle/";
const DEFAULT_FILE: &str = "/etc/coracle/devices.yaml";
const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_DECLARATIONS: usize = 256;
const MAX_SHARES: u32 = 1000;
const MAX_PATH_PARTS: usize = 16;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Declaration {
    /// The extended resource.
    pub name: String,
    /// Absolute. `*`, `?` and `[0-9]` match within one part.
    pub paths: Vec<String>,
    pub usb: Option<Usb>,
    /// Keeps only the nodes of this kernel subsystem, such as `tty`.
    pub class: String,
    /// How many pods may have each unit at once, if not just one.
    pub shared: Option<u32>,
    /// All that matches is one unit.
    pub together: bool,
    pub read_only: bool,
    /// Where a container finds the unit's first node. Empty for where the machine has it.
    pub container_path: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Usb {
    /// `VENDOR:PRODUCT`, in lower case.
    pub id: String,
    /// Empty for any.
    pub serial: String,
}

impl Declaration {
    /// Reads `NAME=WHAT[,WHAT…][,OPTION…]`.
    pub fn parse(text: &str) -> Result<Self> {
        let (name, items) = text.split_once('=').ok_or_else(|| Error::new("expected NAME=PATH or NAME=usb:ID:ID"))?;
        let mut declaration = Self::default();
        declaration.set("name", name)?;
        for item in items.split(',') {
            let (field, value) = match item.strip_prefix("usb:") {
                Some(id) => ("usb", id),
                None if item.starts_with('/') => ("path", item),
                None => item.split_once('=').unwrap_or((item, "true")),
            };
            declaration.set(field, value)?;
        }
        declaration.checked()
    }

    fn read(entry: &Value) -> Result<Self> {
        let mut declaration = Self::default();
        for (field, value) in entry.as_object().ok_or_else(|| Error::new("it is not a map"))? {
            let list = value.as_array().filter(|_| field == "path");
            for value in list.map_or(std::slice::from_ref(value), Vec::as_slice) {
                match value {
                    Value::String(text) => declaration.set(field, text),
                    Value::Bool(_) | Value::Number(_) => declaration.set(field, &value.to_string()),
                    _ => Err(Error::new(format!("{field:?} needs one plain value"))),
                }?;
            }
        }
        declaration.checked()
    }

    fn set(&mut self, field: &str, text: &str) -> Result<()> {
        let wrong = |expected: &str| Error::new(format!("{field} {text:?} is not {expected}"));
        let switch = || text.parse().map_err(|_| wrong("true or false"));
        match field {
            "name" => {
                self.name = if text.contains('/') { text.into() } else { format!("{PREFIX}{text}") };
                let is_reserved = self.name.contains("kubernetes.io/") || self.name.starts_with("requests.");
                if is_reserved || names::qualified_name(&self.name).is_err() {
                    return Err(wrong("a name such as radio or example.com/radio"));
                }
            }
            "path" if is_plain(text) => self.paths.push(text.into()),
            "path" => return Err(wrong("an absolute path of at most 16 parts, without `..`")),
            "usb" if self.usb.is_some() => return Err(wrong("the only USB id; declare the name again for another")),
            "usb" => self.usb = Some(Usb::parse(text).ok_or_else(|| wrong("VENDOR:PRODUCT[:SERIAL], as 0403:6001"))?),
            "class" => text.clone_into(&mut self.class),
            "shared" => {
                let shares = text.parse().ok().filter(|shares| (1..=MAX_SHARES).contains(shares));
                self.shared = Some(shares.ok_or_else(|| wrong("a number from 1 to 1000"))?).filter(|count| *count > 1);
            }
            "together" => self.together = switch()?,
            "readOnly" => self.read_only = switch()?,
            "as" if is_plain(text) && text.starts_with("/dev/") => text.clone_into(&mut self.container_path),
            "as" => return Err(wrong("a path in /dev")),
            _ => {
                return Err(Error::new(format!("unknown field {field:?}"))
                    .remedy("The fields are: name, path, usb, class, shared, together, readOnly, as."));
            }
        }
        Ok(())
    }

    fn checked(self) -> Result<Self> {
        if self.name.is_empty() || self.paths.is_empty() == self.usb.is_none() {
            return Err(Error::new("a device needs a name, and either paths or a USB id"));
        }
        Ok(self)
    }

    /// What to plug in, for a message.
    pub fn describe(&self) -> String {
        match &self.usb {
            Some(Usb { id, serial }) if serial.is_empty() => format!("USB {id}"),
            Some(Usb { id, serial }) => format!("USB {id} with serial number {serial}"),
            None => self.paths.join(", "),
        }
    }
}

impl Usb {
    fn parse(text: &str) -> Option<Self> {
        let mut parts = text.splitn(3, ':');
        let mut id = || parts.next().filter(|id| id.len() == 4 && id.bytes().all(|byte| byte.is_ascii_hexdigit()));
        let id = format!("{}:{}", id()?, id()?).to_ascii_lowercase();
        Some(Self { id, serial: parts.next().unwrap_or_default().into() })
    }
}

fn is_plain(path: &str) -> bool {
    let mut parts = path.split('/').skip(1);
    Path::new(path).components().next() == Some(Component::RootDir)
        && parts.clone().count() <= MAX_PATH_PARTS
        && parts.all(|part| !matches!(part, "" | "." | "..") && part.len() < 256 && !part.contains('\0'))
}

/// Those of `file`, or else of the default file if there is one, and then those of the flags.
pub fn load(file: Option<&Path>, flags: &[Declaration]) -> Result<Vec<Declaration>> {
    let path = file.unwrap_or(DEFAULT_FILE.as_ref());
    let mut all = match files::read(path, MAX_FILE_BYTES)? {
        Some(bytes) => parse_file(&bytes).cannot("use", path)?,
        None if file.is_some() => return Err(Error::new("there is no such file")).cannot("read", path),
        None => Vec::new(),
    };
    all.extend_from_slice(flags);
    if all.len() > MAX_DECLARATIONS {
        return Err(Error::new(format!("more than {MAX_DECLARATIONS} devices are declared")).remedy("Use globs."));
    }
    Ok(all)
}

fn parse_file(bytes: &[u8]) -> Result<Vec<Declaration>> {
    let mut all = Vec::new();
    for document in crate::manifest::values(bytes)? {
        let only = document.as_object().filter(|map| map.len() == 1).and_then(|map| map.get("devices"));
        let list = only.filter(|list| list.is_array() || list.is_null());
        let list = list.ok_or_else(|| Error::new("expected a list called `devices`, and nothing else"))?;
        for (at, entry) in list.as_array().into_iter().flatten().enumerate() {
            all.push(Declaration::read(entry).context(|| format!("devices[{at}]"))?);
        }
    }
    Ok(all)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_flag_and_the_file_say_the_same() {
        let file = "devices:
- {name: radio, usb: '10C4:ea60:a:1', class: tty, as: /dev/radio}
- {name: a.test/cam, path: [/dev/video*, /dev/media?], together: true, shared: 3, readOnly: true}";
        let flags = [
            "radio=usb:10C4:ea60:a:1,class=tty,as=/dev/radio",
            "a.test/cam=/dev/video*,/dev/media?,together,shared=3,readOnly",
        ];
        let read = parse_file(file.as_bytes()).unwrap();
        assert_eq!(read, flags.map(|flag| Declaration::parse(flag).unwrap()));
        assert_eq!(read[0].name, "coracle/radio");
        assert_eq!(read[0].describe(), "USB 10c4:ea60 with serial number a:1");
    }

    #[test]
    fn the_examples_are_valid() {
        assert_eq!(load(Some("examples/devices/node/devices.yaml".as_ref()), &[]).unwrap().len(), 4);
    }

    #[test]
    fn faults_are_named() {
        for (flag, want) in [
            ("/dev/x", "expected NAME=PATH"),
            ("=/dev/x", "is not a name"),
            ("kubernetes.io/x=/dev/x", "is not a name"),
            ("x=dev/x", "unknown field \"dev/x\""),
            ("x=/dev/../x", "is not an absolute path"),
            ("x=usb:403:6001", "is not VENDOR:PRODUCT"),
            ("x=usb:0403:6001,/dev/x", "either paths or a USB id"),
            ("x=together", "either paths or a USB id"),
            ("x=/dev/x,shared=0", "from 1 to 1000"),
            ("x=/dev/x,as=/etc/passwd", "is not a path in /dev"),
        ] {
            let error = Declaration::parse(flag).unwrap_err().to_string();
            assert!(error.contains(want), "{flag}: {error}");
        }
        for (file, want) in [("- a", "a list called"), ("devices: [{name: [a]}]", "devices[0]: \"name\" needs")] {
            assert!(parse_file(file.as_bytes()).unwrap_err().to_string().contains(want), "{file}");
        }
    }
}
