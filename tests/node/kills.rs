//! `kill -9` at seeded random moments while pods come and go. `KILLS` sets how many, and `KILLS_SEED` the seed.
//!
//! Containers are their own witnesses: each notes its start in a file, and holds a lock for as long as it lives.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::harness::admin::Admin;
use crate::harness::image::{Image, Layer};
use crate::harness::{NODE_NAME, Process, TestNode, container_status, eventually, pod_manifest};
use crate::runtime_keeper::{id_of, keeper, kill_keeper};

const PODS: &str = "/api/v1/namespaces/default/pods";
const DEPLOYMENTS: &str = "/apis/apps/v1/namespaces/default/deployments";
const IMAGE: &str = "example.com/witness:1";
/// For static pods, and as many again for those of the API.
const PLACES: usize = 4;
const KILLS_BETWEEN_CENSUSES: u64 = 10;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Plain,
    /// With an init container, volumes, a host port, a probe, a hook and a pause process.
    Laden,
    /// It ignores SIGTERM.
    Stubborn,
    Job,
    /// It fails once, and then stays up.
    Shaky,
}

const KINDS: [Kind; 5] = [Kind::Plain, Kind::Laden, Kind::Stubborn, Kind::Job, Kind::Shaky];

struct Wanted {
    name: String,
    /// No two versions of any pod share one.
    token: String,
    kind: Kind,
}

struct Churn {
    node: TestNode,
    admin: Admin,
    random: fastrand::Rng,
    places: [Option<Wanted>; 2 * PLACES],
    replicas: usize,
    made: u16,
    /// Exit codes go with a keeper.
    loses_keepers: bool,
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}

/// A container that notes `token` as it starts, and its pod's name if another of that name is running.
fn witness(token: &str, then: &str) -> Value {
    let script =
        format!("exec 9>/w/lock-$POD; flock -n 9 || echo $POD >>/w/twice; echo {token} >>/w/starts; echo up; {then}");
    let env = json!([{"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}]);
    json!({"sh": script, "image": IMAGE, "env": env, "volumeMounts": [{"name": "w", "mountPath": "/w"}]})
}

impl Churn {
    fn spec(&self, kind: Kind, token: &str) -> Value {
        let polite = "trap exit TERM; sleep 9999 & wait";
        let main = match kind {
            Kind::Plain | Kind::Laden => witness(token, polite),
            Kind::Stubborn => witness(token, "exec sleep 9999"),
            Kind::Job => witness(token, "sleep 0.05; exit 3"),
            Kind::Shaky => witness(&format!("{token}-$(ls /e)"), &format!("mkdir /e/again && exit 1; {polite}")),
        };
        let volumes = json!([
            {"name": "w", "hostPath": {"path": self.node.files()}},
            {"name": "e", "emptyDir": {"medium": if kind == Kind::Laden { "Memory" } else { "" }}},
            {"name": "d", "downwardAPI": {"items": [{"path": "name", "fieldRef": {"fieldPath": "metadata.name"}}]}},
        ]);
        let policy = if kind == Kind::Job { "Never" } else { "Always" };
        let mut spec = json!({"restartPolicy": policy, "volumes": volumes, "containers": [main]});
        let main = &mut spec["containers"][0];
        main["volumeMounts"].as_array_mut().unwrap().push(json!({"name": "e", "mountPath": "/e"}));
        match kind {
            Kind::Stubborn => main["image"] = "host".into(),
            Kind::Laden => {
                let mount = json!({"name": "d", "mountPath": "/name", "subPath": "name"});
                main["volumeMounts"].as_array_mut().unwrap().push(mount);
                main["ports"] = json!([{"containerPort": 80, "hostPort": 10000 + self.made}]);
                main["resources"] = json!({"requests": {"cpu": "1m"}});
                main["readinessProbe"] =
                    json!({"exec": {"command": ["true"]}, "periodSeconds": 1, "timeoutSeconds": 60});
                main["lifecycle"] = json!({"preStop": {"exec": {"command": ["true"]}}});
                spec["shareProcessNamespace"] = true.into();
                spec["initContainers"] = json!([witness(&format!("{token}-init"), "true")]);
                spec["initContainers"][0]["name"] = "init".into();
            }
            _ => {}
        }
        spec
    }

    /// Empties a place, or puts a new pod in it. For a static pod that is an edit.
    fn put(&mut self, place: usize, kind: Option<Kind>) {
        self.made += 1;
        let (token, old) = (format!("t{}", self.made), self.places[place].take());
        let (spec, file) = (kind.map(|kind| self.spec(kind, &token)), format!("static{place}"));
        let name = if place < PLACES { format!("{file}-{NODE_NAME}") } else { token.clone() };
        if place >= PLACES {
            if let Some(old) = old {
                let options = if self.random.u8(..4) == 0 { json!({"gracePeriodSeconds": 0}) } else { json!({}) };
                self.admin.send(&self.node, "DELETE", &format!("{PODS}/{}", old.name), &options);
            }
            spec.into_iter().for_each(|spec| self.admin.send(&self.node, "POST", PODS, &pod_manifest(&name, spec)));
        } else if let Some(spec) = spec {
            self.node.add_pod(&file, spec);
        } else if old.is_some() {
            fs::remove_file(self.node.manifests().join(format!("{file}.json"))).unwrap();
        }
        self.places[place] = kind.map(|kind| Wanted { name, token, kind });
    }

    fn change_one_of(&mut self, places: std::ops::Range<usize>) {
        let (place, kind) = (self.random.usize(places), KINDS.get(self.random.usize(..=KINDS.len())).copied());
        self.put(place, kind);
    }

    fn deploy(&self) {
        let (labels, pod) = (json!({"app": "fleet"}), pod_manifest("", self.spec(Kind::Plain, "$POD")));
        let template = json!({"metadata": {"labels": labels}, "spec": pod["spec"]});
        let spec = json!({"replicas": 0, "selector": {"matchLabels": labels}, "template": template});
        self.admin.send(&self.node, "POST", DEPLOYMENTS, &json!({"metadata": {"name": "fleet"}, "spec": spec}));
    }

    fn scale(&mut self, replicas: usize) {
        self.admin.send(&self.node, "PATCH", &format!("{DEPLOYMENTS}/fleet"), &json!({"spec": {"replicas": replicas}}));
        self.replicas = replicas;
    }

    fn starts(&self) -> BTreeMap<String, usize> {
        let mut starts = BTreeMap::new();
        for token in fs::read_to_string(self.node.files().join("starts")).unwrap_or_default().lines() {
            *starts.entry(token.to_owned()).or_default() += 1;
        }
        starts
    }

    /// Whether the pod is the wanted version, and has got as far as it will.
    fn has_settled(&self, wanted: &Wanted, pod: &Value) -> bool {
        let (status, script) = (container_status(pod, "main"), &pod["spec"]["containers"][0]["command"][2]);
        let (end, starts) = (&status["state"]["terminated"], self.starts());
        let noted = |suffix: &str| starts.contains_key(&format!("{}{suffix}", wanted.token));
        script.as_str().unwrap().split([' ', '-']).any(|word| word == wanted.token)
            && match wanted.kind {
                Kind::Job if self.loses_keepers && end["reason"] == "Unknown" => true,
                Kind::Job => end["exitCode"] == 3 && noted(""),
                Kind::Shaky => status["ready"] == true && noted("-again"),
                _ => status["ready"] == true && noted(""),
            }
    }

    /// Waits until exactly the wanted pods exist, each with its own address, and no other container has a process.
    fn census(&self) {
        eventually("the wanted pods and no others", || {
            let pods = self.node.pods();
            let line = |pod: &Value| format!("{} {}", pod["metadata"]["name"], pod["status"]);
            let seen = || pods.iter().map(line).collect::<Vec<_>>().join("\n");
            let named = |name: &str| pods.iter().find(|pod| pod["metadata"]["name"] == name);
            let fleet = pods.iter().filter(|pod| pod["metadata"]["labels"]["app"] == "fleet");
            let wanted = || self.places.iter().flatten();
            if !(wanted().all(|one| named(&one.name).is_some_and(|pod| self.has_settled(one, pod)))
                && fleet.filter(|pod| container_status(pod, "main")["ready"] == true).count() == self.replicas
                && pods.len() == 1 + wanted().count() + self.replicas)
            {
                return Err(seen());
            }
            let running: Vec<_> = pods.iter().filter(|pod| container_status(pod, "main")["ready"] == true).collect();
            let addresses: BTreeSet<_> = running.iter().map(|pod| pod["status"]["podIP"].as_str().unwrap()).collect();
            assert_eq!(addresses.len(), running.len(), "an address is shared: {}", seen());
            let id = |pod: &&Value| container_status(pod, "main")["containerID"].as_str().unwrap().to_owned();
            let mut allowed: Vec<_> = running.iter().map(|pod| id(pod).rsplit('/').next().unwrap().into()).collect();
            allowed.push("/pause-".to_owned());
            let pauses = wanted().filter(|one| one.kind == Kind::Laden).count();
            let own = [self.node.agent().pid(), keeper(&self.node)];
            let others = self.node.processes().into_iter().filter(|pid| !own.contains(pid));
            let cgroups: Vec<_> =
                others.filter_map(|pid| fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()).collect();
            match cgroups.iter().find(|cgroup| !allowed.iter().any(|part| cgroup.contains(part))) {
                Some(cgroup) => Err(format!("an orphan in {cgroup}")),
                None if cgroups.iter().filter(|it| it.contains("/pause-")).count() != pauses => Err(cgroups.concat()),
                None => Ok(()),
            }
        });
        assert_eq!(fs::read_to_string(self.node.files().join("twice")).ok(), None, "these ran twice at once");
        // An init container whose exit code is lost has not succeeded.
        let may_repeat = |token: &str| self.loses_keepers && token.ends_with("-init");
        let repeated: Vec<_> = self.starts().into_iter().filter(|(token, n)| *n > 1 && !may_repeat(token)).collect();
        assert_eq!(repeated, [], "these were started again");
    }

    fn clear(&mut self) {
        (0..2 * PLACES).for_each(|place| self.put(place, None));
        self.scale(0);
        self.census();
    }

    /// All that a pod could leave behind. Its address is a file of the node's.
    fn holdings(&self) -> BTreeSet<String> {
        let mut held: BTreeSet<_> = self.node.leftovers().into_iter().filter(|it| !it.starts_with("process")).collect();
        self.node.inside(|| list_files(&self.node.state_dir(), &mut held));
        let pid = keeper(&self.node);
        let children = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap();
        held.extend((1..=children.split_whitespace().count()).map(|number| format!("child {number} of the keeper")));
        let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count();
        held.extend((1..=descriptors).map(|number| format!("descriptor {number} of the keeper")));
        held
    }

    /// One in four falls while the agent starts. The others follow changes, which `pace` lets get more or less far.
    fn kill_once(&mut self, pace: &mut Duration) {
        self.change_one_of(0..PLACES);
        if self.random.u8(..4) == 0 {
            let mut agent = Process::spawn(&mut self.node.agent_command());
            std::thread::sleep(pace.mul_f64(self.random.f64()));
            assert!(agent.ended().is_none(), "the agent ended by itself: {}", agent.stderr());
            return;
        }
        let began = Instant::now();
        self.node.start();
        *pace = (*pace * 3 + began.elapsed()) / 4;
        if self.random.u8(..3) == 0 {
            let replicas = self.random.usize(..3);
            self.scale(replicas);
        }
        self.change_one_of(PLACES..2 * PLACES);
        self.change_one_of(0..2 * PLACES);
        std::thread::sleep(pace.mul_f64(4.0 * self.random.f64().powi(2)));
        self.kill();
    }

    fn kill(&mut self) {
        if self.loses_keepers {
            kill_keeper(&self.node);
        }
        self.node.kill();
    }
}

/// A draft counts as its file, which has one at most. The store's marker is renamed at each start.
fn list_files(folder: &Path, found: &mut BTreeSet<String>) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let path = entry.path().display().to_string();
        found.insert(path.trim_end_matches(".tmp").split("versions-below-").next().unwrap().into());
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            list_files(&entry.path(), found);
        }
    }
}

fn churn(kills: u64, loses_keepers: bool) {
    let mut node = TestNode::new();
    let tools = Layer::new().programs(["sh", "flock", "sleep", "true", "ls", "mkdir"]);
    node.import(IMAGE, &Image::scratch().layer(tools).config("Env", json!(["PATH=/bin"])));
    let began = Instant::now();
    node.start();
    let (mut pace, admin) = (began.elapsed(), Admin::of(&node));
    let random = fastrand::Rng::with_seed(setting("KILLS_SEED", 1));
    let mut churn = Churn { node, admin, random, places: Default::default(), replicas: 0, made: 0, loses_keepers };
    churn.node.add_pod("steady", churn.spec(Kind::Plain, "steady"));
    let steady = id_of(&churn.node, "steady");

    // What the node holds after pods of every kind have come and gone undisturbed is the measure.
    churn.deploy();
    churn.scale(1);
    (2..).zip(KINDS).for_each(|(place, kind)| churn.put(place, Some(kind)));
    churn.census();
    churn.clear();
    let before = eventually("the node to come to rest", || {
        let held = churn.holdings();
        std::thread::sleep(Duration::from_millis(200));
        if held == churn.holdings() { Ok(held) } else { Err("a change".into()) }
    });

    churn.kill();
    for done in 1..=kills {
        churn.kill_once(&mut pace);
        if done % KILLS_BETWEEN_CENSUSES == 0 && done < kills {
            churn.node.start();
            churn.census();
            println!("all is in order after {done} kills and {} s", began.elapsed().as_secs());
            churn.kill();
        }
    }
    churn.node.start();
    churn.census();
    churn.clear();
    eventually("everything to be given back", || {
        let leaked: Vec<_> = churn.holdings().difference(&before).cloned().collect();
        if leaked.is_empty() { Ok(()) } else { Err(leaked.join("\n")) }
    });
    assert_eq!(id_of(&churn.node, "steady"), steady);
    println!("{kills} kills, {} changes, {} containers", churn.made, churn.starts().len());
}

#[test]
fn killed_agents_leave_no_duplicate_orphan_or_leak() {
    churn(setting("KILLS", 30), false);
}

#[test]
fn agents_killed_with_their_keepers_leave_no_duplicate_orphan_or_leak() {
    churn(setting("KILLS", 30) / 3, true);
}
