//! Reads a container's log as its owner wrote it, across rotations, and follows it.

use std::collections::VecDeque;
use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use smol::future::or;

use crate::sys::clock::Timestamp;
use crate::sys::inotify::{Inotify, WatchFlags};
use crate::sys::pool::DISK;
use crate::sys::task::Boxed;
use crate::sys::{Context, Result};

const BLOCK_BYTES: usize = 32 << 10;
/// The writer's records are far shorter, so a longer one is damage.
const MAX_RECORD_BYTES: usize = 256 << 10;
/// Bounds the descriptors that one reader holds.
const MAX_FILES: u32 = 64;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LogOptions {
    pub follow: bool,
    /// Counts records, as the kubelet does, so a very long line counts more than once.
    pub tail_lines: Option<u64>,
    pub limit_bytes: Option<u64>,
    pub since: Option<Timestamp>,
    pub timestamps: bool,
}

pub struct Reader {
    /// `None` once the log has ended, and while a disk thread has it.
    cursor: Option<Cursor>,
    /// Completes when the writer is done. `None` from then on, and when not following.
    finished: Option<Boxed<'static, ()>>,
    changes: Option<Inotify>,
}

impl Reader {
    /// A missing log reads as empty. `finished` matters only with `follow`.
    pub async fn open(path: &Path, options: LogOptions, finished: Boxed<'static, ()>) -> Result<Self> {
        let finished = options.follow.then_some(finished);
        let changes = path.parent().filter(|_| options.follow).and_then(|dir| {
            let flags = WatchFlags::MODIFY | WatchFlags::CREATE | WatchFlags::MOVED_TO;
            let watching = Inotify::new().and_then(|inotify| inotify.watch(dir, flags).map(|_| inotify));
            watching.inspect_err(|error| log::warn!("checking a followed log each second: {error}")).ok()
        });
        let path = path.to_owned();
        let cursor = DISK.run(move || Cursor::open(path, options)).await?;
        Ok(Self { cursor: Some(cursor), finished, changes })
    }

    /// The next piece of text, or `None` at the end. Dropping the future ends the reader.
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>> {
        while let Some(mut cursor) = self.cursor.take() {
            let (cursor, text) = DISK.run(move || cursor.read().map(|text| (cursor, text))).await?;
            if cursor.decoder.options.limit_bytes == Some(0) {
                return Ok(text.filter(|text| !text.is_empty()));
            }
            if text.is_some() || self.wait_for_more().await? {
                self.cursor = Some(cursor);
            }
            if let Some(text) = text.filter(|text| !text.is_empty()) {
                return Ok(Some(text));
            }
        }
        Ok(None)
    }

    /// False if the log cannot have grown since it was last read.
    async fn wait_for_more(&mut self) -> Result<bool> {
        let Some(finished) = &mut self.finished else { return Ok(false) };
        let ended = async {
            finished.await;
            Ok(true)
        };
        let changed = async {
            match &self.changes {
                Some(changes) => drop(changes.next().await?),
                None => drop(smol::Timer::after(Duration::from_secs(1)).await),
            }
            Result::<_>::Ok(false)
        };
        if or(ended, changed).await? {
            self.finished = None;
        }
        Ok(true)
    }
}

/// A position in the log. Its files stay open, so renaming or removing them loses nothing.
struct Cursor {
    path: PathBuf,
    /// Oldest first. The first is being read.
    files: VecDeque<Part>,
    offset: u64,
    decoder: Decoder,
}

struct Part {
    file: File,
    inode: u64,
}

impl Cursor {
    fn open(path: PathBuf, options: LogOptions) -> Result<Self> {
        let tail_lines = options.tail_lines;
        let decoder = Decoder::new(options);
        let mut cursor = Self { path, files: VecDeque::new(), offset: 0, decoder };
        cursor.open_newer()?;
        if let Some(records) = tail_lines {
            cursor.seek_tail(records).cannot("read", &cursor.path)?;
        }
        Ok(cursor)
    }

    /// Adds the files that are newer than those held. A rotation only moves a file to a higher number, so
    /// counting upwards may meet a file twice, or a gap of one, but misses none.
    fn open_newer(&mut self) -> Result<()> {
        let (held, mut missing) = (self.files.len(), 0);
        for number in 0..MAX_FILES {
            let mut name = self.path.clone().into_os_string();
            if number > 0 {
                name.push(format!(".{number}"));
            }
            let part = match File::open(&name).and_then(|file| Ok(Part { inode: file.metadata()?.ino(), file })) {
                Err(error) if error.kind() == ErrorKind::NotFound && missing == 2 => break,
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    missing += 1;
                    continue;
                }
                opened => opened.cannot("open", name.as_ref())?,
            };
            missing = 0;
            match self.files.iter().position(|other| other.inode == part.inode) {
                Some(index) if index < held => break,
                Some(_) => {}
                None => self.files.insert(held, part),
            }
        }
        Ok(())
    }

    /// Moves to just after the line break that has `records` more behind it.
    fn seek_tail(&mut self, mut records: u64) -> std::io::Result<()> {
        let mut block = vec![0; BLOCK_BYTES];
        for index in (0..self.files.len()).rev() {
            let file = &self.files[index].file;
            let mut end = file.metadata()?.len();
            while end > 0 {
                let block = &mut block[..usize::try_from(end).map_or(BLOCK_BYTES, |end| end.min(BLOCK_BYTES))];
                end -= block.len() as u64;
                file.read_exact_at(block, end)?;
                for (at, _) in block.iter().enumerate().rev().filter(|(_, byte)| **byte == b'\n') {
                    if records == 0 {
                        self.offset = end + at as u64 + 1;
                        self.files.drain(..index);
                        return Ok(());
                    }
                    records -= 1;
                }
            }
        }
        Ok(())
    }

    /// The text of the next block, which may be empty, or `None` if all that is written has been read.
    fn read(&mut self) -> Result<Option<Vec<u8>>> {
        let mut block = vec![0; BLOCK_BYTES];
        let mut length = self.read_block(&mut block)?;
        if length == 0 && self.files.len() <= 1 && self.decoder.options.follow {
            self.open_newer()?;
            // The writer may have added to this file just before it began the next.
            length = self.read_block(&mut block)?;
        }
        if length == 0 {
            if self.files.len() <= 1 {
                return Ok(None);
            }
            self.files.pop_front();
            self.move_to(0);
        }
        Ok(Some(self.decoder.decode(&block[..length])))
    }

    fn read_block(&mut self, block: &mut [u8]) -> Result<usize> {
        let Some(Part { file, .. }) = self.files.front() else { return Ok(0) };
        let length = file.read_at(block, self.offset).cannot("read", &self.path)?;
        if length == 0
            && let Some(end) = file.metadata().ok().map(|file| file.len()).filter(|end| *end < self.offset)
        {
            // On a full disk the writer takes back half a record, and a person may empty the file.
            self.move_to(end);
        }
        self.offset += length as u64;
        Ok(length)
    }

    fn move_to(&mut self, offset: u64) {
        self.offset = offset;
        self.decoder.pending.clear();
    }
}

/// Turns records, `TIME STREAM F|P TEXT`, back into text. It skips those that a power cut has damaged.
pub struct Decoder {
    /// `limit_bytes` counts down.
    options: LogOptions,
    pending: Vec<u8>,
    mid_line: bool,
}

impl Decoder {
    pub fn new(options: LogOptions) -> Self {
        Self { options, pending: Vec::new(), mid_line: false }
    }

    pub fn decode(&mut self, block: &[u8]) -> Vec<u8> {
        let mut text = Vec::new();
        for piece in block.split_inclusive(|byte| *byte == b'\n') {
            if self.pending.len() > MAX_RECORD_BYTES {
                self.pending.clear();
            }
            self.pending.extend_from_slice(piece);
            if piece.ends_with(b"\n") {
                self.emit(&mut text);
                self.pending.clear();
            }
        }
        if let Some(left) = &mut self.options.limit_bytes {
            text.truncate(usize::try_from(*left).unwrap_or(usize::MAX));
            *left -= text.len() as u64;
        }
        text
    }

    fn emit(&mut self, text: &mut Vec<u8>) -> Option<()> {
        // A power cut can leave zeros, to which the next record is appended.
        let record = self.pending.get(self.pending.iter().position(|byte| *byte != 0)?..)?;
        let mut fields = record.splitn(4, |byte| *byte == b' ');
        let time = Timestamp::parse(str::from_utf8(fields.next()?).ok()?)?;
        let (_stream, tags, line) = (fields.next()?, fields.next()?, fields.next()?);
        if self.options.since.is_some_and(|since| time < since) {
            return None;
        }
        if self.options.timestamps && !self.mid_line {
            text.extend_from_slice(format!("{time:#} ").as_bytes());
        }
        self.mid_line = tags.starts_with(b"P");
        text.extend_from_slice(if self.mid_line { line.strip_suffix(b"\n")? } else { line });
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::sys::task::block_on;

    fn record(second: i64, tag: &str, text: &str) -> String {
        format!("{:#} stdout {tag} {text}\n", Timestamp::from_seconds(second))
    }

    fn append(path: &Path, text: &str) {
        File::options().create(true).append(true).open(path).unwrap().write_all(text.as_bytes()).unwrap();
    }

    fn rotate(path: &Path) {
        let numbered = |number: u32| path.with_extension(format!("log.{number}"));
        for number in (1..40).rev() {
            let _ = std::fs::rename(numbered(number), numbered(number + 1));
        }
        std::fs::rename(path, numbered(1)).unwrap();
    }

    fn read(path: &Path, options: LogOptions, finished: Boxed<'static, ()>) -> String {
        block_on(async {
            let (mut reader, mut text) = (Reader::open(path, options, finished).await.unwrap(), Vec::new());
            while let Some(piece) = reader.next().await.unwrap() {
                text.extend(piece);
            }
            String::from_utf8(text).unwrap()
        })
    }

    #[test]
    fn options_apply_across_rotations_and_damage() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("0.log");
        append(&path, &(record(1, "F", "one") + "damage\n" + &record(2, "P", "tw")));
        rotate(&path);
        append(&path, &(record(3, "F", "o") + &record(4, "F", "") + "\0\0" + &record(5, "F", "a b") + "1970-01"));
        let all = LogOptions::default;
        let since = |second| Some(Timestamp::from_seconds(second));
        for (options, want) in [
            (all(), "one\ntwo\n\na b\n"),
            (LogOptions { tail_lines: Some(0), ..all() }, ""),
            (LogOptions { tail_lines: Some(1), ..all() }, "a b\n"),
            (LogOptions { tail_lines: Some(4), ..all() }, "two\n\na b\n"),
            (LogOptions { tail_lines: Some(u64::MAX), ..all() }, "one\ntwo\n\na b\n"),
            (LogOptions { limit_bytes: Some(5), follow: true, ..all() }, "one\nt"),
            (LogOptions { since: since(4), ..all() }, "\na b\n"),
            (
                LogOptions { since: since(2), timestamps: true, limit_bytes: Some(36), ..all() },
                "1970-01-01T00:00:02.000000000Z two\n1",
            ),
        ] {
            assert_eq!(read(&path, options.clone(), Box::pin(std::future::pending())), want, "{options:?}");
        }
        assert_eq!(read(&dir.path().join("1.log"), all(), Box::pin(async {})), "");
    }

    #[test]
    fn a_record_that_is_taken_back_repeats_nothing() {
        let dir = tempfile::tempdir().unwrap();
        let (path, whole) = (dir.path().join("0.log"), record(1, "F", "one"));
        append(&path, &format!("{whole}1970-01"));
        let mut cursor = Cursor::open(path.clone(), LogOptions::default()).unwrap();
        assert_eq!(cursor.read().unwrap().unwrap(), b"one\n");
        File::options().write(true).open(&path).unwrap().set_len(whole.len() as u64).unwrap();
        assert_eq!(cursor.read().unwrap(), None);
        append(&path, &record(2, "F", "two"));
        assert_eq!(cursor.read().unwrap().unwrap(), b"two\n");
    }

    #[test]
    fn following_a_racing_writer_misses_and_repeats_nothing() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("0.log");
        let (writing, written) = async_channel::bounded::<()>(1);
        let writer_path = path.clone();
        let writer = std::thread::spawn(move || {
            let mut random = fastrand::Rng::with_seed(7);
            for number in 0..6000 {
                let line = record(0, "F", &number.to_string());
                let (start, end) = line.split_at(random.usize(..line.len()));
                append(&writer_path, start);
                append(&writer_path, end);
                if number % 200 == 0 {
                    rotate(&writer_path);
                }
            }
            drop(writing);
        });
        let finished = Box::pin(async move { _ = written.recv().await });
        let text = read(&path, LogOptions { follow: true, ..LogOptions::default() }, finished);
        writer.join().unwrap();
        assert!(text == (0..6000).map(|number| format!("{number}\n")).collect::<String>());
        let tail = read(&path, LogOptions { tail_lines: Some(3000), ..LogOptions::default() }, Box::pin(async {}));
        assert!(tail.starts_with("3000\n") && text.ends_with(&tail));
    }
}
