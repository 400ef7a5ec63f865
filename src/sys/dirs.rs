//! Where a node keeps things, and the format version of its state folder.

use std::path::{Path, PathBuf};

use super::{Context, Error, Result, damage, files, sha256_hex};

const DEFAULT_STATE: &str = "/var/lib/coracle";
const FORMAT: &str = "1";
const MAX_FORMAT_BYTES: u64 = 64;

#[derive(Clone, Debug)]
pub struct Dirs {
    /// On disk. Absolute, with no links in it.
    pub state: PathBuf,
    /// A tmpfs that the node mounts. Finding it empty means that the machine has rebooted.
    pub run: PathBuf,
    pub logs: PathBuf,
    /// Eight hex digits that mark this node's cgroups, links and rules.
    pub id: String,
}

impl Dirs {
    /// From `--state-dir`, then `CORACLE_STATE_DIR`, then the default. Creates nothing.
    pub fn locate(flag: Option<PathBuf>) -> Result<Self> {
        let from_env = || std::env::var_os("CORACLE_STATE_DIR").filter(|dir| !dir.is_empty()).map(PathBuf::from);
        let state = resolve(&flag.or_else(from_env).unwrap_or_else(|| DEFAULT_STATE.into()))?;
        let (run, logs) = if resolve(DEFAULT_STATE.as_ref()).is_ok_and(|default| default == state) {
            (resolve("/run/coracle".as_ref())?, "/var/log/pods".into())
        } else {
            (state.join("run"), state.join("logs"))
        };
        let mut id = sha256_hex(state.as_os_str().as_encoded_bytes());
        id.truncate(8);
        Ok(Self { state, run, logs, id })
    }

    /// Creates the state folder, or checks that this version can read it.
    pub fn open_state(&self) -> Result<()> {
        if self.has_format()? {
            return Ok(());
        }
        files::create_dir_durable(&self.state)?;
        let marker = self.state.join("format");
        damage::load(&self.state, &marker, MAX_FORMAT_BYTES, "It is written again.", &format_number)?;
        // Two first commands may race to write the same bytes, and either may win. A node in use can do without.
        files::write_durable(&marker, format!("{FORMAT}\n").as_bytes())
            .or_else(|error| if marker.exists() || self.is_in_use() { Ok(()) } else { Err(error) })
    }

    /// False if the folder has never been used, or its format file is damaged. Fails if this version cannot read it.
    pub fn has_format(&self) -> Result<bool> {
        let marker = self.state.join("format");
        let found = damage::read(&marker, MAX_FORMAT_BYTES);
        let is_damaged = match &found {
            Ok(found) => found.as_deref().is_some_and(|bytes| format_number(bytes).is_err()),
            Err(error) => !damage::is_passing(error),
        };
        // In any other folder, a file of that name is somebody else's.
        if is_damaged && self.is_in_use() {
            return Ok(false);
        }
        match found.cannot("read", &marker)? {
            Some(found) if found.trim_ascii() != FORMAT.as_bytes() => Err(Error::new(format!(
                "state folder {} has format {:?}, and this version reads format {FORMAT}",
                self.state.display(),
                String::from_utf8_lossy(found.trim_ascii())
            ))
            .remedy("Run the version of coracle that wrote it, or choose another --state-dir.")),
            found => Ok(found.is_some()),
        }
    }

    fn is_in_use(&self) -> bool {
        ["lock", "images/records"].iter().any(|name| self.state.join(name).exists())
    }

    pub fn agent_socket(&self) -> PathBuf {
        self.run.join("agent.sock")
    }
}

/// Every format, later ones too, is a whole number.
fn format_number(bytes: &[u8]) -> Result<u64> {
    String::from_utf8_lossy(bytes.trim_ascii()).parse().map_err(|_| Error::new("it is not a number"))
}

/// The canonical form of a path whose last parts may not exist yet.
fn resolve(path: &Path) -> Result<PathBuf> {
    let absolute = std::path::absolute(path).cannot("resolve", path)?;
    let resolved = absolute.ancestors().find_map(|known| {
        let mut real = known.canonicalize().ok()?;
        for part in absolute.strip_prefix(known).ok()? {
            if part == ".." { _ = real.pop() } else { real.push(part) }
        }
        Some(real)
    });
    Ok(resolved.unwrap_or(absolute))
}

/// Fails, in words that say what to do, unless this process runs as root.
pub fn require_root(to: &str) -> Result<()> {
    if rustix::process::geteuid().is_root() {
        return Ok(());
    }
    Err(Error::new(format!("root is needed to {to}")).remedy("Run the same command with sudo."))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_folder_has_one_id_however_it_is_spelt() {
        let dir = tempfile::tempdir().unwrap();
        std::os::unix::fs::symlink(".", dir.path().join("link")).unwrap();
        let before = Dirs::locate(Some(dir.path().join("link/new/../state/"))).unwrap();
        before.open_state().unwrap();
        assert_eq!(Dirs::locate(Some(dir.path().join("state"))).unwrap().id, before.id);
    }

    #[test]
    fn another_format_is_refused_untouched() {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join("format"), "2\n").unwrap();
        let error = Dirs::locate(Some(dir.path().into())).unwrap().open_state().unwrap_err();
        assert!(error.to_string().contains("has format \"2\""), "{error}");
        assert_eq!(std::fs::read(dir.path().join("format")).unwrap(), b"2\n");
    }

    #[test]
    fn a_format_that_is_no_number_is_damage_only_in_a_folder_that_a_node_has_used() {
        let dir = tempfile::tempdir().unwrap();
        let dirs = Dirs::locate(Some(dir.path().into())).unwrap();
        std::fs::write(dir.path().join("format"), "A4").unwrap();
        assert!(dirs.open_state().is_err());
        assert_eq!(files::list(dir.path()).unwrap(), ["format"]);
        std::fs::write(dir.path().join("lock"), "").unwrap();
        dirs.open_state().unwrap();
        assert_eq!(dirs.has_format(), Ok(true));
    }
}
