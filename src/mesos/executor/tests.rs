use serde_json::json;

use super::*;
use crate::mesos::resources::Size;
use crate::mesos::testing::{at, bound_pod, data, environment, event, failed, parsed, resources, task_pod};
use crate::model::text;

/// An executor with an agent that acknowledges every update at once.
struct Bench {
    executor: Executor,
    now: u64,
    local: Vec<Local>,
    published: Vec<Arc<Pod>>,
    requests: Vec<Request>,
    statuses: Vec<Value>,
    deadline: Option<Uptime>,
}

fn subscribed() -> Value {
    let agent = json!({"hostname": "n", "resources": resources(4.0, 4096.0)});
    let executor = json!({"executor_id": {"value": "e"}, "resources": resources(0.25, 128.0)});
    event("SUBSCRIBED", json!({"agent_info": agent, "executor_info": executor}))
}

fn launch(id: &str, pod: &Value) -> Value {
    event("LAUNCH", json!({"task": {"task_id": {"value": id}, "data": wire::bytes(pod.to_string().as_bytes())}}))
}

fn kill(id: &str) -> Value {
    event("KILL", json!({"task_id": {"value": id}}))
}

fn message(text: &str) -> Value {
    event("MESSAGE", json!({"data": wire::bytes(text.as_bytes())}))
}

impl Bench {
    fn new(limits: Limits) -> Self {
        let executor = Executor::new(environment(), limits, "n", 1, at(0));
        let (local, published, requests, statuses) = Default::default();
        let mut bench = Self { executor, now: 0, local, published, requests, statuses, deadline: None };
        assert_eq!(bench.event(&subscribed()), "describe");
        bench
    }

    fn starting() -> Self {
        let mut bench = Self::new(Limits::default());
        assert_eq!(bench.event(&launch("t1", &task_pod(json!({})))), "Create");
        assert_eq!(bench.answer(Verb::Create, Ok(None)), "TASK_STARTING create-binding-success");
        assert_eq!(bench.watch(Op::Update, json!({})), "");
        bench
    }

    fn running() -> Self {
        let mut bench = Self::starting();
        assert_eq!(bench.show(Phase::Running, false), "TASK_RUNNING pod-running:web_default");
        bench
    }

    fn poll(&mut self) -> String {
        let mut said = Vec::new();
        loop {
            let (actions, heard) = (self.executor.poll(&self.local, at(self.now)), self.statuses.len());
            self.deadline = actions.1;
            for action in actions.0 {
                said.push(match action {
                    Action::Call(call) => {
                        let status = &call["update"]["status"];
                        self.executor.event(&event("ACKNOWLEDGED", status.clone()), at(self.now));
                        self.statuses.push(status.clone());
                        format!("{} {}", text(&status["state"]), text(&status["message"]))
                    }
                    Action::Request(_, request) => {
                        self.requests.push(request.clone());
                        format!("{:?}", request.verb)
                    }
                    Action::Publish(pods) => {
                        self.published = pods;
                        continue;
                    }
                    Action::Describe(_) => "describe".into(),
                    Action::Stop { by, .. } => format!("stop within {:?}", by.since(at(self.now))),
                    Action::Exit => "exit".into(),
                });
            }
            if self.statuses.len() == heard {
                return said.join(", ");
            }
        }
    }

    fn at(&mut self, seconds: u64) -> String {
        self.now = seconds;
        self.poll()
    }

    fn event(&mut self, event: &Value) -> String {
        self.executor.event(event, at(self.now));
        self.poll()
    }

    fn answer(&mut self, verb: Verb, reply: Reply<Option<Object>>) -> String {
        self.executor.answered("t1", verb, &reply, at(self.now));
        self.poll()
    }

    fn watch(&mut self, op: Op, changes: Value) -> String {
        self.executor.watched(op, &[parsed(&bound_pod(changes))], at(self.now));
        self.poll()
    }

    fn show(&mut self, phase: Phase, released: bool) -> String {
        let status = Rc::new(PodStatus { phase, ..PodStatus::default() });
        self.local = vec![Local { uid: "uid-web".into(), status, released }];
        self.poll()
    }
}

#[test]
fn the_source_is_seen_before_any_task() {
    let (actions, _) = Executor::new(environment(), Limits::default(), "n", 1, at(0)).poll(&[], at(0));
    assert!(matches!(&actions[..], [Action::Publish(pods)] if pods.is_empty()));
}

#[test]
fn the_node_gets_what_the_executor_leaves_and_never_less_than_nothing() {
    let profile = Profile::read(&subscribed()["subscribed"]);
    let room = profile.room(Size::default());
    assert_eq!((room.cpus, room.memory_bytes()), (3750, 3968 << 20));
    assert_eq!(profile.room(Size { cpus: 50, mem: 0 }).cpus, 3800);
    let tiny = json!({"agent_info": {"resources": resources(0.1, 64.0)}, "executor_info": {"resources": resources(1.0, 128.0)}});
    assert_eq!(Profile::read(&tiny).room(Size::default()), Size::default());

    let mut bench = Bench::running();
    bench.executor.disconnected(at(1));
    bench.executor.event(&subscribed(), at(2));
    let (actions, _) = bench.executor.poll(&bench.local, at(2));
    assert!(matches!(&actions[..], [Action::Describe(again)] if *again == profile), "after an agent's restart");
}

#[test]
fn a_killed_task_is_reported_last() {
    let mut bench = Bench::running();
    assert_eq!(
        data(&bench.statuses[1]["data"]),
        json!({"metadata": {"name": "web_default"}, "status": {"phase": "Running"}})
    );
    assert_eq!(bench.event(&launch("t1", &task_pod(json!({})))), "", "a known task");
    assert_eq!(bench.event(&kill("t1")), "Delete");
    assert_eq!(bench.requests[1].body, json!({"preconditions": {"uid": "uid-web"}}), "the pod's own grace period");
    assert_eq!(bench.answer(Verb::Delete, Ok(None)), "");
    assert_eq!(bench.show(Phase::Failed, false), "");
    assert_eq!(bench.show(Phase::Failed, true), "TASK_KILLED pod-deleted");
    for late in [kill("t1"), message("task-lost:t1"), launch("t1", &task_pod(json!({})))] {
        assert_eq!(bench.event(&late), "");
    }
    assert_eq!((bench.watch(Op::Remove, json!({})), bench.published.len()), (String::new(), 0));
}

#[test]
fn a_kill_stops_the_pod_while_the_server_is_down() {
    let mut bench = Bench::running();
    let policy = json!({"task_id": {"value": "t1"}, "kill_policy": {"grace_period": {"nanoseconds": "2500000000"}}});
    assert_eq!(bench.event(&event("KILL", policy)), "Delete");
    let stopping = &bench.published[0].metadata;
    assert!(stopping.deletion_timestamp.is_some() && stopping.deletion_grace_period_seconds == Some(3));
    assert_eq!([bench.answer(Verb::Delete, failed(0)), bench.show(Phase::Failed, true)], ["", ""]);
    assert_eq!((bench.deadline, bench.at(2)), (Some(at(2)), "Delete".into()));
    assert_eq!(bench.requests[2].body["gracePeriodSeconds"], 3);
    assert_eq!(bench.answer(Verb::Delete, Ok(None)), "TASK_KILLED pod-deleted");
}

#[test]
fn a_kill_during_the_bind_waits_for_it() {
    let mut bench = Bench::new(Limits::default());
    bench.event(&launch("t1", &task_pod(json!({}))));
    assert_eq!(bench.event(&kill("t1")), "");
    assert_eq!(bench.answer(Verb::Create, Ok(None)), "Delete, TASK_STARTING create-binding-success");
    assert_eq!(bench.answer(Verb::Delete, Ok(None)), "TASK_KILLED pod-deleted");
}

#[test]
fn a_launch_that_cannot_succeed_fails_once() {
    let mut bench = Bench::new(Limits::default());
    for (index, pod) in
        [json!("text"), task_pod(json!({"kind": "Job"})), task_pod(json!({"spec": 7}))].iter().enumerate()
    {
        assert_eq!(bench.event(&launch(&index.to_string(), pod)), "TASK_FAILED unmarshal-task-data-failure");
    }
    assert_eq!(bench.event(&launch("t2", &task_pod(json!({})))), "TASK_FAILED create-binding-failure");
    let group = json!({"task_group": {"tasks": [{"task_id": {"value": "g"}}]}});
    assert_eq!(bench.event(&event("LAUNCH_GROUP", group)), "TASK_FAILED task-groups-unsupported");
    bench.event(&launch("t1", &task_pod(json!({}))));
    assert_eq!(bench.answer(Verb::Create, failed(409)), "TASK_FAILED create-binding-failure");
    assert_eq!([bench.event(&kill("t1")), bench.at(400)], ["", ""]);

    bench.executor.disconnected(at(400));
    assert_eq!(bench.event(&launch("t3", &task_pod(json!({})))), "", "updates wait for the agent");
    assert_eq!(bench.event(&subscribed()), "describe, TASK_FAILED executor-unregistered");
}

#[test]
fn an_agent_cannot_make_tasks_or_updates_pile_up() {
    let mut executor = Bench::new(Limits::default()).executor;
    for number in 0..6000 {
        let name = number.to_string();
        let metadata = json!({"name": name, "uid": name, "annotations": {(crate::mesos::TASK_ID): name}});
        let pod = if number <= MAX_TASKS { task_pod(json!({"metadata": metadata})) } else { json!(0) };
        executor.launch(&launch(&name, &pod)["launch"]["task"], at(0));
    }
    let updates = &executor.updates.unacknowledged()["unacknowledged_updates"];
    assert_eq!((executor.tasks.len(), items(updates).len()), (MAX_TASKS, 4096));
    assert_eq!(updates[0]["status"]["message"], "too-many-tasks");
}

#[test]
fn a_pod_that_ran_before_the_bind_was_answered_is_not_missed() {
    let mut bench = Bench::new(Limits::default());
    bench.event(&launch("t1", &task_pod(json!({}))));
    assert_eq!(bench.show(Phase::Running, false), "");
    assert_eq!(
        bench.answer(Verb::Create, Ok(None)),
        "TASK_STARTING create-binding-success, TASK_RUNNING pod-running:web_default"
    );
}

#[test]
fn a_pod_that_ends_ends_its_task_and_keeps_its_logs() {
    for (phase, want) in [(Phase::Succeeded, "TASK_FINISHED pod-succeeded"), (Phase::Failed, "TASK_FAILED pod-failed")]
    {
        let mut bench = Bench::starting();
        assert_eq!([bench.show(phase, true), bench.at(400)], ["", ""], "not before the server knows");
        assert_eq!(bench.watch(Op::Update, json!({"status": {"phase": phase.as_str()}})), want);
        assert_eq!(bench.published.len(), 1);
    }
}

#[test]
fn a_deleted_pod_kills_its_task_once_it_has_stopped() {
    let terminating = json!({"metadata": {"deletionTimestamp": "2030-01-01T00:00:00Z"}, "status": {"phase": "Failed"}});
    for (op, changes) in [(Op::Remove, json!({})), (Op::Update, terminating)] {
        let mut bench = Bench::running();
        assert_eq!(bench.watch(op, changes), "");
        assert_eq!(bench.show(Phase::Failed, true), "TASK_KILLED pod-deleted");
    }
}

#[test]
fn a_pod_that_is_slow_to_start_or_has_changed_its_containers_is_deleted() {
    let mut bench = Bench::starting();
    assert_eq!((bench.deadline, bench.at(299), bench.at(300)), (Some(at(300)), String::new(), "Delete".into()));
    assert_eq!(Bench::running().at(300), "");
    assert_eq!(Bench::running().watch(Op::Update, json!({"spec": {"containers": [{"name": "other"}]}})), "Delete");

    let mut patient = Bench::new(Limits { launch_grace: Duration::ZERO, ..Limits::default() });
    patient.event(&launch("t1", &task_pod(json!({}))));
    patient.answer(Verb::Create, Ok(None));
    assert_eq!((patient.watch(Op::Update, json!({})), patient.deadline), (String::new(), None));
}

#[test]
fn tasks_are_lost_when_there_is_nothing_to_kill_or_the_scheduler_says_so() {
    let mut bench = Bench::starting();
    assert_eq!([bench.event(&kill("t9")), bench.event(&kill("t9"))], ["TASK_LOST kill-pod-task", ""]);
    bench.event(&kill("t1"));
    assert_eq!(bench.answer(Verb::Delete, failed(404)), "TASK_LOST kill-pod-task");

    let mut bench = Bench::running();
    assert_eq!(bench.event(&message("task-lost:t1")), "Delete");
    assert_eq!([bench.answer(Verb::Delete, Ok(None)), bench.watch(Op::Remove, json!({}))], ["", ""]);
    assert_eq!(bench.show(Phase::Failed, true), "TASK_LOST task-lost-ack");
}

#[test]
fn kamikaze_spares_an_executor_that_has_tasks() {
    assert_eq!(Bench::running().event(&message("kamikaze")), "");
    assert_eq!(Bench::new(Limits::default()).event(&message("kamikaze")), "stop within 2.5s");
}

#[test]
fn a_shutdown_happens_once_and_fits_the_agents_grace() {
    let (mut bench, shutdown) = (Bench::running(), event("SHUTDOWN", json!({})));
    assert_eq!([bench.event(&shutdown), bench.event(&shutdown)], ["stop within 2.5s", ""]);
    assert_eq!([bench.event(&launch("t2", &task_pod(json!({})))), bench.show(Phase::Failed, true)], ["", ""]);
    assert!(bench.executor.registry.is_empty());
    bench.executor.stopped();
    assert_eq!(bench.poll(), "TASK_KILLED executor-shutdown, exit");

    let mut stuck = Bench::running();
    stuck.event(&shutdown);
    assert_eq!((stuck.deadline, stuck.at(4)), (Some(at(4)), "exit".into()));
}

#[test]
fn the_idle_timeout_starts_anew_after_each_task() {
    let mut bench = Bench::new(Limits::default());
    assert_eq!((bench.deadline, bench.at(1199)), (Some(at(1200)), String::new()));
    bench.event(&launch("t1", &task_pod(json!({}))));
    assert_eq!(bench.at(1300), "");
    bench.answer(Verb::Create, failed(409));
    assert_eq!([bench.at(2499), bench.at(2500)], ["", "stop within 2.5s"]);
    assert_eq!(Bench::new(Limits { idle_timeout: Duration::ZERO, ..Limits::default() }).deadline, None);
}

#[test]
fn pods_outlast_the_agent_for_the_recovery_timeout() {
    let mut bench = Bench::running();
    bench.executor.disconnected(at(10));
    assert_eq!([bench.at(909), bench.event(&subscribed()), bench.at(2000)], ["", "describe", ""]);
    bench.executor.disconnected(at(2000));
    assert_eq!([bench.at(2899), bench.at(2900)], ["", "stop within 2.5s"]);

    let mut bench = Bench::running();
    bench.executor.environment.recovery = Duration::ZERO;
    bench.executor.disconnected(at(0));
    assert_eq!(bench.poll(), "stop within 2.5s");
}

#[test]
fn updates_keep_their_order_and_their_uuid_until_acknowledged() {
    let mut bench = Bench::new(Limits::default());
    bench.show(Phase::Running, false);
    let Bench { mut executor, local, .. } = bench;
    executor.event(&launch("t1", &task_pod(json!({}))), at(0));
    executor.answered("t1", Verb::Create, &Ok(None), at(0));
    let sent = |executor: &mut Executor, seconds| -> Vec<Value> {
        let calls = executor.poll(&local, at(seconds)).0.into_iter();
        calls.filter_map(|action| if let Action::Call(call) = action { Some(call) } else { None }).collect()
    };
    let first = sent(&mut executor, 0);
    let status = &first[0]["update"]["status"];
    assert_eq!(
        (first.len(), &first[0]["executor_id"]["value"], &first[0]["framework_id"]["value"]),
        (1, &json!("e"), &json!("f"))
    );
    assert_eq!((text(&status["source"]), read_bytes(&status["uuid"]).len()), ("SOURCE_EXECUTOR", 16));
    assert_eq!([sent(&mut executor, 1), sent(&mut executor, 2)], [vec![], first.clone()]);

    let kept = |executor: &Executor, what: &str| items(&executor.subscription()["subscribe"][what]).to_vec();
    assert_eq!(kept(&executor, "unacknowledged_updates")[0]["status"], *status);
    assert_eq!(
        [kept(&executor, "unacknowledged_updates").len(), kept(&executor, "unacknowledged_tasks").len()],
        [2, 1]
    );
    executor.event(&event("ACKNOWLEDGED", status.clone()), at(2));
    assert_eq!(
        [kept(&executor, "unacknowledged_updates").len(), kept(&executor, "unacknowledged_tasks").len()],
        [1, 0]
    );
    assert_eq!(sent(&mut executor, 2)[0]["update"]["status"]["state"], "TASK_RUNNING");
}

#[test]
fn the_environment_is_read_as_the_agent_writes_it() {
    let read = |extra: &[(&str, &str)]| {
        let usual =
            [("MESOS_FRAMEWORK_ID", "f"), ("MESOS_EXECUTOR_ID", "e"), ("MESOS_AGENT_ENDPOINT", "127.0.0.1:5051")];
        Environment::read(&|name| {
            extra.iter().chain(&usual).find(|(key, _)| *key == name).map(|(_, value)| (*value).into())
        })
    };
    assert_eq!(read(&[("MESOS_CHECKPOINT", "1"), ("MESOS_RECOVERY_TIMEOUT", "15mins")]).unwrap().0, environment());
    assert_eq!(read(&[("MESOS_CHECKPOINT", "0")]).unwrap().0.recovery, Duration::ZERO);
    assert_eq!(read(&[("MESOS_EXECUTOR_AUTHENTICATION_TOKEN", "t")]).unwrap().1.authorization.unwrap(), "Bearer t");
    for wrong in [("MESOS_EXECUTOR_ID", ""), ("MESOS_SUBSCRIPTION_BACKOFF_MAX", "soon")] {
        assert!(read(&[wrong]).err().unwrap().to_string().contains(wrong.0));
    }
}
