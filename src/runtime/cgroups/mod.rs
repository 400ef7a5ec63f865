//! The node's cgroups.

use super::Resources;
use crate::sys::{Error, Result};

#[derive(Clone, Debug)]
pub struct Cgroups;

/// A figure is `None` where the kernel does not count it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub cpu_nanos: Option<u64>,
    pub memory_bytes: Option<u64>,
    pub working_set_bytes: Option<u64>,
    pub rss_bytes: Option<u64>,
    pub pids: Option<u64>,
}

impl Cgroups {
    pub fn open(_parent: &str, _id: &str) -> Result<Self> {
        Ok(Self)
    }
    pub fn apply(&self, _name: &str, _resources: &Resources) -> Result<Vec<String>> {
        Err(Error::new("cgroups are not built yet"))
    }
    pub fn remove(&self, _name: &str) -> Result<()> {
        Err(Error::new("cgroups are not built yet"))
    }
    pub fn usage(&self, _name: &str) -> Usage {
        Usage::default()
    }
}
