//! One pull or import under way: its limits, its progress, and the means to cancel it from another thread.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_channel::{Receiver, Sender};

use crate::sys::{Error, Result, lock};

/// Fixed in the product. Tests shrink them, and replace the passing of time.
#[derive(Clone)]
pub struct Limits {
    /// In one layer.
    pub entries: u64,
    /// Of one layer or archive, uncompressed.
    pub expanded_bytes: u64,
    /// Left free on the disk, or a twentieth of the disk if that is less.
    pub reserve_bytes: u64,
    /// Set when that stops a job.
    pub lacked_room: Arc<AtomicBool>,
    pub read_timeout: Duration,
    pub wait: Arc<dyn Fn(Duration) -> Duration + Send + Sync>,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            entries: 2_000_000,
            expanded_bytes: 64 << 30,
            reserve_bytes: 128 << 20,
            lacked_room: Arc::default(),
            read_timeout: Duration::from_secs(30),
            wait: Arc::new(|span| span),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Reading,
    Downloading,
    Unpacking,
}

#[derive(Clone, Copy, Debug)]
pub struct Progress {
    pub stage: Stage,
    /// From 1, or 0 before the layers are known.
    pub layer: usize,
    pub layers: usize,
    pub done: u64,
    /// 0 if it is not known.
    pub total: u64,
}

pub type Report = Box<dyn Fn(Progress) + Send + Sync>;

pub struct Job {
    pub limits: Limits,
    report: Report,
    layer: Mutex<(usize, usize)>,
    /// Closed to cancel.
    alive: (Sender<()>, Receiver<()>),
    agents: Mutex<Vec<ureq::Agent>>,
    /// A registry has said what the name of a stored image stands for now.
    pub is_answered: AtomicBool,
}

impl Job {
    pub fn new(limits: Limits, report: Report) -> Self {
        let (layer, agents, is_answered) = Default::default();
        Self { limits, report, layer, alive: async_channel::bounded(1), agents, is_answered }
    }

    pub fn cancel(&self) {
        self.alive.0.close();
        lock(&self.agents).drain(..).for_each(ureq::Agent::shutdown);
    }

    pub fn check(&self) -> Result<()> {
        if self.alive.0.is_closed() { Err(Error::new("it was cancelled")) } else { Ok(()) }
    }

    /// Makes cancelling abort this agent's requests.
    pub fn adopt(&self, agent: &ureq::Agent) -> Result<()> {
        lock(&self.agents).push(agent.clone());
        self.check()
    }

    /// Blocks until `work` is done or the job is cancelled.
    pub fn block_on(&self, work: crate::sys::task::Boxed<'_, ()>) -> Result<()> {
        smol::future::block_on(smol::future::or(work, async { _ = self.alive.1.recv().await }));
        self.check()
    }

    pub fn sleep(&self, span: Duration) -> Result<()> {
        self.block_on(Box::pin(async move { _ = smol::Timer::after(span).await }))
    }

    /// Waits before asking a registry again.
    pub fn back_off(&self, span: Duration) -> Result<()> {
        self.sleep((self.limits.wait)(span))
    }

    pub fn begin_layer(&self, layer: usize, layers: usize) {
        *lock(&self.layer) = (layer, layers);
    }

    pub fn report(&self, stage: Stage, done: u64, total: u64) {
        let (layer, layers) = *lock(&self.layer);
        (self.report)(Progress { stage, layer, layers, done, total });
    }
}
