//! Layers and archives that expand without bound, on a small disk and under a cap of 64 MiB.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use rustix::mount::{MountFlags, mount};
use tar::{EntryType, Header};

use crate::harness::cap::Capped;
use crate::harness::image::{Image, Layer};
use crate::harness::registry::{Mood, NAME, Registry};

const GIB: u64 = 1 << 30;

fn header(kind: EntryType, name: &str, size: u64) -> Vec<u8> {
    let mut header = Header::new_gnu();
    header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
    header.set_entry_type(kind);
    header.set_mode(0o644);
    header.set_size(size);
    header.set_cksum();
    header.as_bytes().into()
}

fn gzip(plain: &[u8]) -> Vec<u8> {
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    gzip.write_all(plain).unwrap();
    gzip.finish().unwrap()
}

/// `start`, and then a gibibyte of zeros.
fn gzip_bomb(start: &[u8]) -> Vec<u8> {
    [gzip(start), gzip(&vec![0; 1 << 20]).repeat(1024)].concat()
}

/// One frame: `start` in a raw block, and then zeros in run-length blocks.
fn zstd_bomb(window_log: u8, start: &[u8], zeros: u64) -> Vec<u8> {
    let block =
        |kind: usize, size: usize, is_last: usize| (size << 3 | kind << 1 | is_last).to_le_bytes()[..3].to_vec();
    let run = [block(1, 128 << 10, 0), vec![0]].concat().repeat(usize::try_from(zeros >> 17).unwrap());
    let frame = vec![0x28, 0xb5, 0x2f, 0xfd, 0, (window_log - 10) << 3];
    [frame, block(0, start.len(), 0), start.into(), run, block(0, 0, 1)].concat()
}

fn archive_of(layer: Vec<u8>) -> Vec<u8> {
    Image::scratch().blob(layer).oci_archive("bomb:1")
}

/// An image store on a file system of 16 MiB and 8,000 inodes, which holds one good image.
struct Small {
    capped: Capped,
    state: PathBuf,
}

impl Small {
    fn new() -> Self {
        let capped = Capped::new();
        let state = capped.node.files().join("state");
        fs::create_dir(&state).unwrap();
        let options = c"size=16m,nr_inodes=8000,mode=700";
        capped.node.inside(|| mount("tmpfs", &state, "tmpfs", MountFlags::empty(), options).unwrap());
        let small = Self { capped, state };
        let good = small.file(&Image::scratch().layer(Layer::new().file("a", 0o644, "1")).oci_archive("good:1"));
        small.capped.coracle(&["image", "import", "--state-dir", small.state.to_str().unwrap(), &good]).success();
        small
    }

    fn file(&self, archive: &[u8]) -> String {
        let path = self.capped.node.files().join("image.tar");
        fs::write(&path, archive).unwrap();
        path.to_str().unwrap().into()
    }

    /// Every path, and the free blocks, which also count a file that is open with no name.
    fn contents(&self) -> (Vec<PathBuf>, u64) {
        fn below(path: &Path) -> Vec<PathBuf> {
            let entries = fs::read_dir(path).into_iter().flatten();
            entries.flat_map(|entry| below(&entry.unwrap().path())).chain([path.into()]).collect()
        }
        let look = || (below(&self.state), rustix::fs::statvfs(&self.state).unwrap().f_bfree);
        let (mut paths, free) = self.capped.node.inside(look);
        paths.sort();
        (paths, free)
    }

    #[track_caller]
    fn refuses(&mut self, what: &str, verb: &str, source: &str, want: &str) {
        let (before, state) = (self.contents(), self.state.to_str().unwrap());
        self.capped.measure(&format!("image {verb}: {what}"), |capped| {
            let said = capped.coracle(&["image", verb, "--state-dir", state, source]).failure();
            assert!(said.contains(want), "{what}: {said}");
        });
        assert_eq!(self.contents(), before, "{what} left something behind");
    }

    #[track_caller]
    fn refuses_archive(&mut self, what: &str, archive: &[u8], want: &str) {
        self.refuses(what, "import", &self.file(archive), want);
    }
}

#[test]
fn a_layer_bomb_stops_at_a_limit_and_leaves_nothing() {
    let file = |size| header(EntryType::Regular, "f", size);
    let many = |kind| gzip(&(0..10_000).flat_map(|number| header(kind, &number.to_string(), 0)).collect::<Vec<_>>());
    let mut pax_sparse = [&header(EntryType::XHeader, "x", 22)[..], b"22 GNU.sparse.major=1\n"].concat();
    pax_sparse.resize(1024, 0);
    let deep = Layer::new().file(&"d/".repeat(2000)[..3999], 0o644, "").into_tar();
    let mut small = Small::new();
    for (what, layer, want) in [
        ("a gibibyte in gzip", gzip_bomb(&file(GIB)), "must stay free"),
        ("a gibibyte in zstd", zstd_bomb(23, &file(GIB), GIB), "must stay free"),
        ("a gibibyte in zstd, with the largest window", zstd_bomb(25, &file(GIB), GIB), "must stay free"),
        ("zeros that go round the largest window", zstd_bomb(25, &file(0), GIB / 10), "after decompression"),
        ("a zstd window of 2 GiB", zstd_bomb(31, &file(GIB), GIB), "window is larger than the limit"),
        ("a file of 65 GiB", zstd_bomb(20, &file(65 * GIB), 65 * GIB), "expands to more than the limit"),
        ("a GNU sparse file", gzip_bomb(&header(EntryType::GNUSparse, "f", GIB)), "sparse tar entry"),
        ("a PAX sparse file", gzip_bomb(&[pax_sparse, file(GIB)].concat()), "sparse tar entry"),
        ("a name of a gibibyte", gzip_bomb(&header(EntryType::GNULongName, "n", GIB)), "limit of 1 MiB"),
        ("more empty files than inodes", many(EntryType::Regular), "inodes free"),
        ("more directories than inodes", many(EntryType::Directory), "inodes free"),
        ("2,000 nested directories", deep, "deeper than the limit"),
    ] {
        small.refuses_archive(what, &archive_of(layer), want);
    }
    let _registry = Registry::start(&small.capped.node, &Image::scratch().blob(gzip_bomb(&file(GIB))), Mood::Willing);
    small.refuses("a gibibyte in gzip", "pull", NAME, "must stay free");
}

#[test]
fn an_archive_bomb_stops_at_a_limit_and_leaves_nothing() {
    let members = |count: u32, name: &str| {
        (0..count).fold(Layer::new(), |tar, number| tar.file(&format!("{name}{number}"), 0o644, "")).into_tar()
    };
    let index = |text: String| Layer::new().file("index.json", 0o644, text).into_tar();
    let mut small = Small::new();
    for (what, archive, want) in [
        ("an archive of a gibibyte in gzip", gzip_bomb(b""), "must stay free"),
        ("an archive of a gibibyte in zstd", zstd_bomb(25, b"", GIB), "must stay free"),
        ("20,001 members", members(20_001, "m"), "limit of 20000 members"),
        ("long names", members(2000, &"n".repeat(4000)), "limit of 4 MiB"),
        ("a huge index", index(" ".repeat(5 << 20)), "limit of 4194304 bytes"),
        ("an index of tiny maps", index(format!("[{}0]", r#"{"a":0},"#.repeat(500_000))), "limit of 30000 JSON values"),
        ("a deep index", index("[".repeat(20_000)), "recursion limit"),
    ] {
        small.refuses_archive(what, &archive, want);
    }
}

#[test]
#[ignore = "reads a gibibyte of headers, which needs the release build: `.ci/full bad-input`"]
fn millions_of_entries_that_take_no_space_stop_at_the_limit() {
    let layer = gzip(&header(EntryType::Directory, "./", 0).repeat(2000)).repeat(1500);
    Small::new().refuses_archive("three million entries", &archive_of(layer), "limit of 2000000 entries");
}
