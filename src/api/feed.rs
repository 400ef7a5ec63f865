//! Follows a collection for as long as it is polled: a list, then watches, and a list again after any break.

use std::rc::Rc;
use std::time::Duration;

use super::{Address, Api, Change, Failure, Reply, Retry, Selector, Watch};
use crate::model::Object;
use crate::sys::clock::Uptime;

/// In memory, by `Object::weight`.
pub(super) const MAX_LIST_BYTES: usize = 40 << 20;
const MAX_PAGES: usize = 10_000;
/// A watch that ends sooner has failed, whatever it delivered.
const SOUND_WATCH: Duration = Duration::from_secs(1);

pub enum Update {
    /// Everything that exists. A list that broke off is never passed on.
    Listed(Vec<Object>),
    Put(Object),
    Deleted(Object),
}

enum State {
    Unlisted,
    Current { version: String },
    Watching { version: String, watch: Watch, since: Uptime },
}

/// Every page of one list.
pub async fn list_all(api: &dyn Api, at: &Address, selector: &Selector) -> Reply<Vec<Object>> {
    Ok(list(api, at, selector, MAX_LIST_BYTES).await?.0)
}

async fn list(api: &dyn Api, at: &Address, selector: &Selector, max_bytes: usize) -> Reply<(Vec<Object>, String)> {
    let (mut objects, mut next, mut bytes) = (Vec::new(), String::new(), 0);
    for _ in 0..MAX_PAGES {
        let mut page = api.list_within(at, selector, &next, max_bytes - bytes).await?;
        bytes += page.items.iter().map(Object::weight).sum::<usize>();
        objects.append(&mut page.items);
        // The store gives all that it has in one page, and has limits of its own.
        if page.next.is_empty() {
            return Ok((objects, page.version));
        } else if bytes > max_bytes {
            break;
        }
        next = page.next;
    }
    Err(Failure::new(0, format!("the list exceeds the limit of {max_bytes} bytes or {MAX_PAGES} pages")))
}

pub struct Feed {
    api: Rc<dyn Api>,
    at: Address,
    selector: Selector,
    max_bytes: usize,
    state: State,
    retry: Retry,
    /// Kept here, so that dropping `next` does not cut a back-off short.
    resume: Option<Uptime>,
}

impl Feed {
    pub fn new(api: Rc<dyn Api>, at: Address, selector: Selector) -> Self {
        Self {
            api,
            at,
            selector,
            max_bytes: MAX_LIST_BYTES,
            state: State::Unlisted,
            retry: Retry::default(),
            resume: None,
        }
    }

    /// With another limit on the size of a list.
    pub fn up_to(self, max_bytes: usize) -> Self {
        Self { max_bytes, ..self }
    }

    /// Outlasts every failure. Dropping the future loses no update.
    pub async fn next(&mut self) -> Update {
        loop {
            if let Some(resume) = self.resume {
                resume.timer().await;
                self.resume = None;
            }
            match self.step().await {
                Ok(Some(update)) => return update,
                Ok(None) => {}
                Err(failure) => self.fall_back(failure),
            }
        }
    }

    async fn step(&mut self) -> Reply<Option<Update>> {
        match &mut self.state {
            State::Unlisted => {
                let (objects, version) = list(&*self.api, &self.at, &self.selector, self.max_bytes).await?;
                self.state = State::Current { version };
                return Ok(Some(Update::Listed(objects)));
            }
            State::Current { version } => {
                let watch = self.api.watch(&self.at, &self.selector, version)?;
                self.state = State::Watching { version: std::mem::take(version), watch, since: Uptime::now() };
            }
            State::Watching { version, watch, since } => {
                let change = watch.next().await;
                let sound = Uptime::now().since(*since) >= SOUND_WATCH;
                if sound && change.is_ok() {
                    self.retry.succeeded(&format!("follow {}", self.at));
                }
                match change? {
                    Some(Change::Bookmark(reached)) => *version = reached,
                    Some(Change::Put(object)) => {
                        version.clone_from(&object.metadata.resource_version);
                        return Ok(Some(Update::Put(object)));
                    }
                    Some(Change::Deleted(object)) => {
                        version.clone_from(&object.metadata.resource_version);
                        return Ok(Some(Update::Deleted(object)));
                    }
                    None if sound => self.state = State::Current { version: std::mem::take(version) },
                    None => return Err(Failure::new(0, "the server ended the watch at once")),
                }
            }
        }
        Ok(None)
    }

    fn fall_back(&mut self, failure: Failure) {
        // A server that is only busy is spared a list. After any other break it may have been restored
        // from a backup, and would then accept a watch from a version it has not reached, and say nothing.
        self.state = match std::mem::replace(&mut self.state, State::Unlisted) {
            State::Watching { version, .. } if failure.code == Failure::TOO_MANY_REQUESTS => State::Current { version },
            _ => State::Unlisted,
        };
        self.resume = Some(Uptime::now() + self.retry.failed(&format!("follow {}", self.at), &failure));
    }
}
