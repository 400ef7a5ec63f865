//! Kubernetes' part: the API server's pods and watches, and the node under each executor.

use std::rc::Rc;
use std::sync::Arc;

use serde_json::{Value, json};

use super::{AGENTS, World};
use crate::api::Reply;
use crate::config::Op;
use crate::mesos::executor::Local;
use crate::mesos::host::Host;
use crate::mesos::request::{Request, Verb};
use crate::mesos::scheduler::Scheduler;
use crate::mesos::testing::{failed, found, merged, parsed};
use crate::model::{Object, Phase, Pod, PodStatus, RestartPolicy, text};

pub struct Running {
    pod: Arc<Pod>,
    phase: Phase,
    /// The executor no longer lists it.
    dropped: bool,
}

impl Running {
    pub fn view(&self) -> Local {
        let status = Rc::new(PodStatus { phase: self.phase, ..PodStatus::default() });
        Local { uid: self.pod.metadata.uid.clone(), status, released: self.phase.is_terminal() }
    }
}

pub fn show_node(scheduler: &mut Scheduler, node: &Value) {
    scheduler.put_node(text(&node["metadata"]["name"]), Some(&Object::from_value(node).unwrap()));
}

impl World {
    pub(super) fn register(&mut self, host: &Host) {
        if self.nodes.iter().all(|node| node["metadata"]["name"] != host.name.as_str()) {
            let node = host.register(None, &Default::default(), Default::default()).unwrap().body;
            show_node(self.scheduler(), &node);
            self.nodes.push(node);
        }
    }

    fn watch(&mut self, watcher: usize, step: impl Fn(&mut World) + 'static) {
        let delay = self.random.u64(..1500).max(self.watches[watcher].since(self.now).as_millis().try_into().unwrap());
        self.watches[watcher] = self.now + std::time::Duration::from_millis(delay);
        self.after(delay, Rc::new(step));
    }

    fn announce(&mut self, op: Op, value: &Value) {
        let (pod, generation) = (parsed(value), self.generation);
        if let Some(index) = pod.spec.node_name.strip_prefix('n').map(|index| index.parse::<usize>().unwrap()) {
            let (pods, run) = ([pod.clone()], self.agents[index].run);
            self.watch(index, move |world| {
                world.executor(index, run, &|executor, now| executor.watched(op, &pods, now))
            });
        }
        self.watch(AGENTS, move |world| match (world.now, op) {
            _ if world.generation != generation => {}
            (now, Op::Remove) => world.scheduler().remove_pod(&pod.metadata, now),
            _ => world.scheduler().put_pod(Pod::clone(&pod)),
        });
    }

    pub(super) fn relist(&mut self, index: usize) {
        let here = self.pods.values().filter(|pod| pod["spec"]["nodeName"] == format!("n{index}"));
        let (pods, run) = (Vec::from_iter(here.map(parsed)), self.agents[index].run);
        self.watch(index, move |world| {
            world.executor(index, run, &|executor, now| executor.watched(Op::Set, &pods, now))
        });
    }

    pub(super) fn put_pod(&mut self, pod: Value) {
        self.announce(Op::Update, &pod);
        self.pods.insert(text(&pod["metadata"]["name"]).into(), pod);
    }

    fn change_pod(&mut self, name: &str, changes: Value) {
        if let Some(new) =
            self.pods.get(name).map(|old| merged(old.clone(), changes)).filter(|new| *new != self.pods[name])
        {
            self.put_pod(new);
        }
    }

    pub(super) fn remove_pod(&mut self, name: &str) {
        if let Some(pod) = self.pods.remove(name) {
            self.announce(Op::Remove, &pod);
        }
    }

    pub(super) fn delete_pod(&mut self, name: &str, by_force: bool) {
        let needs_node = |pod: &Value| !pod["spec"]["nodeName"].is_null() && !parsed(pod).status.phase.is_terminal();
        if by_force || !self.pods.get(name).is_some_and(needs_node) {
            return self.remove_pod(name);
        }
        self.change_pod(
            name,
            json!({"metadata": {"deletionTimestamp": "2030-01-01T00:00:00Z", "deletionGracePeriodSeconds": 30}}),
        );
    }

    /// Either the request or its answer may be lost. The caller always hears of that.
    pub(super) fn request(
        &mut self,
        request: Request,
        answered: impl Fn(&mut World, &Reply<Option<Object>>) + 'static,
    ) {
        let (answered, fate, delay) = (Rc::new(answered), self.random.u8(..10), self.random.u64(..600));
        let arrive = move |world: &mut World| {
            let reply = if fate == 0 { failed(0) } else { world.serve(&request) };
            let (reply, answered, delay) =
                (if fate == 1 { failed(0) } else { reply }, answered.clone(), world.random.u64(..600));
            world.after(delay, Rc::new(move |world| answered(world, &reply)));
        };
        self.after(delay, Rc::new(arrive));
    }

    fn serve(&mut self, Request { verb, at, body }: &Request) -> Reply<Option<Object>> {
        let name = at.name.as_deref().unwrap();
        let Some(pod) = self.pods.get(name) else { return failed(404) };
        let annotations = json!({"metadata": {"annotations": body["metadata"]["annotations"]}});
        match verb {
            Verb::Get => return found(pod),
            Verb::Create if !pod["spec"]["nodeName"].is_null() => return failed(409),
            Verb::Create => {
                self.change_pod(name, merged(annotations, json!({"spec": {"nodeName": body["target"]["name"]}})))
            }
            Verb::Patch => self.change_pod(name, annotations),
            Verb::Delete => self.delete_pod(name, false),
        }
        Ok(None)
    }

    pub(super) fn run_pods(&mut self, index: usize, pods: &[Arc<Pod>]) {
        let agent = &mut self.agents[index];
        agent.pods.values_mut().for_each(|running| running.dropped = true);
        for pod in pods {
            assert_ne!(pod.spec.containers[0].ports[0].host_port, 0, "a pod has lost its port");
            // A pod that has ended stays so.
            let phase = agent.pods.get(&pod.metadata.name).map_or(pod.status.phase, |running| running.phase);
            agent.pods.insert(pod.metadata.name.clone(), Running { pod: pod.clone(), phase, dropped: false });
        }
        agent.due = Some(self.now);
    }

    pub(super) fn node_second(&mut self, index: usize) {
        for name in Vec::from_iter(self.agents[index].pods.keys().cloned()) {
            let (agent, luck) = (&mut self.agents[index], self.random.u8(..10));
            let running = agent.pods.get_mut(&name).unwrap();
            let (before, stops) = (running.phase, running.dropped || running.pod.metadata.deletion_timestamp.is_some());
            running.phase = match before {
                Phase::Pending | Phase::Running if stops && luck < 5 => Phase::Failed,
                Phase::Pending if !stops && luck < 5 => Phase::Running,
                Phase::Running if !stops && luck == 0 && running.pod.spec.restart_policy == RestartPolicy::Never => {
                    Phase::Succeeded
                }
                phase => phase,
            };
            let (phase, dropped) = (running.phase, running.dropped);
            if phase != before {
                agent.due = Some(self.now);
                assert!(phase != Phase::Running || self.started.insert(name.clone()), "pod {name} is run twice");
            }
            if dropped {
                agent.pods.retain(|other, _| *other != name || !phase.is_terminal());
            } else if self
                .pods
                .get(&name)
                .is_some_and(|pod| phase.is_terminal() && !pod["metadata"]["deletionTimestamp"].is_null())
            {
                self.remove_pod(&name);
            } else if phase != before {
                self.change_pod(
                    &name,
                    json!({"status": {"phase": phase.as_str(), "startTime": "2030-01-01T00:00:00Z"}}),
                );
            }
        }
    }
}
