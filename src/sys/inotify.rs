//! Waits for changes to files and directories, on the executor.

use std::ffi::{OsStr, OsString};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::inotify::{self, CreateFlags};
pub use rustix::fs::inotify::{ReadFlags, WatchFlags};
use rustix::io::Errno;
use smol::Async;

use super::{Context, Error, Result};

/// Bounds one batch, so that a busy writer cannot hold the executor.
const MAX_EVENTS: usize = 1024;

/// Names one watched inode. Watching the same inode again gives the same value and replaces its flags.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Watch(i32);

#[derive(Debug)]
pub struct Event {
    /// `QUEUE_OVERFLOW` means that events were lost, and `IGNORED` that the watch has ended.
    pub flags: ReadFlags,
    /// The entry of a watched directory. Empty if the event is about the watched inode itself.
    pub name: OsString,
}

pub struct Inotify(Async<OwnedFd>);

impl Inotify {
    pub fn new() -> Result<Self> {
        let fd = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)
            .map_err(|errno| with_limit(errno, Errno::MFILE, "max_user_instances"));
        fd.and_then(|fd| Ok(Self(Async::new_nonblocking(fd)?))).context(|| "cannot start watching files")
    }

    pub fn watch(&self, path: &Path, flags: WatchFlags) -> Result<Watch> {
        let added = inotify::add_watch(&self.0, path, flags);
        added.map(Watch).map_err(|errno| with_limit(errno, Errno::NOSPC, "max_user_watches")).cannot("watch", path)
    }

    /// The watch may have ended already.
    pub fn unwatch(&self, watch: Watch) {
        let _ = inotify::remove_watch(&self.0, watch.0);
    }

    /// Waits for at least one event. Dropping the future loses none.
    pub async fn next(&self) -> Result<Vec<Event>> {
        loop {
            let events = self.pending()?;
            if !events.is_empty() {
                return Ok(events);
            }
            self.0.readable().await?;
        }
    }

    /// The events that have happened already, oldest first.
    pub fn pending(&self) -> Result<Vec<Event>> {
        let mut buffer = [MaybeUninit::uninit(); 2048];
        let mut reader = inotify::Reader::new(&self.0, &mut buffer);
        let mut events = Vec::new();
        while events.len() < MAX_EVENTS || !reader.is_buffer_empty() {
            match reader.next() {
                Ok(event) => events.push(Event {
                    flags: event.events(),
                    name: event.file_name().map(|name| OsStr::from_bytes(name.to_bytes()).into()).unwrap_or_default(),
                }),
                Err(Errno::AGAIN) => break,
                Err(Errno::INTR) => {}
                Err(errno) => return Err(Error::from(errno).during("cannot read file events")),
            }
        }
        Ok(events)
    }
}

fn with_limit(errno: Errno, exhausted: Errno, sysctl: &str) -> Error {
    let error = Error::from(errno);
    if errno == exhausted { error.remedy(format!("Raise the sysctl fs.inotify.{sysctl}.")) } else { error }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::task::block_on;

    #[test]
    fn reports_entries_in_order_and_the_end_of_a_watch() {
        let dir = tempfile::tempdir().unwrap();
        let inotify = Inotify::new().unwrap();
        let watch = inotify.watch(dir.path(), WatchFlags::CLOSE_WRITE | WatchFlags::DELETE).unwrap();
        assert!(inotify.pending().unwrap().is_empty());

        std::fs::write(dir.path().join("a"), "x").unwrap();
        std::fs::remove_file(dir.path().join("a")).unwrap();
        inotify.unwatch(watch);
        let events = block_on(inotify.next()).unwrap();
        let seen: Vec<_> = events.iter().map(|event| (event.flags, event.name.to_str().unwrap())).collect();
        assert_eq!(seen, [(ReadFlags::CLOSE_WRITE, "a"), (ReadFlags::DELETE, "a"), (ReadFlags::IGNORED, "")]);
    }
}
