//! The agent's side of the keeper.

use std::fs::File;

use smol::Async;

use super::{Cgroups, ContainerSpec, ExecSpec, Exit, Record};
use crate::sys::dirs::Dirs;
use crate::sys::{Error, Result};

fn unbuilt<T>() -> Result<T> {
    Err(Error::new("the keeper is not built yet"))
}

#[derive(Clone)]
pub struct Keeper(std::rc::Rc<()>);

impl Keeper {
    pub async fn connect(_dirs: &Dirs, _cgroups: &Cgroups) -> Result<Self> {
        unbuilt()
    }
    pub async fn list(&self) -> Result<Vec<Record>> {
        unbuilt()
    }
    pub async fn start(&self, _spec: &ContainerSpec) -> Result<Record> {
        unbuilt()
    }
    pub async fn wait(&self, _id: &str) -> Result<Exit> {
        unbuilt()
    }
    pub async fn signal(&self, _id: &str, _signal: i32) -> Result<()> {
        unbuilt()
    }
    pub async fn forget(&self, _id: &str) -> Result<()> {
        unbuilt()
    }
    pub async fn release_pod(&self, _key: &str) -> Result<()> {
        unbuilt()
    }
    pub async fn exec(&self, _id: &str, _spec: &ExecSpec) -> Result<Session> {
        unbuilt()
    }
    pub async fn attach(&self, _id: &str, _stdin: bool) -> Result<Session> {
        unbuilt()
    }
    pub async fn shutdown(&self) -> Result<()> {
        unbuilt()
    }
}

/// A process's streams, to be taken with `Option::take`. Dropping `stdin` closes it. With a terminal there is no
/// `stderr`.
pub struct Session {
    pub stdin: Option<Async<File>>,
    pub stdout: Option<Async<File>>,
    pub stderr: Option<Async<File>>,
}

impl Session {
    pub fn resize(&self, _columns: u16, _rows: u16) {}
    pub async fn wait(&self) -> Result<i32> {
        unbuilt()
    }
}
