//! The ledger on simulated time, with the races that a real server shows only by chance.

use serde_json::json;

use super::*;
use crate::node::PodRuntime;

#[derive(Default)]
struct Bench {
    ledger: Ledger,
    views: Vec<PodView>,
    seen_all: bool,
    now: Uptime,
    open: Vec<Write>,
}

fn object(name: &str, uid: &str, version: u32, phase: &str, metadata: Value) -> Object {
    let mut pod = json!({"metadata": metadata, "status": {"phase": phase}});
    for (field, text) in [("name", name), ("namespace", "x"), ("uid", uid), ("resourceVersion", &version.to_string())] {
        pod["metadata"][field] = text.into();
    }
    Object::from_value(&pod).unwrap()
}

fn pod(version: u32, phase: &str) -> Object {
    object("a", "u", version, phase, json!({}))
}

fn terminating(version: u32, phase: &str) -> Object {
    object("a", "u", version, phase, json!({"deletionTimestamp": "2030-01-01T00:00:00Z"}))
}

fn mirror(uid: &str, version: u32, hash: &str) -> Object {
    object("a", uid, version, "Running", json!({"annotations": {CONFIG_MIRROR: hash}}))
}

fn view(object: &Object, phase: Phase, released: bool) -> PodView {
    PodView {
        pod: Arc::new(Pod::from_value(&object.to_value()).unwrap()),
        status: Rc::new(PodStatus { phase, ..PodStatus::default() }),
        runtime: Rc::new(PodRuntime { released, ..PodRuntime::default() }),
    }
}

fn static_view(hash: &str) -> PodView {
    let annotations = json!({"kubernetes.io/config.source": "file", "kubernetes.io/config.hash": hash});
    view(&object("a", hash, 0, "", json!({"annotations": annotations})), Phase::Running, false)
}

impl Bench {
    fn with(pods: &[Object]) -> Self {
        let mut bench = Self::default();
        bench.ledger.listed(pods);
        pods.iter().for_each(|pod| bench.watch(pod));
        bench
    }

    fn watch(&mut self, pod: &Object) {
        self.ledger.seen(&pod.metadata, &pod.to_value()["status"], self.now);
    }

    fn after(&mut self, span: Duration) -> &mut Self {
        self.now = self.now + span;
        self
    }

    fn review(&mut self) -> String {
        let local = Local { views: &self.views, seen_all: self.seen_all, registered: true };
        let (writes, _) = self.ledger.review(&local, self.now);
        let describe = |write: &Write| match &write.action {
            Action::Status { own, .. } => own.phase.to_string(),
            Action::Delete => format!("delete {}", write.uid),
            Action::Mirror(pod) => format!("mirror {}", mirror::hash(pod)),
        };
        let described = Vec::from_iter(writes.iter().map(describe)).join(" ");
        self.open.extend(writes);
        described
    }

    fn answer(&mut self, reply: Reply<Option<Object>>) -> &mut Self {
        self.ledger.finished(self.open.remove(0), reply, self.now);
        self
    }
}

#[test]
fn a_brief_pending_status_is_never_written() {
    for (phase, want) in [(Phase::Running, ["Running", ""]), (Phase::Pending, ["", "Pending"])] {
        let mut bench = Bench::with(&[pod(1, "Unknown")]);
        bench.views = vec![view(&pod(1, ""), Phase::Pending, false)];
        assert_eq!(bench.review(), "");
        assert!(bench.ledger.is_holding());
        bench.views = vec![view(&pod(1, ""), phase, false)];
        assert_eq!([bench.review(), bench.after(PENDING_HOLD).review()], want);
    }
}

#[test]
fn a_lagging_watch_causes_no_write_and_an_overwritten_status_does() {
    let mut bench = Bench::with(&[pod(1, "Pending")]);
    bench.views = vec![view(&pod(1, ""), Phase::Running, false)];
    assert_eq!(bench.review(), "Running");
    assert_eq!(bench.answer(Ok(Some(pod(3, "Running")))).review(), "");
    bench.watch(&pod(2, "Pending"));
    assert_eq!(bench.review(), "");
    bench.watch(&pod(4, "Unknown"));
    assert_eq!(bench.review(), "Running");
    assert_eq!(bench.answer(Ok(Some(pod(4, "Unknown")))).review(), "", "the server may keep less than it is sent");
    bench.watch(&pod(5, "Failed"));
    assert_eq!(bench.review(), "", "a final phase stands");
}

#[test]
fn deletion_waits_for_release_and_for_the_last_status() {
    let mut bench = Bench::with(&[terminating(1, "Running")]);
    bench.views = vec![view(&pod(1, ""), Phase::Running, false)];
    assert_eq!(bench.review(), "");
    bench.views = vec![view(&pod(1, ""), Phase::Failed, true)];
    assert_eq!(bench.review(), "Failed");
    assert_eq!(bench.answer(Err(Failure::new(503, "later"))).review(), "");
    assert_eq!(bench.after(Duration::from_secs(1)).review(), "Failed");
    assert_eq!(bench.answer(Ok(Some(terminating(2, "Failed")))).review(), "delete u");
    bench.answer(Ok(None)).watch(&terminating(3, "Failed"));
    assert_eq!(bench.review(), "", "a finalizer holds it");
}

#[test]
fn a_pod_of_the_same_name_gets_neither_the_status_nor_the_deletion() {
    let mut bench = Bench::with(&[terminating(1, "Running")]);
    bench.views = vec![view(&pod(1, ""), Phase::Failed, true)];
    assert_eq!(bench.review(), "Failed");
    bench.ledger.gone(&pod(3, "").metadata);
    bench.watch(&object("a", "new", 4, "Pending", json!({})));
    assert_eq!(bench.answer(Ok(Some(terminating(2, "Failed")))).after(UNCLAIMED_WAIT).review(), "");
}

#[test]
fn a_terminating_pod_that_the_node_never_took_up_goes_in_the_end() {
    let mut bench = Bench::with(&[terminating(1, "Pending")]);
    assert_eq!(bench.after(UNCLAIMED_WAIT).review(), "");
    bench.seen_all = true;
    assert_eq!(bench.review(), "delete u");
}

#[test]
fn a_mirror_follows_its_static_pod() {
    let mut bench = Bench::with(&[mirror("m1", 1, "old")]);
    assert_eq!(bench.review(), "", "the folder has not been read");
    bench.views = vec![static_view("new"), static_view("old")];
    assert_eq!(bench.review(), "", "the old pod is still stopping");
    bench.views.pop();
    assert_eq!(bench.review(), "delete m1");
    bench.answer(Ok(None)).ledger.gone(&mirror("m1", 2, "old").metadata);
    assert_eq!(bench.review(), "mirror new");
    assert_eq!(bench.answer(Ok(Some(mirror("m2", 3, "new")))).review(), "");
    (bench.views, bench.seen_all) = (Vec::new(), true);
    assert_eq!(bench.review(), "delete m2");
}

#[test]
fn only_a_few_writes_are_under_way_at_once() {
    let pods = ["a", "b", "c", "d", "e"].map(|name| object(name, name, 1, "Pending", json!({})));
    let mut bench = Bench::with(&pods);
    bench.views = pods.iter().map(|pod| view(pod, Phase::Running, false)).collect();
    assert_eq!([bench.review(), bench.review()], ["Running Running Running", ""]);
    bench.views[3] = view(&pods[3], Phase::Succeeded, true);
    assert_eq!(bench.answer(Err(Failure::new(404, "gone"))).review(), "Succeeded");
}

#[test]
fn a_review_of_the_changes_finds_what_a_review_of_everything_would() {
    const NAMES: [&str; 5] = ["a", "b", "c", "d", "e"];
    let (mut random, mut writes) = (fastrand::Rng::with_seed(1), 0);
    let [mut brief, mut whole] = [(); 2].map(|()| Bench::with(&[]));
    let mut views = BTreeMap::new();
    for version in 1..5000 {
        let (name, step) = (NAMES[random.usize(..NAMES.len())], random.u8(..8));
        let phase = [Phase::Pending, Phase::Running, Phase::Failed][random.usize(..3)];
        let metadata = match random.u8(..6) {
            0 => json!({"deletionTimestamp": "2030-01-01T00:00:00Z"}),
            1 => json!({"annotations": {CONFIG_MIRROR: "h"}}),
            _ => json!({}),
        };
        let served = object(name, &format!("{name}{}", random.u8(..2)), version, &phase.to_string(), metadata);
        match step {
            0 if name == "a" => drop(views.insert(name, static_view("h"))),
            0 | 1 => drop(views.insert(name, view(&served, phase, random.bool()))),
            2 => drop(views.remove(name)),
            _ => {}
        }
        let (is_reviewed, is_refused) = (random.bool(), random.bool());
        for bench in [&mut brief, &mut whole] {
            bench.after(Duration::from_secs(11)).views = views.values().cloned().collect();
            match step {
                3 => bench.watch(&served),
                4 => bench.ledger.gone(&served.metadata),
                5 => bench.seen_all = !bench.seen_all,
                6 if is_refused => bench.ledger.listed(std::slice::from_ref(&served)),
                _ if bench.open.is_empty() => {}
                _ if is_refused => _ = bench.answer(Err(Failure::new(Failure::INVALID, ""))),
                _ => _ = bench.answer(Ok(None)),
            }
        }
        if is_reviewed {
            whole.ledger.views.clear();
            for slot in whole.ledger.slots.values_mut() {
                (slot.views, slot.idle) = (Vec::new(), false);
            }
            // A retry's delay is random, and none is this long.
            let found = brief.after(Duration::from_secs(60)).review();
            assert_eq!(found, whole.after(Duration::from_secs(60)).review(), "step {version}");
            writes += usize::from(!found.is_empty());
        }
    }
    assert!(writes > 200, "{writes}");
}
