//! A pod's shared namespaces.

use std::path::Path;

use super::{Sandbox, SandboxSpec};
use crate::sys::{Error, Result};

pub fn create(_spec: &SandboxSpec) -> Result<Sandbox> {
    Err(Error::new("sandboxes are not built yet"))
}
pub fn destroy(dir: &Path) -> Result<()> {
    crate::sys::mount::remove_tree(dir)
}
