//! The `file` source: a manifest file, or a folder of them.

mod ledger;
mod scan;
#[cfg(test)]
mod tests;

use std::ffi::OsString;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::{Arc, Mutex};

use smol::future::FutureExt;

use self::ledger::Entry;
use self::scan::{Scanner, UNREADABLE, UNSUPPORTED_KIND};
use super::last_good::LastGood;
use super::static_pod::{Item, REPEATED_KEY};
use super::{Op, Source};
use crate::api::events::Subject;
use crate::model::Object;
use crate::sys::clock::{Uptime, sleep_until};
use crate::sys::dirs::Dirs;
use crate::sys::inotify::{Inotify, ReadFlags};
use crate::sys::pool::Pool;
use crate::sys::tick::next_tick;
use crate::sys::watches::Watches;
use crate::sys::{Error, lock};

/// The most entries that a folder may have.
const MAX_FILES: usize = 4096;

/// Its own thread, so that an edit never queues behind an unpacking, and a hung mount stalls nothing else.
static READER: Pool = Pool::new("manifests", 1);

pub struct Folder {
    /// A folder or a single file. It need not exist yet.
    pub path: PathBuf,
    pub node_name: String,
    /// Whether there is a store for kinds other than Pods, ConfigMaps and Secrets.
    pub has_store: bool,
    /// Gets all of the folder's objects but Pods when they change, before the pods that came with them are sent.
    pub on_objects: Box<dyn Fn(FolderObjects)>,
}

/// `None` if the folder has never been listed, and so may hold anything.
pub type FolderObjects = Option<Rc<[Object]>>;

struct Warning {
    /// `None` for the node.
    subject: Option<Subject>,
    reason: &'static str,
    message: String,
}

impl Warning {
    /// About the first pod among these, or else the node.
    fn about(entries: &[Entry], reason: &'static str, message: String) -> Self {
        let subject = entries.iter().find_map(|entry| match &entry.item {
            Item::Pod(pod) => Some(Subject::pod(pod)),
            Item::Object(_) => None,
        });
        Self { subject, reason, message }
    }

    fn slow(error: &Error) -> Self {
        Self::about(&[], "ManifestsUnwatched", format!("changes to manifests may take 20 s to act: {error}"))
    }

    fn unrecorded(error: &Error) -> Self {
        Self::about(
            &[],
            super::last_good::UNRECORDED,
            format!("last good manifests may not outlast a restart: {error}"),
        )
    }
}

/// Follows the folder until the task is dropped.
pub async fn run(folder: Folder, dirs: Dirs, source: Source) {
    let inotify = Inotify::new().map(Arc::new);
    let watches = inotify.clone().ok().map(Watches::new);
    let scanner = Scanner::new(&folder, Some(LastGood::new(&dirs, source.name)), watches);
    let mut reader = Reader::new(folder, scanner, source);
    let mut inotify = inotify.inspect_err(|error| reader.warn(Warning::slow(error))).ok();
    let mut touched = Vec::new();
    loop {
        let again = reader.read(touched).await;
        let timer = async {
            sleep_until(again).or(async { _ = next_tick().await }).await;
            Ok(Vec::new())
        };
        touched = changes(inotify.as_deref()).or(timer).await.unwrap_or_else(|error| {
            reader.warn(Warning::slow(&error));
            inotify = None;
            Vec::new()
        });
    }
}

/// Reads the folder one time, with no last good versions. False if anything was wrong, which events then tell.
pub async fn once(folder: Folder, source: Source) -> bool {
    let scanner = Scanner::new(&folder, None, None);
    let mut reader = Reader::new(folder, scanner, source);
    reader.read(Vec::new()).await;
    let busy = std::mem::take(&mut lock(&reader.scanner).busy);
    for path in busy {
        reader.warn(Warning::about(&[], UNREADABLE, format!("{} is still being written", path.display())));
    }
    reader.all_well
}

/// Waits for file events, and gives the names that they tell of.
async fn changes(inotify: Option<&Inotify>) -> Result<Vec<OsString>, Error> {
    let Some(inotify) = inotify else { return std::future::pending().await };
    loop {
        let mut events = inotify.next().await?;
        // Our own removal of a watch is no change.
        events.retain(|event| event.flags != ReadFlags::IGNORED);
        if !events.is_empty() {
            return Ok(events.into_iter().map(|event| event.name).collect());
        }
    }
}

struct Reader {
    folder: Folder,
    source: Source,
    scanner: Arc<Mutex<Scanner>>,
    /// As `on_objects` last got them.
    objects: Option<Vec<Arc<Object>>>,
    all_well: bool,
}

impl Reader {
    fn new(folder: Folder, scanner: Scanner, source: Source) -> Self {
        Self { folder, source, scanner: Arc::new(Mutex::new(scanner)), objects: None, all_well: true }
    }

    /// Sends what has changed, and says when to read again even if nothing happens.
    async fn read(&mut self, touched: Vec<OsString>) -> Option<Uptime> {
        let scanner = self.scanner.clone();
        let decision = READER.run(move || Ok(lock(&scanner).scan(&touched, Uptime::now()))).await;
        let decision = decision.map_err(|error| self.warn(Warning::about(&[], UNREADABLE, error.to_string()))).ok()?;
        decision.warnings.into_iter().for_each(|warning| self.warn(warning));
        if let Some(items) = decision.items {
            self.send(items).await;
        }
        decision.again
    }

    async fn send(&mut self, items: Vec<Item>) {
        let (mut pods, mut objects) = (Vec::new(), Vec::new());
        for item in items {
            match item {
                Item::Pod(pod) => pods.push(pod),
                Item::Object(object) => objects.push(object),
            }
        }
        let known = (!lock(&self.scanner).is_unknown).then_some(objects);
        if known.is_none() || known != self.objects {
            (self.folder.on_objects)(
                known.as_ref().map(|all| all.iter().map(|object| Object::clone(object)).collect()),
            );
        }
        self.objects = known;
        self.source.send(Op::Set, pods).await;
        for entry in lock(&self.scanner).ledger.files.iter_mut().flat_map(|file| &mut file.entries) {
            if let Item::Pod(pod) = &mut entry.item {
                self.source.share(pod);
            }
        }
    }

    fn warn(&mut self, warning: Warning) {
        self.all_well &= [UNSUPPORTED_KIND, REPEATED_KEY].contains(&warning.reason);
        let subject = warning.subject.unwrap_or_else(|| Subject::node(&self.folder.node_name));
        self.source.shared.events.warning(&subject, warning.reason, warning.message);
    }
}
