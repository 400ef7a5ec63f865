//! The workload controllers on a real store, with a node that is only played and a link that can lag or be cut.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use serde_json::{Value, json};

use super::{Context, cronjob, daemonset, deployment, job, replicaset};
use crate::api::{Address, Api, Change, Changes, PODS, Page, Reply, Resource, Selector, Watch};
use crate::model::Object;
use crate::store::Store;
use crate::store::tests::{Bench, at};
use crate::sys::clock::Uptime;
use crate::sys::task::{Boxed, Task, block_on, spawn};

/// Long enough ago for every back-off and `minReadySeconds` to have passed.
pub const LONG_AGO: &str = "2024-01-01T00:00:00Z";

pub struct Link {
    store: Store,
    /// While set, watches deliver nothing.
    pub is_lagging: Cell<bool>,
    /// How many more writes get through before the process is as good as killed.
    pub fuse: Cell<u32>,
    /// Such as `create pods` or `update jobs`.
    pub writes: RefCell<Vec<String>>,
    activity: Cell<u32>,
    in_flight: Cell<u32>,
}

impl Link {
    fn write<'a, T: 'a>(&'a self, verb: &'a str, at: &'a Address, call: Boxed<'a, T>) -> Boxed<'a, T> {
        Box::pin(async move {
            let Some(left) = self.fuse.get().checked_sub(1) else { return std::future::pending().await };
            self.fuse.set(left);
            self.writes.borrow_mut().push(format!("{verb} {}", at.resource.plural));
            self.in_flight.update(|count| count + 1);
            let reply = call.await;
            self.in_flight.update(|count| count - 1);
            self.activity.update(|count| count + 1);
            reply
        })
    }
}

impl Api for Rc<Link> {
    fn get<'a>(&'a self, at: &'a Address) -> Boxed<'a, Reply<Object>> {
        self.activity.update(|count| count + 1);
        self.store.get(at)
    }

    fn list<'a>(&'a self, at: &'a Address, selector: &'a Selector, next: &'a str) -> Boxed<'a, Reply<Page>> {
        self.store.list(at, selector, next)
    }

    fn watch(&self, at: &Address, selector: &Selector, version: &str) -> Reply<Watch> {
        let (watch, (sender, changes)) = (self.store.watch(at, selector, version)?, async_channel::unbounded());
        // The store would drop a watcher that lags.
        let pump = spawn(async move { while sender.try_send(watch.next().await).is_ok() {} });
        Ok(Watch(Box::new(Lagging { link: self.clone(), changes, _pump: pump })))
    }

    fn create<'a>(&'a self, at: &'a Address, object: &'a Value) -> Boxed<'a, Reply<Object>> {
        self.write("create", at, self.store.create(at, object))
    }

    fn update<'a>(&'a self, at: &'a Address, object: &'a Value) -> Boxed<'a, Reply<Object>> {
        self.write("update", at, self.store.update(at, object))
    }

    fn patch<'a>(&'a self, at: &'a Address, patch: &'a Value) -> Boxed<'a, Reply<Object>> {
        self.write("patch", at, self.store.patch(at, patch))
    }

    fn delete<'a>(&'a self, at: &'a Address, options: &'a Value) -> Boxed<'a, Reply<()>> {
        self.write("delete", at, self.store.delete(at, options))
    }
}

struct Lagging {
    link: Rc<Link>,
    changes: async_channel::Receiver<Reply<Option<Change>>>,
    _pump: Task,
}

impl Changes for Lagging {
    fn next(&self) -> Boxed<'_, Reply<Option<Change>>> {
        Box::pin(async {
            let change = self.changes.recv().await.unwrap();
            while self.link.is_lagging.get() && !self.link.writes.borrow().is_empty() {
                smol::Timer::after(Duration::from_millis(1)).await;
            }
            self.link.activity.update(|count| count + 1);
            change
        })
    }
}

pub struct World {
    pub bench: Bench,
    pub link: Rc<Link>,
    tasks: Vec<Task>,
}

impl World {
    /// The controllers run only inside `settle` and `until`.
    pub fn new() -> Self {
        Self::on(Bench::new())
    }

    fn on(bench: Bench) -> Self {
        let (is_lagging, writes, activity, in_flight) = Default::default();
        let (store, fuse) = (bench.store.clone(), Cell::new(u32::MAX));
        let link = Rc::new(Link { store, is_lagging, fuse, writes, activity, in_flight });
        Self { bench, link, tasks: Vec::new() }
    }

    /// Like a kill and a new start, at which the node publishes its pods' status before any controller runs.
    pub fn restart(self) -> Self {
        self.link.fuse.set(0);
        self.link.is_lagging.set(false);
        self.drain();
        let pods = self.all(&PODS);
        drop(self.tasks);
        let world = Self::on(self.bench.reopen());
        pods.iter().for_each(|pod| world.bench.report(&at(&PODS, name(pod)), pod["status"].clone()));
        world
    }

    /// Runs the controllers until they wait for a change or a timer.
    pub fn settle(&mut self) {
        if self.tasks.is_empty() {
            let context = || Context::new(Rc::new(self.link.clone()), self.bench.events.clone());
            self.tasks = vec![spawn(replicaset::run(context())), spawn(deployment::run(context()))];
            self.tasks.extend([spawn(daemonset::run(context())), spawn(job::run(context()))]);
            self.tasks.push(spawn(cronjob::run(context())));
        }
        self.drain();
    }

    fn drain(&self) {
        block_on(async {
            let mut quiet = 0;
            while quiet < 20 {
                let before = self.link.activity.get();
                if self.link.in_flight.get() > 0 || quiet == 0 {
                    smol::Timer::after(Duration::from_millis(1)).await;
                }
                smol::future::yield_now().await;
                quiet =
                    if self.link.activity.get() == before && self.link.in_flight.get() == 0 { quiet + 1 } else { 0 };
            }
        });
    }

    pub fn until(&mut self, what: &str, holds: &dyn Fn(&Self) -> bool) {
        let deadline = Uptime::now() + Duration::from_secs(600);
        loop {
            self.settle();
            if holds(self) {
                return;
            }
            assert!(Uptime::now() < deadline, "gave up waiting for {what}: {:#?}", self.reasons());
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    pub fn all(&self, resource: &'static Resource) -> Vec<Value> {
        let listing = self.bench.store.select(&resource.all(), &Selector::default(), 0, "").unwrap();
        listing.items.iter().map(|json| serde_json::from_str(json).unwrap()).collect()
    }

    pub fn status(&self, resource: &'static Resource, name: &str) -> Value {
        self.bench.get(&at(resource, name))["status"].clone()
    }

    pub fn change(&self, resource: &'static Resource, name: &str, patch: Value) {
        assert_eq!(self.bench.patch(&at(resource, name), &patch), 200, "{patch}");
    }

    pub fn set_image(&self, resource: &'static Resource, name: &str, image: &str) {
        self.change(resource, name, json!({"spec": {"template": template(image)}}));
    }

    pub fn count(&self, write: &str) -> usize {
        self.link.writes.borrow().iter().filter(|made| *made == write).count()
    }

    pub fn reasons(&self) -> Vec<String> {
        self.bench.events.list().iter().map(|event| event["reason"].as_str().unwrap().into()).collect()
    }

    /// Does the next thing that a scheduler and a node would. The image `bad` never gets ready.
    pub fn advance(&self, pod: &Value) {
        let (address, phase) = (at(&PODS, name(pod)), &pod["status"]["phase"]);
        if is_terminating(pod) {
            if pod["spec"]["nodeName"].is_string() && phase != "Succeeded" && phase != "Failed" {
                self.end(pod, 137);
            }
            self.bench.delete(&address, &json!({"gracePeriodSeconds": 0}));
        } else if pod["spec"]["nodeName"].is_null() {
            let binding = json!({"metadata": {"name": name(pod)}, "target": {"kind": "Node", "name": "n"}});
            // A controller may have deleted it since the list.
            let _ = block_on(self.bench.store.create(&address.sub("binding"), &binding));
        } else if phase == "Pending" {
            let ready = if image(pod) == "bad" { "False" } else { "True" };
            let conditions = json!([{"type": "Ready", "status": ready, "lastTransitionTime": LONG_AGO}]);
            self.report(pod, json!({"phase": "Running", "conditions": conditions}));
        }
    }

    pub fn advance_all(&self) {
        self.all(&PODS).iter().for_each(|pod| self.advance(pod));
    }

    pub fn end(&self, pod: &Value, code: i32) {
        self.report(pod, ended(code, LONG_AGO));
    }

    fn report(&self, pod: &Value, status: Value) {
        let reply = block_on(self.bench.store.patch(&at(&PODS, name(pod)).sub("status"), &json!({ "status": status })));
        assert!(reply.as_ref().err().is_none_or(|failure| failure.code == 404), "{reply:?}");
    }
}

pub fn ended(code: i32, when: &str) -> Value {
    let state = json!({"terminated": {"exitCode": code, "finishedAt": when}});
    json!({
        "phase": if code == 0 { "Succeeded" } else { "Failed" },
        "conditions": [{"type": "Ready", "status": "False"}],
        "containerStatuses": [{"name": "c", "state": state}],
    })
}

pub fn template(image: &str) -> Value {
    json!({"metadata": {"labels": {"app": "a"}}, "spec": {"containers": [{"name": "c", "image": image}]}})
}

/// An owner called `a` with a template and a selector, and whatever else `spec` gives.
pub fn workload(image: &str, mut spec: Value) -> Value {
    spec["selector"] = json!({"matchLabels": {"app": "a"}});
    spec["template"] = template(image);
    json!({"metadata": {"name": "a"}, "spec": spec})
}

pub fn name(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap()
}

pub fn image(pod: &Value) -> &str {
    pod["spec"]["containers"][0]["image"].as_str().unwrap()
}

pub fn is_terminating(pod: &Value) -> bool {
    pod["metadata"]["deletionTimestamp"].is_string()
}

pub fn is_serving(pod: &Value) -> bool {
    pod["status"]["phase"] == "Running" && image(pod) != "bad" && !is_terminating(pod)
}

/// The reason of a condition, or an empty string.
pub fn reason<'a>(status: &'a Value, kind: &str) -> &'a str {
    let mut conditions = status["conditions"].as_array().into_iter().flatten();
    conditions.find(|it| it["type"] == kind).and_then(|it| it["reason"].as_str()).unwrap_or_default()
}

/// Maps are merged, and anything else is replaced.
pub fn merged(mut base: Value, changes: &Value) -> Value {
    for (field, change) in changes.as_object().unwrap() {
        base[field] = if change.is_object() { merged(base[field].take(), change) } else { change.clone() };
    }
    base
}
