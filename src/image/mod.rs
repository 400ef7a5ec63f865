//! Images: their names, the registry client, unpacking, and the store of layers.

mod reference;

use std::fmt;
use std::path::{Path, PathBuf};

pub use reference::Reference;

use crate::sys::dirs::Dirs;
use crate::sys::{Error, Result};

/// The image name that means the machine's own programs.
pub const HOST: &str = "host";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Image {
    /// The digest of its configuration.
    pub id: String,
    /// What a container's status gives as `imageID`.
    pub digest_ref: String,
    pub name: String,
    /// Bytes on disk, unpacked.
    pub size: u64,
    /// Lowest first.
    pub layers: Vec<PathBuf>,
    pub config: ImageConfig,
    pub host: bool,
    /// For `image: host`, the machine's directories that go under the writable layer.
    pub host_dirs: Vec<PathBuf>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ImageConfig {
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    /// `NAME=value`.
    pub env: Vec<String>,
    pub working_dir: String,
    pub user: String,
    pub stop_signal: String,
    pub volumes: Vec<String>,
}

#[derive(Clone, Debug, Default)]
pub struct RegistrySettings {}

impl RegistrySettings {
    /// From `--registries FILE`, or the default file if there is one.
    pub fn load(_file: Option<&Path>) -> Result<Self> {
        Ok(Self {})
    }
}

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Credentials {}

impl Credentials {
    /// Adds a `.dockerconfigjson` or a `.dockercfg`.
    pub fn add_docker_config(&mut self, _bytes: &[u8]) -> Result<()> {
        Ok(())
    }
}

#[derive(Clone, Debug)]
pub struct PullError(Error);

impl PullError {
    pub fn is_unreachable(&self) -> bool {
        false
    }
}

impl fmt::Display for PullError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(out)
    }
}

#[derive(Clone)]
pub struct Images {}

impl Images {
    pub fn open(_dirs: &Dirs, _settings: RegistrySettings) -> Result<Self> {
        Ok(Self {})
    }

    pub fn find(&self, _reference: &Reference) -> Result<Option<Image>> {
        Ok(None)
    }

    pub fn host(&self) -> Result<Image> {
        Err(Error::new("the image store is not built yet"))
    }

    pub fn list(&self) -> Result<Vec<Image>> {
        Ok(Vec::new())
    }

    pub async fn pull(&self, _reference: &Reference, _credentials: &Credentials) -> Result<Image, PullError> {
        self.host().map_err(PullError)
    }

    pub fn usable_offline(&self, _image: &Image, _credentials: &Credentials) -> bool {
        false
    }

    pub fn hold(&self, _image: &Image, _holder: &str) -> Result<()> {
        Ok(())
    }

    pub fn release(&self, _holder: &str) -> Result<()> {
        Ok(())
    }
}
