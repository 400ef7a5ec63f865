//! A scheduler on the bench, with agent `a` on host `n`.

mod offers;
mod placing;
mod tasks;

use serde_json::json;

use super::*;
use crate::mesos::testing::{at, data, event, merged, new_pod, resources, settings};
use crate::model::text;

struct Bench {
    scheduler: Scheduler,
    now: u64,
    offers: u32,
    /// Whether the master receives calls.
    reachable: bool,
    calls: Vec<Value>,
    reports: Vec<String>,
    deadline: Option<Uptime>,
}

fn subscribed() -> Value {
    event("SUBSCRIBED", json!({"framework_id": {"value": "f"}, "heartbeat_interval_seconds": 3600.0}))
}

impl Bench {
    fn restarted(pods: &[Value]) -> Self {
        let (scheduler, calls, reports) = (Scheduler::new(settings(), "f", 1), Vec::new(), Vec::new());
        let mut bench = Self { scheduler, now: 0, offers: 0, reachable: true, calls, reports, deadline: None };
        bench.node(json!({}));
        pods.iter().for_each(|pod| bench.scheduler.put_pod(Pod::from_value(pod).unwrap()));
        bench.scheduler.event(&subscribed(), at(0));
        bench
    }

    fn new() -> Self {
        Self::restarted(&[])
    }

    /// With pod `web` launched.
    fn launched() -> (Self, String) {
        let mut bench = Self::new();
        bench.pod(&new_pod("web", json!({})));
        assert_eq!(bench.offer(json!({})), "tend, ACCEPT");
        let id = read_id(&bench.task()["task_id"]).to_owned();
        (bench, id)
    }

    fn poll(&mut self) -> String {
        let (mut said, actions);
        (said, (actions, self.deadline)) = (Vec::new(), self.scheduler.poll(at(self.now)));
        for action in actions {
            said.push(match action {
                Action::Call(call) => {
                    self.scheduler.called(&call, self.reachable, at(self.now));
                    self.calls.push(call.clone());
                    text(&call["type"]).to_owned()
                }
                Action::LookUp { request, .. } => format!("look up {}", request.at),
                Action::Tend(..) => "tend".into(),
                Action::Purge(pod, _) => format!("purge {}", pod.metadata.name),
                Action::Unschedulable(_, why) => {
                    self.reports.push(why);
                    "report".into()
                }
                Action::Scheduled(_, host) => format!("scheduled on {host}"),
                Action::Reconnect => "reconnect".into(),
            });
        }
        said.join(", ")
    }

    fn at(&mut self, seconds: u64) -> String {
        self.now = seconds;
        self.poll()
    }

    /// The seconds up to `end` at which it asks to be woken and then does `what`.
    fn times_of(&mut self, what: &str, end: u64) -> Vec<u64> {
        let mut times = Vec::new();
        loop {
            if self.poll().contains(what) {
                times.push(self.now);
            }
            // The outcome of a call may have brought a new deadline.
            self.poll();
            match self.deadline.map(|deadline| deadline.since(at(0)).as_secs()) {
                Some(next) if next <= end => self.now = next,
                _ => return times,
            }
        }
    }

    fn event(&mut self, kind: &str, details: Value) -> String {
        self.scheduler.event(&event(kind, details), at(self.now));
        self.poll()
    }

    /// Their ids are `o1`, `o2` and so on.
    fn offer(&mut self, changes: Value) -> String {
        self.offers += 1;
        let id = format!("o{}", self.offers);
        let offer = json!({"id": {"value": id}, "agent_id": {"value": "a"}, "hostname": "n", "resources": resources(2.0, 1024.0)});
        self.event("OFFERS", json!({"offers": [merged(offer, changes)]}))
    }

    fn status(&mut self, task: &str, state: &str, more: Value) -> String {
        let status = json!({"task_id": {"value": task}, "agent_id": {"value": "a"}, "state": state});
        self.event("UPDATE", json!({"status": merged(status, more)}))
    }

    fn pod(&mut self, pod: &Value) -> String {
        self.scheduler.put_pod(Pod::from_value(pod).unwrap());
        self.poll()
    }

    fn node(&mut self, changes: Value) {
        let node = Object::from_value(&merged(json!({"metadata": {"name": "n"}}), changes)).unwrap();
        self.scheduler.put_node("n", Some(&node));
    }

    /// The details of the last call of a type.
    fn last(&self, kind: &str) -> &Value {
        wire::open(self.calls.iter().rfind(|call| call["type"] == kind).unwrap()).1
    }

    fn task(&self) -> &Value {
        &self.last("ACCEPT")["operations"][0]["launch"]["task_infos"][0]
    }
}

#[test]
fn a_subscription_asks_for_failover_and_resumes_under_its_id() {
    let first = Scheduler::new(settings(), "", 1).subscription();
    let info = &first["subscribe"]["framework_info"];
    assert!(first["framework_id"].is_null() && info["id"].is_null() && info["checkpoint"] == true);
    assert!(info["failover_timeout"].as_u64() > Some(3_000_000_000) && info["role"] == "prod");
    let again = Bench::new().scheduler.subscription();
    assert_eq!([read_id(&again["framework_id"]), read_id(&again["subscribe"]["framework_info"]["id"])], ["f", "f"]);
}

#[test]
fn five_missed_heartbeats_break_the_link() {
    let mut bench = Bench::new();
    bench.event("SUBSCRIBED", json!({"framework_id": {"value": "f"}, "heartbeat_interval_seconds": 15.0}));
    bench.at(30);
    bench.event("HEARTBEAT", json!({}));
    assert_eq!(bench.times_of("reconnect", 1000), [105]);
}

#[test]
fn the_executor_id_follows_from_all_of_its_configuration() {
    let pod = |cpu| {
        Pod::from_value(&new_pod("s", json!({"spec": {"containers": [{"resources": {"limits": {"cpu": cpu}}}]}})))
    };
    let make = |program, arguments: &[&str], pods: &[Pod]| {
        Template::new(program, &Vec::from_iter(arguments.iter().map(|it| it.to_string())), pods).unwrap()
    };
    let templates = [
        make("/a", &["x", "y"], &[]),
        make("/b", &["x", "y"], &[]),
        make("/a", &["y", "x"], &[]),
        make("/a", &["x y"], &[]),
        make("/a", &["x", "y"], &[pod("1").unwrap()]),
        make("/a", &["x", "y"], &[pod("2").unwrap()]),
    ];
    assert_eq!(std::collections::BTreeSet::from_iter(templates.iter().map(|it| &it.id)).len(), templates.len());
    assert_eq!(make("/a", &["x", "y"], &[pod("2").unwrap()]).id, templates[5].id);
    assert!(templates[0].id.ends_with("_k8sm-executor") && templates[5].size.cpus == 2250);
}

#[test]
fn static_pods_get_limits_and_a_faulty_one_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, text: &str| std::fs::write(folder.path().join(name), text).unwrap();
    let read = || read_static_pods(folder.path(), Defaults::default());
    let good = "apiVersion: v1\nkind: Pod\nmetadata: {name: a}\nspec:\n  containers: [{name: a, image: a}]\n";
    write("a.yaml", good);
    write("a.yaml.bak", "not read");
    assert_eq!(Vec::from_iter(read().unwrap().iter().map(Size::limits_of)), [Size { cpus: 250, mem: 64_000 }]);
    for (text, want) in [
        ("apiVersion: v1\nkind: Secret\nmetadata: {name: a}\n".into(), "b.yaml:2: only Pods"),
        (good.replace(", image: a", ""), "b.yaml:5: spec.containers[0].image"),
        (good.replace("spec", "sepc"), "b.yaml:4"),
    ] {
        write("b.yaml", &text);
        assert!(read().unwrap_err().to_string().contains(want), "{:?}", read());
    }
    assert!(read_static_pods(&folder.path().join("missing"), Defaults::default()).is_err());
}
