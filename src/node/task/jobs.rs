//! The work that a pod's task has under way. The task polls it itself, so a cancelled job can never answer.

use std::task::Poll;

use super::Message;
use crate::sys::task::Boxed;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Job {
    /// A preparation, hook or probe of the container with this index.
    Container(usize),
    /// Runs to its end, and the tear-down waits for it.
    Errand,
    Upkeep,
    Successor,
}

#[derive(Default)]
pub struct Jobs(Vec<(Job, Boxed<'static, Message>)>);

impl Jobs {
    pub fn start(&mut self, job: Job, work: impl Future<Output = Message> + 'static) {
        self.0.push((job, Box::pin(work)));
    }

    pub fn cancel(&mut self, job: Job) {
        self.0.retain(|(other, _)| *other != job);
    }

    pub fn any(&self, job: Job) -> bool {
        self.0.iter().any(|(other, _)| *other == job)
    }

    /// The answer of the oldest job that has one.
    pub async fn next(&mut self) -> Message {
        std::future::poll_fn(|context| {
            let done = self.0.iter_mut().enumerate().find_map(|(at, (_, work))| match work.as_mut().poll(context) {
                Poll::Ready(message) => Some((at, message)),
                Poll::Pending => None,
            });
            done.map_or(Poll::Pending, |(at, message)| {
                drop(self.0.remove(at));
                Poll::Ready(message)
            })
        })
        .await
    }
}
