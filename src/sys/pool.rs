//! Runs blocking work off the executor, on small-stack threads that exist only while there is work.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::{Context, Error, Result};

/// Address space, not memory: only the pages that a thread touches count.
const STACK_BYTES: usize = if cfg!(debug_assertions) { 2 << 20 } else { 512 << 10 };

/// For file-system, mount, cgroup and netlink work. Nothing that waits on the network belongs here.
pub static DISK: Pool = Pool::new("disk", 4);

/// A named thread with a small stack.
pub fn thread(name: &str) -> std::thread::Builder {
    std::thread::Builder::new().name(name.to_owned()).stack_size(STACK_BYTES)
}

pub fn spawn_thread(name: &str, work: Box<dyn FnOnce() + Send>) -> Result<std::thread::JoinHandle<()>> {
    #[cfg(test)]
    let work = super::heap::testing::inherit(work);
    thread(name).spawn(work).context(|| format!("cannot start the {name} thread"))
}

/// A panic aborts, so only a failed test can have poisoned the mutex.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

type Job = Box<dyn FnOnce() + Send>;

/// Each caller waits for its own job, so the queue is never longer than the number of tasks.
pub struct Pool {
    name: &'static str,
    max_threads: usize,
    state: Mutex<State>,
}

struct State {
    jobs: VecDeque<Job>,
    threads: usize,
}

impl Pool {
    pub const fn new(name: &'static str, max_threads: usize) -> Self {
        Self { name, max_threads, state: Mutex::new(State { jobs: VecDeque::new(), threads: 0 }) }
    }

    /// Dropping the future does not cancel the work.
    pub async fn run<T: Send + 'static>(&'static self, work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
        let (done, result) = async_channel::bounded(1);
        self.submit(Box::new(move || drop(done.try_send(work()))))?;
        result.recv().await.unwrap_or_else(|_| Err(Error::new("a worker thread ended without an answer")))
    }

    fn submit(&'static self, job: Job) -> Result<()> {
        let mut state = lock(&self.state);
        if state.threads < self.max_threads {
            match spawn_thread(self.name, Box::new(|| self.drain())) {
                Ok(_) => state.threads += 1,
                Err(error) if state.threads == 0 => return Err(error),
                Err(_) => {}
            }
        }
        state.jobs.push_back(job);
        Ok(())
    }

    fn drain(&self) {
        loop {
            let mut state = lock(&self.state);
            let Some(job) = state.jobs.pop_front() else {
                state.threads -= 1;
                return;
            };
            drop(state);
            job();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn more_jobs_than_threads_all_finish() {
        static POOL: Pool = Pool::new("test", 2);
        let executor = smol::LocalExecutor::new();
        let tasks: Vec<_> = (0..50).map(|n| executor.spawn(POOL.run(move || Ok(n * 2)))).collect();
        for (n, task) in tasks.into_iter().enumerate() {
            assert_eq!(smol::future::block_on(executor.run(task)), Ok(n * 2));
        }
    }
}
