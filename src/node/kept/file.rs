//! The files of `kept/`. Each is a checksum in hex and a line that holds a key and a JSON value. All of this blocks.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::sys::{Error, Result, damage, files, mount, sha256_hex};

/// Twice the largest object that a server may send.
const MAX_BYTES: u64 = 16 << 20;
const DIGITS: usize = 16;
const SEQUEL: &str = "It is fetched again once the API server answers; until then, a pod that needs it waits.";

/// Of a key, which names its file, or of a file's contents.
pub fn hash(text: &str) -> u64 {
    sha256_hex(text.as_bytes()).get(..DIGITS).and_then(|digits| u64::from_str_radix(digits, 16).ok()).unwrap_or(0)
}

pub fn encode(key: &str, value: &Value) -> String {
    format!("[{},{value}]", Value::from(key))
}

pub fn decode(text: &str) -> Result<(String, Value)> {
    match serde_json::from_str::<Value>(text)?.as_array_mut().map(Vec::as_mut_slice) {
        Some([Value::String(key), value]) => Ok((std::mem::take(key), value.take())),
        _ => Err(Error::new("it holds no key and value")),
    }
}

#[derive(Clone)]
pub struct Folder {
    state: PathBuf,
    dir: PathBuf,
}

/// Erases what was kept, except in the folder called `spared`.
pub fn erase(state: &Path, spared: Option<&str>) -> Result<()> {
    let top = state.join("kept");
    damage::check_folder(state, &top);
    for name in files::list(&top)?.into_iter().filter(|name| spared.is_none_or(|spared| name != spared)) {
        let dir = top.join(name);
        mount::remove_tree(&dir).and_then(|()| files::sync_parent(&dir))?;
    }
    Ok(())
}

impl Folder {
    /// Each owner has a folder of its own, so another's files are out of sight even if they cannot be erased.
    pub fn open(state: &Path, owner: &str) -> (Self, Result<()>) {
        let name = format!("{:016x}", hash(owner));
        let (erased, dir) = (erase(state, Some(&name)), state.join("kept").join(name));
        damage::check_folder(state, &dir);
        (Self { state: state.into(), dir }, erased)
    }

    /// Also removes the drafts that a power cut left.
    pub fn list(&self) -> Result<Vec<u64>> {
        let mut ids = Vec::new();
        for name in files::list(&self.dir)? {
            match name.to_str().filter(|name| name.len() == DIGITS).map(|name| u64::from_str_radix(name, 16)) {
                Some(Ok(id)) => ids.push(id),
                _ => _ = mount::remove_tree(&self.dir.join(name)),
            }
        }
        Ok(ids)
    }

    /// The checksum, key and value. `None` if the file is missing, or damaged and now set aside.
    pub fn read(&self, id: u64) -> Result<Option<(u64, String, Value)>> {
        damage::load(&self.state, &self.path(id), MAX_BYTES, SEQUEL, &|bytes| {
            let whole = String::from_utf8_lossy(bytes);
            let (written, text) = whole.split_once('\n').unwrap_or_default();
            let sum = hash(text);
            if u64::from_str_radix(written, 16) != Ok(sum) {
                return Err(Error::new("its checksum is wrong"));
            }
            let (key, value) = decode(text)?;
            if hash(&key) == id { Ok((sum, key, value)) } else { Err(Error::new("it holds another object")) }
        })
    }

    /// `None` removes the file.
    pub fn write(&self, id: u64, text: Option<&str>) -> Result<()> {
        let Some(text) = text else { return files::remove_durable(&self.path(id)) };
        files::create_dir_durable(&self.dir)?;
        files::write_durable(&self.path(id), format!("{:016x}\n{text}", hash(text)).as_bytes())
    }

    fn path(&self, id: u64) -> PathBuf {
        self.dir.join(format!("{id:016x}"))
    }
}
