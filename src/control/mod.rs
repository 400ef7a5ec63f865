//! Controllers, which make what is match what was asked for, and the predicates that say where pods belong.
//!
//! They know the `Api` and nothing of the node, so the same code runs embedded and against a cluster.

mod cache;
pub mod claims;
mod collector;
mod cronjob;
pub mod daemonset;
mod deployment;
pub mod endpoints;
mod job;
pub mod leader;
pub mod namespaces;
pub mod placement;
mod queue;
mod replicaset;
pub mod scheduler;
#[cfg(test)]
mod simulations;
#[cfg(test)]
mod testing;
mod workload;

use std::rc::Rc;

pub use cache::{Cache, Caches, key};
#[cfg(any(test, fuzzing))]
pub use cronjob::fuzz;
pub use queue::Queue;
pub use workload::{editor, ranked};

use crate::api::Api;
use crate::api::events::Recorder;
use crate::sys::task::{self, Boxed, Task};

#[derive(Clone)]
pub struct Context {
    pub api: Rc<dyn Api>,
    pub caches: Caches,
    pub events: Recorder,
    pub editor: Option<Rc<dyn editor::Editor>>,
}

impl Context {
    pub fn new(api: Rc<dyn Api>, events: Recorder) -> Self {
        Self { caches: Caches::new(api.clone()), api, events, editor: None }
    }
}

type Controller = fn(Context) -> Boxed<'static, ()>;

const EMBEDDED: &[Controller] = &[
    // One line each: |context| Box::pin(name::run(context)),
    |context| Box::pin(collector::run(context)),
    |context| Box::pin(replicaset::run(context)),
    |context| Box::pin(deployment::run(context)),
    |context| Box::pin(endpoints::run(context)),
    |context| Box::pin(daemonset::run(context)),
    |context| Box::pin(job::run(context)),
    |context| Box::pin(cronjob::run(context)),
];

/// Starts every controller of a standalone node. Dropping the tasks stops them.
pub fn start_embedded(context: Context) -> Vec<Task> {
    EMBEDDED.iter().map(|run| task::spawn(run(context.clone()))).collect()
}
