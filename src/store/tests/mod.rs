//! The store through its own calls, on real files. tests/peer/test_store.py sets its answers against Kubernetes'.

mod binding;
mod durability;
mod limits;
mod watching;

use std::path::PathBuf;
use std::time::Duration;

use serde_json::{Value, json};
use smol::future::poll_once;

use super::*;
use crate::api::events::Recorder;
use crate::api::{Api, CLAIMS, CONFIG_MAPS, EVENTS, NAMESPACES, PODS, Resource, SERVICES};
use crate::sys::clock::timeout;
use crate::sys::dirs::Dirs;
use crate::sys::task::block_on;

/// A store on a folder of its own, with calls that wait and work in the namespace `default`.
pub struct Bench {
    pub store: Store,
    pub events: Recorder,
    dir: tempfile::TempDir,
}

pub fn at(resource: &'static Resource, name: &str) -> Address {
    resource.named(if Kind::of(resource).unwrap().namespaced { "default" } else { "" }, name)
}

pub fn named(name: &str) -> Value {
    json!({"metadata": {"name": name}})
}

pub fn pod(name: &str, ports: Value) -> Value {
    json!({"metadata": {"name": name}, "spec": {"containers": [{"name": "c", "image": "i", "ports": ports}]}})
}

pub fn owned(name: &str, owners: &[&Value]) -> Value {
    let reference = |owner: &&Value| {
        let (kind, metadata) = (&owner["kind"], &owner["metadata"]);
        let (name, uid) = (&metadata["name"], &metadata["uid"]);
        json!({"apiVersion": "v1", "kind": kind, "name": name, "uid": uid, "blockOwnerDeletion": true})
    };
    json!({"metadata": {"name": name, "ownerReferences": owners.iter().map(reference).collect::<Vec<_>>()}})
}

/// Lets spawned tasks run until it holds.
pub fn until(holds: &dyn Fn() -> bool) {
    let wait = async {
        while !holds() {
            smol::Timer::after(Duration::from_millis(2)).await;
        }
    };
    block_on(timeout(Duration::from_secs(120), wait)).expect("it never came true");
}

fn code(reply: Reply<Answer>) -> u16 {
    reply.map_or_else(|failure| failure.code, |answer| answer.code)
}

fn version(object: &Value) -> u64 {
    tree::text(object, "metadata.resourceVersion").parse().unwrap()
}

impl Bench {
    pub fn new() -> Self {
        // Flushes to a busy disk would take most of the tests' time.
        Self::open(tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap())
    }

    fn open(dir: tempfile::TempDir) -> Self {
        let (dirs, events) = (Dirs::locate(Some(dir.path().into())).unwrap(), Recorder::new("n"));
        Self { store: block_on(Store::open(&dirs, Settings::default(), events.clone())).unwrap(), events, dir }
    }

    /// Nothing is saved on the way out, so this is also what a crash leaves.
    pub fn reopen(self) -> Self {
        Self::open(self.dir)
    }

    fn file(&self, name: &str) -> PathBuf {
        self.dir.path().join("store").join(name)
    }

    pub fn write(&self, at: &Address, write: Write) -> Reply<Answer> {
        block_on(self.store.write(at, write, Options::default()))
    }

    pub fn create(&self, resource: &'static Resource, object: &Value) -> Value {
        tree::parse(&self.write(&Address { name: None, ..at(resource, "") }, Write::Create(object)).unwrap().json)
    }

    pub fn patch(&self, at: &Address, patch: &Value) -> u16 {
        code(self.write(at, Write::Patch(PatchType::Strategic, patch)))
    }

    pub fn delete(&self, at: &Address, how: &Value) -> u16 {
        code(self.write(at, Write::Delete(how)))
    }

    /// Null if there is none.
    pub fn get(&self, at: &Address) -> Value {
        self.store.read(at).map_or(Value::Null, |json| tree::parse(&json))
    }

    /// As the node or a controller writes it.
    pub fn report(&self, at: &Address, status: Value) {
        block_on(self.store.patch(&at.clone().sub("status"), &json!({ "status": status }))).unwrap();
    }

    fn list(&self, resource: &'static Resource, selector: &Selector) -> Listing {
        self.store.select(&resource.all(), selector, 0, "").unwrap()
    }

    fn follow(&self, resource: &'static Resource, selector: &Selector) -> Follower {
        self.store.follow(&resource.all(), selector, Start::Now).unwrap()
    }

    /// Until the sender is dropped, each write to disk waits for a message from it.
    fn stall_disk(&self) -> async_channel::Sender<()> {
        let (sender, receiver) = async_channel::unbounded();
        self.store.0.gate.replace(Some(receiver));
        sender
    }
}

/// What the watcher has yet to read, as `TYPE name`.
fn drain(follower: &Follower) -> Vec<String> {
    let events = std::iter::from_fn(|| follower.ready().unwrap());
    events.map(|event| format!("{} {}", event.kind, tree::text(&tree::parse(&event.json), "metadata.name"))).collect()
}

#[test]
fn an_update_is_compare_and_set() {
    let (bench, web) = (Bench::new(), at(&PODS, "web"));
    let created = bench.create(&PODS, &pod("web", json!([])));
    assert_eq!((tree::text(&created, "status.phase"), tree::text(&created, "metadata.uid").len()), ("Pending", 36));
    let taken = bench.write(&PODS.within("default"), Write::Create(&pod("web", json!([])))).unwrap_err();
    assert_eq!((taken.code, &*taken.reason), (409, "AlreadyExists"));
    let watcher = bench.follow(&PODS, &Selector::default());
    assert_eq!(code(bench.write(&web, Write::Replace(&created))), 200);
    assert_eq!((bench.get(&web), drain(&watcher)), (created.clone(), vec![]));
    assert_eq!(bench.patch(&web, &json!({"metadata": {"labels": {"a": "b"}}})), 200);
    assert_eq!(code(bench.write(&web, Write::Replace(&created))), 409);
    assert_eq!(bench.patch(&web, &json!({"spec": {"nodeName": "n"}})), 422);
    assert_eq!(bench.patch(&web, &json!({"metadata": {"uid": "other"}})), 422);
    let stale = json!({"metadata": {"uid": "other"}, "status": {"phase": "Running"}});
    assert_eq!(bench.patch(&web.clone().sub("status"), &stale), 422);
    assert_eq!(drain(&watcher), ["MODIFIED web"]);
}

#[test]
fn only_a_clients_delete_marks_a_claim_for_erasure() {
    let bench = Bench::new();
    let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1"}}});
    bench.create(&CLAIMS, &json!({"metadata": {"name": "c", "annotations": {ERASE: "true"}}, "spec": spec}));
    let claim = at(&CLAIMS, "c");
    let is_marked = || bench.get(&claim)["metadata"]["annotations"].get(ERASE).is_some();
    bench.patch(&claim, &json!({"metadata": {"annotations": {ERASE: "true"}}}));
    block_on(bench.store.delete(&claim, &Value::Null)).unwrap();
    assert!(!is_marked() && tree::has(&bench.get(&claim), "metadata.deletionTimestamp"));
    bench.delete(&claim, &Value::Null);
    assert_eq!(bench.patch(&claim, &json!({"metadata": {"annotations": null}})), 200);
    assert!(is_marked());
}

#[test]
fn addresses_and_ports_run_out_and_come_back() {
    let mut bench = Bench::new();
    let settings = Settings { service_cidr: "10.96.0.0/29".parse().unwrap(), node_ports: 30000..=30001 };
    Rc::get_mut(&mut bench.store.0).unwrap().settings = settings;
    let create = |name: &str, kind: &str| {
        let service = json!({"metadata": {"name": name}, "spec": {"type": kind, "ports": [{"port": 80}]}});
        code(bench.write(&SERVICES.within("default"), Write::Create(&service)))
    };
    assert_eq!(["a", "b", "c"].map(|name| create(name, "NodePort")), [201, 201, 500]);
    assert_eq!(bench.patch(&at(&SERVICES, "a"), &json!({"spec": {"type": "ClusterIP"}})), 200);
    assert_eq!(create("c", "NodePort"), 201);
    assert_eq!(["d", "e", "f"].map(|name| create(name, "ClusterIP")), [201, 201, 500]);
    let freed = bench.get(&at(&SERVICES, "d"))["spec"]["clusterIP"].clone();
    bench.delete(&at(&SERVICES, "d"), &Value::Null);
    assert_eq!((create("f", "ClusterIP"), &bench.get(&at(&SERVICES, "f"))["spec"]["clusterIP"]), (201, &freed));
    bench.delete(&at(&SERVICES, "kubernetes"), &Value::Null);
    assert_eq!(bench.get(&at(&SERVICES, "kubernetes"))["spec"]["clusterIP"], "10.96.0.1");
}

#[test]
fn events_are_bounded_and_objects_limited() {
    let bench = Bench::new();
    for n in 0..520 {
        let about = json!({"kind": "Pod", "namespace": "default", "name": "p"});
        bench.create(&EVENTS, &json!({"metadata": {"name": format!("e{n}")}, "involvedObject": about}));
    }
    assert_eq!(bench.list(&EVENTS, &Selector::field("involvedObject.name", "p")).items.len(), 512);
    assert!(bench.get(&at(&EVENTS, "e7")).is_null() && !bench.get(&at(&EVENTS, "e8")).is_null());
    assert!(!bench.file("events").exists());

    let mut large = pod("large", json!([]));
    large["spec"]["containers"][0]["args"] = json!(["x".repeat(1600 << 10)]);
    assert_eq!(code(bench.write(&PODS.within("default"), Write::Create(&large))), 413);
    let deep = (0..120).fold(json!(1), |inner, _| json!({ "a": inner }));
    let revision = json!({"metadata": {"name": "r"}, "revision": 1, "data": deep});
    assert_eq!(code(bench.write(&api::REVISIONS.within("default"), Write::Create(&revision))), 400);
}

#[test]
fn a_pod_is_located_by_its_ip_and_first_port() {
    let bench = Bench::new();
    let mut web = pod("web", json!([{"containerPort": 8080}, {"containerPort": 9090}]));
    web["spec"]["containers"].as_array_mut().unwrap().insert(0, json!({"name": "portless", "image": "i"}));
    bench.create(&PODS, &web);
    bench.create(&PODS, &pod("bare", json!([])));
    for (ip, id, want) in [
        ("", "web", Err(400)),
        ("10.0.0.5", "web", Ok("10.0.0.5:8080")),
        ("10.0.0.5", "web:9090", Ok("10.0.0.5:9090")),
        ("10.0.0.5", "https:web:", Ok("10.0.0.5:8080")),
        ("10.0.0.5", "bare", Ok("10.0.0.5")),
        ("fd00::5", "web", Ok("[fd00::5]:8080")),
        ("fd00::5", "bare", Ok("[fd00::5]")),
        ("10.0.0.5", "ftp:web:21", Err(400)),
        ("10.0.0.5", "http:web:1:2", Err(400)),
        ("10.0.0.5", ":80", Err(400)),
        ("10.0.0.5", "web:70000", Err(400)),
        ("10.0.0.5", "other", Err(404)),
        ("127.0.0.1", "web", Err(400)),
        ("::ffff:127.0.0.1", "web", Err(400)),
        ("169.254.1.1", "web", Err(400)),
        ("fe80::1", "web", Err(400)),
        ("224.0.0.1", "web", Err(400)),
    ] {
        ["web", "bare"].iter().for_each(|name| bench.report(&at(&PODS, name), json!({"podIP": ip, "podIPs": null})));
        let found = bench.store.locate("default", id).map(|location| location.to_string());
        assert_eq!(found.as_deref().map_err(|failure| failure.code), want, "{id} at {ip}");
    }
}

/// Each body has one value replaced by one of another type, anywhere. Any answer will do, but a panic.
#[test]
fn no_body_panics_the_store() {
    fn spoil(value: &mut Value, random: &mut fastrand::Rng) {
        let child = match value {
            _ if random.u8(..5) == 0 => None,
            Value::Object(map) => random.choice(map.values_mut()),
            Value::Array(items) => random.choice(items.iter_mut()),
            _ => None,
        };
        let odd = [json!(null), json!(i64::MAX), json!(-1), json!("\u{20ac}/.."), json!([null]), json!({"$patch": 1})];
        match child {
            Some(child) => spoil(child, random),
            None => *value = random.choice(odd).unwrap(),
        }
    }
    let (bench, mut random) = (Bench::new(), fastrand::Rng::with_seed(5));
    let mut bound = pod("x", json!([{"containerPort": 1, "hostPort": 1}]));
    bound["spec"]["nodeName"] = "n".into();
    let service = json!({"metadata": {"name": "x"}, "spec": {"type": "LoadBalancer", "ports": [{"port": 80}]}});
    for (resource, seed) in [(&PODS, bound), (&SERVICES, service), (&NAMESPACES, named("x"))] {
        let (mut whole, address) = (bench.create(resource, &seed), at(resource, "x"));
        tree::take(&mut whole, "metadata.resourceVersion");
        for _ in 0..400 {
            let mut body = whole.clone();
            spoil(&mut body, &mut random);
            let how =
                json!({"gracePeriodSeconds": random.choice([i64::MAX, i64::MIN, 0]), "preconditions": body["status"]});
            let (at, write) = match random.u8(..5) {
                0 => (Address { name: None, ..address.clone() }, Write::Create(&body)),
                1 => (address.clone(), Write::Replace(&body)),
                2 => (address.clone().sub("status"), Write::Replace(&body)),
                3 => (address.clone(), Write::Patch(PatchType::Strategic, &body)),
                _ => (address.clone(), Write::Delete(&how)),
            };
            let answer = block_on(bench.store.write(&at, write, Options { dry_run: true, ..Options::default() }));
            if let Ok(answer) = answer {
                crate::model::Object::from_json(answer.json).unwrap();
            }
        }
    }
}
