//! Where a node keeps things, and the format version of its state folder.

use std::path::{Path, PathBuf};

use super::{Context, Error, Result, files, sha256_hex};

const DEFAULT_STATE: &str = "/var/lib/coracle";
const FORMAT: &str = "1";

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
        // Two first commands may race to write the same bytes, and either may win.
        let marker = self.state.join("format");
        files::write_durable(&marker, format!("{FORMAT}\n").as_bytes())
            .or_else(|error| if marker.exists() { Ok(()) } else { Err(error) })
    }

    /// False for a folder that has never been used. Fails for one that this version cannot read.
    pub fn has_format(&self) -> Result<bool> {
        match files::read(&self.state.join("format"), 64)? {
            Some(found) if found.trim_ascii() != FORMAT.as_bytes() => Err(Error::new(format!(
                "state folder {} has format {:?}, and this version reads format {FORMAT}",
                self.state.display(),
                String::from_utf8_lossy(found.trim_ascii())
            ))
            .remedy("Run the version of coracle that wrote it, or choose another --state-dir.")),
            found => Ok(found.is_some()),
        }
    }

    pub fn agent_socket(&self) -> PathBuf {
        self.run.join("agent.sock")
    }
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
}
