use std::cell::RefCell;
use std::fs;
use std::io::Write;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use smol::future::poll_once;

use super::*;
use crate::api::events::Recorder;
use crate::config::testing::{manifest, next, show, warnings};
use crate::config::{Config, Mode};
use crate::sys::task::{Task, block_on, spawn};

const REPLACED: &str = "Remove file [web-edge1]; Add file [web-edge1]";
const SETTINGS: &str = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: settings}\n---\n";

/// The source on real files and real inotify. It runs only while a test waits for it.
struct Rig {
    top: tempfile::TempDir,
    /// Under `top`.
    path: &'static str,
    config: Config,
    events: Recorder,
    /// The names that each call of `on_objects` got.
    objects: Rc<RefCell<Vec<String>>>,
    task: Option<Task>,
    markers: usize,
}

impl Rig {
    fn new(path: &'static str) -> Self {
        let (top, events) = (tempfile::tempdir().unwrap(), Recorder::new("Edge1"));
        let config = Config::new(Mode::Incremental, events.clone());
        Self { top, path, config, events, objects: Rc::default(), task: None, markers: 0 }
    }

    /// Running, with pod `web` from `m/web.yaml`.
    fn with_web() -> Self {
        let mut rig = Self::new("m");
        rig.write("m/web.yaml", &manifest("web", "one"));
        assert_eq!(rig.start(), "Add file [web-edge1]");
        rig
    }

    fn at(&self, path: &str) -> PathBuf {
        self.top.path().join(path)
    }

    fn write(&self, path: &str, text: &str) {
        fs::create_dir_all(self.at(path).parent().unwrap()).unwrap();
        fs::write(self.at(path), text).unwrap();
    }

    fn rename(&self, from: &str, to: &str) {
        fs::rename(self.at(from), self.at(to)).unwrap();
    }

    fn relink(&self, link: &str, target: &str) {
        symlink(target, self.at("new-link")).unwrap();
        self.rename("new-link", link);
    }

    fn folder(&mut self) -> (Folder, Source) {
        self.task = None;
        self.events = Recorder::new("Edge1");
        self.config = Config::new(Mode::Incremental, self.events.clone());
        let calls = self.objects.clone();
        let on_objects = Box::new(move |objects: FolderObjects| {
            let names = objects.map(|all| all.iter().map(|object| &*object.metadata.name).collect());
            calls.borrow_mut().push(names.unwrap_or("unknown".into()));
        });
        (
            Folder { path: self.at(self.path), node_name: "Edge1".into(), has_store: false, on_objects },
            self.config.source("file"),
        )
    }

    /// As after a reboot. Gives the first messages.
    fn start(&mut self) -> String {
        let (folder, source) = self.folder();
        self.task = Some(spawn(run(folder, Dirs::locate(Some(self.at("state"))).unwrap(), source)));
        self.next()
    }

    fn next(&self) -> String {
        show(&block_on(next(&self.config)).messages)
    }

    /// Shows that the folder has been read again and that nothing else came of it, by adding another pod.
    #[track_caller]
    fn assert_quiet(&mut self) {
        self.markers += 1;
        let name = format!("marker{}", self.markers);
        self.write(&format!("{}/{name}", self.path), &manifest(&name, "one"));
        assert_eq!(self.next(), format!("Add file [{name}-edge1]"));
    }

    fn pass(&self, span: Duration) {
        block_on(smol::Timer::after(span));
        assert!(block_on(poll_once(self.config.next())).is_none());
    }

    /// Waits for there to be this many, and gives the last.
    #[track_caller]
    fn warning(&self, count: usize) -> String {
        for _ in (0..1500).take_while(|_| warnings(&self.events).len() < count) {
            self.pass(Duration::from_millis(10));
        }
        let mut all = warnings(&self.events);
        assert_eq!(all.len(), count, "{all:?}");
        all.pop().unwrap_or_default().replace(self.top.path().to_str().unwrap(), "")
    }

    fn records(&self) -> Vec<(u64, i64)> {
        let entries = fs::read_dir(self.at("state/last-good/file")).unwrap();
        entries.map(|entry| entry.unwrap().metadata().unwrap()).map(|file| (file.ino(), file.ctime_nsec())).collect()
    }
}

#[test]
fn a_repeated_key_is_read_as_kubernetes_does_with_an_event() {
    let mut rig = Rig::new("m");
    rig.write("m/two.yaml", &(manifest("a", "one") + &manifest("b", "one")));
    assert_eq!(rig.start(), "Add file [b-edge1]");
    let warning = rig.warning(1);
    assert!(warning.starts_with("RepeatedKey: /m/two.yaml:9:") && warning.contains("`---`"), "{warning}");
}

#[test]
fn edits_and_renames_replace_a_pod_and_a_removal_waits() {
    let mut rig = Rig::with_web();
    rig.write("m/web.yaml", &manifest("web", "two"));
    assert_eq!(rig.next(), REPLACED);
    rig.write("m/web.yaml", &format!("# a comment\n{}", manifest("web", "two")));
    rig.assert_quiet();
    rig.rename("m/web.yaml", "m/renamed");
    assert_eq!(rig.next(), REPLACED);

    let removed = Uptime::now();
    fs::remove_file(rig.at("m/renamed")).unwrap();
    assert_eq!(rig.next(), "Remove file [web-edge1]");
    assert!(Uptime::now().since(removed) >= Duration::from_secs(2));
    assert_eq!(rig.records().len(), 1);
    rig.warning(0);
}

#[test]
fn an_empty_folder_counts_as_seen() {
    let mut rig = Rig::new("m");
    fs::create_dir(rig.at("m")).unwrap();
    let (folder, source) = rig.folder();
    let _task = spawn(run(folder, Dirs::locate(Some(rig.at("state"))).unwrap(), source));
    let batch = block_on(next(&rig.config));
    assert_eq!((show(&batch.messages).as_str(), batch.seen_all), ("Add file []", true));
}

/// A write through a hard link elsewhere gives the folder no event.
#[test]
fn the_periodic_reading_finds_an_edit_that_no_event_told_of() {
    let mut rig = Rig::new("m");
    rig.write("elsewhere/web.yaml", &manifest("web", "one"));
    fs::create_dir(rig.at("m")).unwrap();
    fs::hard_link(rig.at("elsewhere/web.yaml"), rig.at("m/web.yaml")).unwrap();
    assert_eq!(rig.start(), "Add file [web-edge1]");
    rig.write("elsewhere/web.yaml", &manifest("web", "another"));
    let batch = block_on(crate::sys::clock::timeout(crate::sys::tick::PERIOD * 4, rig.config.next()));
    assert_eq!(show(&batch.expect("the folder was not read again").messages), REPLACED);
}

#[test]
fn only_regular_files_with_ordinary_names_are_read() {
    let mut rig = Rig::new("m[1]*");
    for skipped in [".web.yaml.swp", "sub/x.yaml", "x~", "x.bak", "x.swp", "x.orig", "x.tmp", "#x#", "x.dpkg-old"] {
        rig.write(&format!("m[1]*/{skipped}"), &manifest("skipped", "one"));
    }
    rig.write("m[1]*/no-extension", &manifest("a", "one"));
    rig.write("m[1]*/touched", "");
    rig.write("elsewhere", &manifest("b", "one"));
    rig.relink("m[1]*/link", "../elsewhere");
    rig.relink("m[1]*/dangling", "nowhere");
    rustix::fs::mkfifoat(rustix::fs::CWD, rig.at("m[1]*/fifo"), 0o600.into()).unwrap();
    assert_eq!(rig.start(), "Add file [a-edge1 b-edge1]");
    rig.warning(0);
}

#[test]
fn each_broken_version_gets_one_event_and_the_last_good_one_outlasts_a_restart() {
    let mut rig = Rig::with_web();
    let typo = manifest("web", "two") + "    comand: [x]\n";
    for (count, (text, want)) in (1..).zip([
        (typo.clone(), "FailedValidation: /m/web.yaml:9: "),
        ("spec: [".into(), "FailedValidation: /m/web.yaml:"),
        (String::new(), "FailedValidation: /m/web.yaml is empty"),
        ("\0".repeat(100), "FailedValidation: /m/web.yaml:"),
        (
            " ".repeat((10 << 20) + 1),
            "FailedValidation: cannot read /m/web.yaml: it is larger than the limit of 10 MiB",
        ),
    ]) {
        for _ in 0..2 {
            rig.write("m/web.yaml", &text);
            let event = rig.warning(count);
            assert!(event.starts_with(want) && event.contains("last good version stays"), "{event}");
            rig.assert_quiet();
        }
    }
    rig.warning(5);
    assert_eq!(rig.events.list()[0]["involvedObject"]["name"], "web-edge1");

    let records = rig.records();
    assert!(rig.start().ends_with(" web-edge1]"));
    rig.warning(1);
    rig.write("m/web.yaml", &manifest("web", "one"));
    rig.write("m/marker1", &manifest("marker1", "one"));
    rig.pass(Duration::from_millis(100));
    assert_eq!(rig.records(), records, "nothing is written while nothing changes");
    rig.write("m/web.yaml", "# all commented out\n");
    assert_eq!(rig.next(), "Remove file [web-edge1]");
}

#[test]
fn a_file_that_is_open_for_writing_is_never_acted_on() {
    let mut rig = Rig::with_web();
    let (mut edit, mut new) =
        (fs::File::create(rig.at("m/web.yaml")).unwrap(), fs::File::create(rig.at("m/new")).unwrap());
    // Each half is a valid manifest by itself.
    edit.write_all(manifest("web", "two").as_bytes()).unwrap();
    new.write_all(manifest("new", "two").as_bytes()).unwrap();
    rig.assert_quiet();
    rig.pass(Duration::from_millis(3100));
    rig.assert_quiet();
    assert_eq!(rig.start(), "Add file [marker1-edge1 marker2-edge1 web-edge1]");

    edit.write_all(b"    args: [whole]\n").unwrap();
    drop(edit);
    let batch = block_on(next(&rig.config));
    let [old, whole] = [0, 1].map(|at| &batch.messages[at].pods[0].spec.containers[0]);
    assert_eq!((old.image.as_str(), &whole.args[..]), ("one", &["whole".to_owned()][..]));
    drop(new);
    assert_eq!(rig.next(), "Add file [new-edge1]");
    rig.warning(0);
}

#[test]
fn the_ways_that_editors_save_cause_one_replacement_and_no_event() {
    let mut rig = Rig::with_web();
    rig.rename("m/web.yaml", "m/web.yaml~");
    rig.assert_quiet();
    rig.write("m/web.yaml", &manifest("web", "two"));
    assert_eq!(rig.next(), REPLACED);

    rig.write("m/sedX4z9", &manifest("web", "three"));
    rig.pass(Duration::from_millis(20));
    rig.rename("m/sedX4z9", "m/web.yaml");
    assert_eq!(rig.next(), REPLACED);
    rig.pass(Duration::from_millis(2200));
    rig.warning(0);
}

#[test]
fn the_first_of_two_files_wins_with_one_event() {
    let mut rig = Rig::new("m");
    rig.write("m/B", &manifest("web", "first"));
    rig.write("m/a", &(manifest("web", "second") + "---\n" + &manifest("other", "one")));
    assert_eq!(rig.start(), "Add file [other-edge1 web-edge1]");
    rig.assert_quiet();
    assert_eq!(
        rig.warning(1),
        "FailedValidation: /m/a: Pod default/web-edge1 is ignored, because /m/B defines it first"
    );
    fs::remove_file(rig.at("m/B")).unwrap();
    assert_eq!(block_on(next(&rig.config)).messages[1].pods[0].spec.containers[0].image, "second");
}

#[test]
fn a_folder_may_come_late_and_keeps_its_pods_when_it_goes() {
    let mut rig = Rig::new("a/b/m");
    assert_eq!(rig.start(), "Add file []");
    fs::create_dir(rig.at("a")).unwrap();
    rig.pass(Duration::from_millis(20));
    rig.write("a/b/m/web.yaml", &manifest("web", "one"));
    assert_eq!(rig.next(), "Add file [web-edge1]");

    fs::remove_dir_all(rig.at("a")).unwrap();
    assert!(rig.warning(1).starts_with("ManifestsUnreadable: cannot read /a/b/m: No such file"));
    rig.pass(Duration::from_millis(2200));
    assert_eq!(rig.start(), "Add file [web-edge1]");
    rig.warning(1);
    rig.relink("a", "a");
    assert!(rig.warning(2).contains("ymbolic link"));

    fs::remove_file(rig.at("a")).unwrap();
    fs::create_dir_all(rig.at("a/b/m")).unwrap();
    assert_eq!(rig.next(), "Remove file [web-edge1]");
}

#[test]
fn what_was_removed_or_left_behind_while_the_agent_was_down_does_not_start() {
    let mut rig = Rig::with_web();
    rig.assert_quiet();
    rig.task = None;
    fs::remove_file(rig.at("m/web.yaml")).unwrap();
    assert_eq!((rig.start().as_str(), rig.records().len()), ("Add file [marker1-edge1]", 1));
    rig.path = "another";
    assert_eq!((rig.start().as_str(), rig.records().len()), ("Add file []", 0));
}

#[test]
fn swapped_links_and_their_targets_are_followed() {
    let mut rig = Rig::new("current/m");
    rig.write("one/m/web.yaml", &manifest("web", "one"));
    rig.relink("current", "one");
    assert_eq!(rig.start(), "Add file [web-edge1]");
    // A release folder, laid out like a mounted ConfigMap.
    rig.write("two/m/..a/web.yaml", &manifest("web", "two"));
    rig.relink("two/m/..data", "..a");
    rig.relink("two/m/web.yaml", "..data/web.yaml");
    rig.relink("current", rig.at("two").to_str().unwrap());
    assert_eq!(rig.next(), REPLACED);

    rig.write("outside/web.yaml", &manifest("web", "three"));
    rig.relink("two/m/..data", "../../outside");
    assert_eq!(rig.next(), REPLACED);
    rig.write("outside/web.yaml", &manifest("web", "four"));
    assert_eq!(rig.next(), REPLACED);
    rig.warning(0);
}

#[test]
fn a_single_file_is_followed_through_replacement_and_removal() {
    let mut rig = Rig::new("pod.yaml");
    assert_eq!(rig.start(), "Add file []");
    rig.write("pod.yaml", &manifest("web", "one"));
    assert_eq!(rig.next(), "Add file [web-edge1]");
    let _reader = fs::File::open(rig.at("pod.yaml")).unwrap();
    rig.write("draft", &manifest("web", "two"));
    rig.rename("draft", "pod.yaml");
    assert_eq!(rig.next(), REPLACED);
    fs::remove_file(rig.at("pod.yaml")).unwrap();
    assert_eq!(rig.next(), "Remove file [web-edge1]");
}

#[test]
fn config_maps_come_before_their_pods_and_other_kinds_get_one_warning() {
    let mut rig = Rig::new("m");
    assert_eq!(rig.start(), "Add file []");
    let role = "apiVersion: rbac.authorization.k8s.io/v1\nkind: Role\nmetadata: {name: r}\n---\n";
    rig.write("m/all.yaml", &[role, SETTINGS, &manifest("web", "one")].concat());
    assert_eq!(rig.next(), "Add file [web-edge1]");
    rig.assert_quiet();
    assert_eq!(*rig.objects.borrow(), ["unknown", "settings"]);
    assert!(rig.warning(1).starts_with("UnsupportedKind: /m/all.yaml: skipped Role."));
    rig.write("m/all.yaml", &manifest("web", "two"));
    assert_eq!(rig.next(), REPLACED);
    assert_eq!(*rig.objects.borrow(), ["unknown", "settings", ""]);
}

#[test]
fn pods_run_even_if_their_records_cannot_be_kept() {
    let mut rig = Rig::with_web();
    fs::remove_dir_all(rig.at("state")).unwrap();
    rig.write("state", "not a folder");
    rig.assert_quiet();
    assert!(rig.warning(1).starts_with("ManifestsUnrecorded: "));

    fs::remove_file(rig.at("state")).unwrap();
    rig.assert_quiet();
    assert_eq!(rig.records().len(), 2, "the first marker's is made up");
}

#[test]
fn a_folder_that_has_never_been_read_is_not_taken_for_an_empty_one() {
    let mut rig = Rig::new("m");
    assert_eq!(rig.start(), "Add file []");
    fs::create_dir(rig.at("m")).unwrap();
    rig.assert_quiet();
    assert_eq!(*rig.objects.borrow(), ["unknown", ""]);
}

#[test]
fn one_reading_says_whether_all_was_well_and_keeps_no_records() {
    let mut rig = Rig::new("m");
    let read = |rig: &mut Rig| {
        let (folder, source) = rig.folder();
        format!("{} {}", block_on(once(folder, source)), rig.next())
    };
    assert_eq!(read(&mut rig), "false Add file []");
    rig.write("m/web.yaml", &manifest("web", "one"));
    rig.write("m/other.yaml", "{apiVersion: example.com/v1, kind: Thing, metadata: {name: x}}");
    assert_eq!(read(&mut rig), "true Add file [web-edge1]");
    rig.write("m/other.yaml", "broken: [");
    assert_eq!(read(&mut rig), "false Add file [web-edge1]");
    assert!(!rig.at("state").exists());
}

#[test]
fn an_unchanged_folder_is_not_opened_and_its_surroundings_wake_nobody() {
    let rig = Rig::new("m");
    rig.write("m/web.yaml", &manifest("web", "one"));
    let (inotify, spy) = (Arc::new(Inotify::new().unwrap()), Inotify::new().unwrap());
    let folder = Folder { path: rig.at("m"), node_name: "n".into(), has_store: false, on_objects: Box::new(drop) };
    let mut scanner = Scanner::new(&folder, None, Some(Watches::new(inotify.clone())));
    while scanner.scan(&[], Uptime::now()).again.is_some() {}
    spy.watch(Path::new(&rig.at("m/web.yaml")), crate::sys::inotify::WatchFlags::OPEN).unwrap();
    rig.write("beside", "x");
    let decision = scanner.scan(&[], Uptime::now());
    assert!(decision.items.is_none() && decision.again.is_none());
    assert!(spy.pending().unwrap().is_empty() && inotify.pending().unwrap().is_empty());
}
