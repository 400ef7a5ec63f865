//! Lets the pods that want one image share one pull, which lasts as long as any of them still waits.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, Weak};

use smol::lock::OnceCell;

use super::credentials::Login;
use super::job::Job;
use super::record::Record;
use super::{Inner, PullError, Reference};
use crate::sys::{Result, lock, pool};

#[derive(Default)]
pub struct Pulls(Mutex<Vec<Weak<Pull>>>);

/// Held only by those who wait. The thread holds the job and the outcome.
pub struct Pull {
    name: Reference,
    logins: Vec<Login>,
    job: Arc<Job>,
    outcome: Arc<OnceCell<Result<Record, PullError>>>,
}

impl Pull {
    pub async fn outcome(&self) -> Result<Record, PullError> {
        self.outcome.wait().await.clone()
    }

    pub fn is_answered(&self) -> bool {
        self.job.is_answered.load(Ordering::Relaxed)
    }
}

impl Drop for Pull {
    fn drop(&mut self) {
        self.job.cancel();
    }
}

/// Each pull has a thread, so that checking one tag never queues behind another image's download.
pub fn join(images: &Arc<Inner>, name: &Reference, logins: Vec<Login>) -> Result<Arc<Pull>> {
    let mut pulls = lock(&images.pulls.0);
    pulls.retain(|pull| pull.strong_count() > 0);
    let mut running = pulls.iter().filter_map(Weak::upgrade).filter(|pull| !pull.outcome.is_initialized());
    if let Some(pull) = running.find(|pull| pull.name == *name && pull.logins == logins) {
        return Ok(pull);
    }
    let (job, outcome) = (Arc::new(Job::new(images.limits.clone(), Box::new(|_| {}))), Arc::new(OnceCell::new()));
    let pull =
        Arc::new(Pull { name: name.clone(), logins: logins.clone(), job: job.clone(), outcome: outcome.clone() });
    let (images, name) = (images.clone(), name.clone());
    pool::spawn_thread("pull", Box::new(move || _ = outcome.set_blocking(images.pull(&name, &logins, &job))))?;
    pulls.push(Arc::downgrade(&pull));
    Ok(pull)
}
