//! Plays the pod's task and the runtime. Everything succeeds at once, except hooks, which never answer,
//! and the images `absent` and `unfit`. A container ends only when told to, or by SIGKILL.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

use crate::model::{ContainerStatus, ContainerUser, FromJson, Pod, PodStatus, RestartPolicy, ToJson};
use crate::node::lifecycle::{Action, Exit, Input, Launch, Lifecycle, Now, Obstacle, Run, State};
use crate::node::probe::Outcome;
use crate::sys::clock::{Timestamp, Uptime};

const BOOT: Uptime = Uptime(1_000_000);

pub struct Bench {
    pub life: Lifecycle,
    pub deadline: Option<Uptime>,
    pub healthy: bool,
    /// What the wall clock would have shown at the start.
    pub booted_at: i64,
    pub saves: u32,
    pub disk_writes: u32,
    pub loses_signals: bool,
    /// The last status of all that were shown, each checked as the API server checks it.
    shown: PodStatus,
    /// What really runs, and how often each container has been launched.
    pub running: Vec<usize>,
    pub launches: Vec<Option<u32>>,
    uptime: Uptime,
    saved: Value,
    lasting: Option<Value>,
    trace: Vec<String>,
}

impl Bench {
    pub fn new(spec: Value) -> Self {
        let pod = json!({"metadata": {"name": "p", "namespace": "ns", "uid": "u"}, "spec": spec});
        let pod = Arc::new(Pod::from_value(&pod).unwrap());
        let now = Now { uptime: BOOT, wall: Timestamp::default() };
        let mut bench = Self {
            launches: vec![None; pod.all_containers().count()],
            life: Lifecycle::new(pod.clone(), State::begin(&pod, None, &[], now.wall, BOOT), now),
            deadline: None,
            healthy: true,
            booted_at: 0,
            saves: 0,
            disk_writes: 0,
            loses_signals: false,
            shown: PodStatus::default(),
            running: Vec::new(),
            uptime: BOOT,
            saved: Value::Null,
            lasting: None,
            trace: Vec::new(),
        };
        bench.settle();
        bench
    }

    fn now(&self) -> Now {
        Now { uptime: self.uptime, wall: Timestamp::from_seconds(self.booted_at + self.elapsed().cast_signed()) }
    }

    fn elapsed(&self) -> u64 {
        self.uptime.since(BOOT).as_secs()
    }

    pub fn give(&mut self, input: Input) {
        self.life.handle(input, self.now());
        self.settle();
    }

    pub fn edit(&mut self, change: impl FnOnce(&mut Value)) {
        let mut pod = self.life.pod().to_value();
        change(&mut pod);
        self.give(Input::Updated(Arc::new(Pod::from_value(&pod).unwrap())));
    }

    pub fn exit(&mut self, name: &str, code: i32) {
        let index = self.life.pod().all_containers().position(|container| container.name == name).unwrap();
        let exit = self.end(index, code).expect("it is not running");
        self.give(exit);
    }

    fn end(&mut self, index: usize, code: i32) -> Option<Input> {
        self.running.remove(self.running.iter().position(|other| *other == index)?);
        let Now { uptime: finished, wall: finished_at } = self.now();
        Some(Input::Exited(
            index,
            Exit { code: Some(code), oom_killed: false, message: String::new(), finished_at, finished },
        ))
    }

    pub fn pass(&mut self, seconds: u64) {
        let until = self.uptime + Duration::from_secs(seconds);
        while let Some(deadline) = self.deadline.filter(|deadline| *deadline <= until) {
            assert!(deadline > self.uptime, "a deadline in the past would spin");
            self.uptime = deadline;
            self.settle();
        }
        self.uptime = until;
    }

    pub fn seconds_to_restart(&mut self, name: &str) -> u64 {
        let began = self.elapsed();
        self.exit(name, 1);
        while self.running.is_empty() {
            self.pass(1);
        }
        self.elapsed() - began
    }

    pub fn restart_agent(&mut self) {
        self.life = Lifecycle::new(self.life.pod().clone(), State::read(&self.saved).unwrap(), self.now());
        self.settle();
    }

    pub fn reboot(&mut self) {
        self.reboot_as(self.life.pod().clone());
    }

    fn reboot_as(&mut self, pod: Arc<Pod>) {
        let now = self.now();
        let lasting = self.lasting.as_ref().map(|record| State::read(record).unwrap());
        self.running.clear();
        self.life = Lifecycle::new(pod.clone(), State::begin(&pod, lasting, &self.launches, now.wall, now.uptime), now);
        self.settle();
    }

    /// A pod from an API server returns with the status that it was last given.
    pub fn reboot_in_cluster(&mut self) {
        let mut pod = self.life.pod().to_value();
        pod["status"] = self.shown.to_value();
        self.reboot_as(Arc::new(Pod::from_value(&pod).unwrap()));
    }

    fn show(&mut self) {
        let (status, policy) = (self.status(), self.life.pod().spec.restart_policy);
        for (old, new) in self.shown.container_statuses.iter().zip(&status.container_statuses) {
            let is_final = old.state.terminated.as_ref().is_some_and(|end| {
                policy == RestartPolicy::Never || (policy == RestartPolicy::OnFailure && end.exit_code == 0)
            });
            assert!(!is_final || new.state.terminated.is_some(), "{} may not leave its terminated state", new.name);
        }
        self.shown = status;
    }

    pub fn lasting(&self) -> Option<Value> {
        self.lasting.clone()
    }

    pub fn status(&mut self) -> PodStatus {
        self.life.status("192.0.2.1", self.now().wall)
    }

    pub fn container(&mut self, name: &str) -> ContainerStatus {
        self.status().all_containers().find(|status| status.name == name).unwrap().clone()
    }

    pub fn take_trace(&mut self) -> Vec<String> {
        std::mem::take(&mut self.trace)
    }

    fn settle(&mut self) {
        let mut answers = VecDeque::new();
        loop {
            let (actions, deadline) = self.life.poll(self.now());
            if self.life.take_changed() {
                self.show();
                (self.saved, self.saves) = (self.life.state().to_value(), self.saves + 1);
                let lasting = self.life.lasting().map(|state| state.to_value()).or(self.lasting.clone());
                self.disk_writes += u32::from(lasting != self.lasting);
                self.lasting = lasting;
            }
            for action in actions {
                if let Action::Cancel(index) = action {
                    answers.retain(
                        |answer| !matches!(answer, Input::Prepared(i, _) | Input::Probed(i, ..) if *i == index),
                    );
                }
                answers.extend(self.answer(action));
            }
            self.deadline = deadline;
            let Some(answer) = answers.pop_front() else { return };
            self.life.handle(answer, self.now());
        }
    }

    fn answer(&mut self, action: Action) -> Option<Input> {
        let (pod, now, elapsed) = (self.life.pod().clone(), self.now(), self.elapsed());
        let container = |index| pod.all_containers().nth(index).unwrap();
        let mut note = |what: &str, index, extra: &str| {
            self.trace.push(format!("{elapsed} {what} {}{extra}", container(index).name))
        };
        match action {
            Action::SetUpVolumes => return Some(Input::VolumesReady(Ok(()))),
            Action::CreateSandbox => return Some(Input::SandboxReady(Ok("10.0.0.2".into()))),
            Action::Prepare { index, .. } if container(index).image == "absent" => {
                note("no image", index, "");
                return Some(Input::Prepared(
                    index,
                    Err(Obstacle { reason: "ErrImagePull".into(), message: "404".into() }),
                ));
            }
            Action::Prepare { index, attempt } => {
                let (id, asked_image) = (format!("{index}-{attempt}"), container(index).image.clone());
                let run = Run { id, attempt, asked_image, stop_signal: 15, ..Run::default() };
                return Some(Input::Prepared(index, Ok(Box::new(run))));
            }
            Action::Launch(index) if container(index).image == "unfit" => {
                let obstacle = Obstacle { reason: "CreateContainerConfigError".into(), message: "no".into() };
                return Some(Input::NotLaunched(index, obstacle));
            }
            Action::Launch(index) => {
                note("launch", index, "");
                assert!(!self.running.contains(&index), "{} would run twice", container(index).name);
                self.running.push(index);
                self.launches[index] = Some(self.launches[index].map_or(0, |last| last + 1));
                let launch = Launch { started_at: now.wall, started: now.uptime, user: ContainerUser::default() };
                return Some(Input::Launched(index, Ok(launch)));
            }
            Action::Signal(index, signal) => {
                note("signal", index, &format!(" {signal}"));
                return if signal == 9 && !self.loses_signals { self.end(index, 137) } else { None };
            }
            Action::Probe(index, kind) => {
                let outcome = if self.healthy { Outcome::Success } else { Outcome::Failure("sick".into()) };
                return Some(Input::Probed(index, kind, outcome));
            }
            Action::TearDown => {
                assert!(self.running.is_empty(), "a running container would lose its sandbox");
                self.trace.push(format!("{elapsed} tear down"));
                return Some(Input::TornDown);
            }
            Action::PostStart(index) => note("postStart", index, ""),
            Action::PreStop(index) => note("preStop", index, ""),
            _ => {}
        }
        None
    }
}
