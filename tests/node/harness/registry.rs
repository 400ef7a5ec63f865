//! A registry that misbehaves on request. The peer tests use a real one.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use serde_json::Value;

use super::image::Image;
use super::{TestNode, wait_until};

pub const NAME: &str = "127.0.0.1:5000/app:1";

#[derive(Clone, Copy, PartialEq)]
pub enum Mood {
    Willing,
    /// Sends the first 100,000 bytes of a layer, and waits for the client to hang up.
    Stalling,
    Answering(&'static str),
    /// Wants a token, and sends each blob's reader to a signed URL, which refuses.
    Secretive,
}

/// Serves one image as `NAME` on the node's loopback.
pub struct Registry {
    shared: Arc<Shared>,
    wake: TcpListener,
}

struct Shared {
    blobs: BTreeMap<String, Vec<u8>>,
    mood: Mutex<Mood>,
    /// `stalled`, `hung up`, and `from OFFSET` for a range.
    seen: Mutex<Vec<String>>,
    stopped: AtomicBool,
}

impl Registry {
    pub fn start(node: &TestNode, image: &Image, mood: Mood) -> Self {
        let (archive, mut blobs) = (image.oci_archive(NAME), BTreeMap::new());
        for mut entry in tar::Archive::new(archive.as_slice()).entries().unwrap().map(Result::unwrap) {
            let name = entry.path().unwrap().to_str().unwrap().replace("blobs/sha256/", "sha256:");
            entry.read_to_end(blobs.entry(name).or_default()).unwrap();
        }
        let index: Value = serde_json::from_slice(&blobs["index.json"]).unwrap();
        blobs.insert("1".into(), blobs[index["manifests"][0]["digest"].as_str().unwrap()].clone());
        let shared = Arc::new(Shared { blobs, mood: mood.into(), seen: Mutex::default(), stopped: false.into() });
        let listener = node.inside(|| TcpListener::bind("127.0.0.1:5000").unwrap());
        let registry = Self { shared: shared.clone(), wake: listener.try_clone().unwrap() };
        std::thread::spawn(move || {
            for stream in listener.incoming().take_while(|_| !shared.stopped.load(Ordering::SeqCst)).flatten() {
                let shared = shared.clone();
                std::thread::spawn(move || shared.answer(&stream));
            }
        });
        registry
    }

    pub fn set(&self, mood: Mood) {
        *self.shared.mood.lock().unwrap() = mood;
    }

    pub fn seen(&self) -> Vec<String> {
        self.shared.seen.lock().unwrap().clone()
    }

    #[track_caller]
    pub fn wait_to_see(&self, what: &str) {
        wait_until(what, || self.seen().iter().any(|seen| seen == what));
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        self.shared.stopped.store(true, Ordering::SeqCst);
        rustix::net::shutdown(&self.wake, rustix::net::Shutdown::Read).unwrap();
    }
}

impl Shared {
    fn answer(&self, mut stream: &TcpStream) -> Option<()> {
        let lines = BufReader::new(stream).lines().map_while(Result::ok);
        let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
        let target = head.first()?.split(' ').nth(1)?;
        let blob = self.blobs.get(target.rsplit('/').next()?).map_or(&[][..], Vec::as_slice);
        let has_token = head.iter().any(|line| line == "authorization: Bearer s3cret");
        let range = head.iter().find_map(|line| line.strip_prefix("range: bytes=")?.strip_suffix('-')?.parse().ok());
        let (mood, see) = (*self.mood.lock().unwrap(), |what: &str| self.seen.lock().unwrap().push(what.into()));
        let (status, body) = match (mood, range) {
            (Mood::Answering(status), _) => (status.to_owned(), &[][..]),
            (Mood::Secretive, _) if target.starts_with("/token") => ("200 OK".into(), &br#"{"token": "s3cret"}"#[..]),
            (Mood::Secretive, _) if !has_token => ("401 No\r\nWWW-Authenticate: Bearer realm=/token".into(), &[][..]),
            (Mood::Secretive, _) if target.starts_with("/signed") => ("403 No".into(), &[][..]),
            (Mood::Secretive, _) if target.contains("/blobs/") => {
                ("307 Go\r\nLocation: /signed?s3cret".into(), &[][..])
            }
            (_, None) => ("200 OK".to_owned(), blob),
            (_, Some(from)) => {
                see(&format!("from {from}"));
                (format!("206 Part\r\nContent-Range: bytes {from}-{}/*", blob.len() - 1), &blob[from..])
            }
        };
        write!(stream, "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n", body.len()).ok()?;
        if mood != Mood::Stalling || body.len() < 100_000 {
            return stream.write_all(body).ok();
        }
        stream.write_all(&body[..100_000]).ok()?;
        see("stalled");
        let _ = stream.read(&mut [0]);
        see("hung up");
        None
    }
}
