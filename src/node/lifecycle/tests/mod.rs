//! The lifecycle against a simulated runtime, on simulated time.

mod bench;
mod random;

use serde_json::json;

use super::{Cause, Input};
use crate::model::Phase;
use bench::Bench;

#[test]
fn restarts_follow_the_policy() {
    for (policy, code, restarts, phase) in [
        ("Never", 0, 0, Phase::Succeeded),
        ("Never", 1, 0, Phase::Failed),
        ("OnFailure", 0, 0, Phase::Succeeded),
        ("OnFailure", 1, 1, Phase::Running),
        ("Always", 0, 1, Phase::Running),
    ] {
        let mut bench = Bench::new(json!({"restartPolicy": policy, "containers": [{"name": "a"}]}));
        bench.exit("a", code);
        assert_eq!((bench.container("a").restart_count, bench.status().phase), (restarts, phase), "{policy} {code}");
        assert_eq!(bench.life.is_released(), phase.is_terminal());
    }
}

#[test]
fn the_crash_back_off_doubles_to_five_minutes_and_a_long_run_forgives() {
    let mut bench = Bench::new(json!({"containers": [{"name": "a"}]}));
    let record = bench.lasting();
    let delays: Vec<u64> = (0..8).map(|_| bench.seconds_to_restart("a")).collect();
    assert_eq!(delays, [0, 10, 20, 40, 80, 160, 300, 300]);
    assert_eq!(bench.lasting(), record, "a crash loop must not change what is on disk");
    bench.exit("a", 3);
    let status = bench.container("a");
    assert_eq!(status.state.waiting.unwrap().message, "back-off 5m0s restarting failed container=a pod=p_ns(u)");
    assert_eq!(status.last_state.terminated.unwrap().exit_code, 3);
    bench.pass(300 + 600);
    assert_eq!([bench.seconds_to_restart("a"), bench.seconds_to_restart("a")], [0, 10]);
}

#[test]
fn an_idle_pod_asks_for_no_wake_up() {
    assert_eq!(Bench::new(json!({"containers": [{"name": "a"}, {"name": "b"}]})).deadline, None);
}

#[test]
fn init_containers_run_in_order_and_a_failure_under_never_ends_the_pod() {
    let spec = json!({"restartPolicy": "Never", "initContainers": [{"name": "i"}, {"name": "j"}], "containers": [{"name": "a"}]});
    let mut bench = Bench::new(spec);
    assert_eq!(bench.take_trace(), ["0 launch i"]);
    bench.exit("i", 0);
    assert_eq!(bench.status().condition("Initialized").unwrap().message, "containers with incomplete status: [j]");
    bench.exit("j", 7);
    assert_eq!(bench.take_trace(), ["0 launch j", "0 tear down"]);
    assert_eq!(bench.status().phase, Phase::Failed);
    assert_eq!(bench.container("a").state.waiting.unwrap().reason, "PodInitializing");
}

#[test]
fn sidecars_stop_last_and_in_reverse_within_the_pods_grace_period() {
    let sidecar = |name| json!({"name": name, "restartPolicy": "Always"});
    let mut bench = Bench::new(json!({"initContainers": [sidecar("s"), sidecar("t")], "containers": [{"name": "a"}]}));
    assert_eq!(bench.take_trace(), ["0 launch s", "0 launch t", "0 launch a"]);
    bench.give(Input::End(Cause::Removed));
    bench.pass(5);
    bench.exit("a", 0);
    bench.pass(60);
    let want = ["0 signal a 15", "5 signal t 15", "30 signal s 15", "30 signal t 9", "32 signal s 9", "32 tear down"];
    assert_eq!(bench.take_trace(), want);
    assert_eq!(bench.status().phase, Phase::Succeeded);
}

#[test]
fn a_stuck_hook_uses_the_grace_period_and_leaves_two_seconds() {
    let hooked = json!({"name": "a", "lifecycle": {"preStop": {"sleep": {"seconds": 99}}}});
    let mut bench = Bench::new(json!({"terminationGracePeriodSeconds": 8, "containers": [hooked]}));
    bench.give(Input::End(Cause::Removed));
    bench.pass(60);
    assert_eq!(bench.take_trace(), ["0 launch a", "0 preStop a", "8 signal a 15", "10 signal a 9", "10 tear down"]);
}

#[test]
fn a_second_delete_can_only_shorten_the_grace_period() {
    let mut bench = Bench::new(json!({"containers": [{"name": "a"}]}));
    for grace in [600, 5, 900] {
        bench.edit(|pod| {
            pod["metadata"]["deletionTimestamp"] = json!("2030-01-01T00:00:00Z");
            pod["metadata"]["deletionGracePeriodSeconds"] = json!(grace);
        });
        bench.pass(1);
    }
    bench.pass(60);
    assert_eq!(bench.take_trace(), ["0 launch a", "0 signal a 15", "6 signal a 9", "6 tear down"]);
}

#[test]
fn a_post_start_hook_holds_back_the_next_container_and_its_failure_kills() {
    let hooked = json!({"name": "a", "lifecycle": {"postStart": {"sleep": {"seconds": 1}}}});
    let mut bench = Bench::new(json!({"restartPolicy": "Never", "containers": [hooked, {"name": "b"}]}));
    assert_eq!(bench.take_trace(), ["0 launch a", "0 postStart a"]);
    assert_eq!(bench.container("a").state.waiting.unwrap().reason, "ContainerCreating");
    bench.give(Input::PostStartDone(0, Err("no".into())));
    assert_eq!(bench.take_trace(), ["0 signal a 15", "0 launch b"]);
}

#[test]
fn probes_follow_their_thresholds() {
    let probe =
        |failures, successes| json!({"periodSeconds": 5, "failureThreshold": failures, "successThreshold": successes});
    let container =
        json!({"name": "a", "startupProbe": probe(9, 1), "readinessProbe": probe(1, 2), "livenessProbe": probe(3, 1)});
    let mut bench = Bench::new(json!({"restartPolicy": "OnFailure", "containers": [container]}));
    let seen = |bench: &mut Bench| (bench.container("a").started.unwrap(), bench.container("a").ready);
    bench.healthy = false;
    bench.pass(20);
    assert_eq!(seen(&mut bench), (false, false));
    bench.healthy = true;
    bench.pass(5);
    assert_eq!(seen(&mut bench), (true, false));
    bench.pass(5);
    assert_eq!(seen(&mut bench), (true, true));
    let saves = bench.saves;
    bench.pass(100);
    assert_eq!(bench.saves, saves, "passing probes must write nothing");
    bench.healthy = false;
    bench.pass(15);
    assert_eq!(seen(&mut bench), (true, false));
    bench.exit("a", 0);
    assert_eq!(bench.take_trace(), ["0 launch a", "145 signal a 15", "145 launch a"], "even a clean exit restarts");
}

#[test]
fn failed_pulls_back_off_and_a_new_image_is_tried_at_once() {
    let mut bench = Bench::new(json!({"containers": [{"name": "a", "image": "absent"}, {"name": "b"}]}));
    assert_eq!(bench.container("a").state.waiting.unwrap().reason, "ErrImagePull");
    bench.pass(69);
    assert_eq!(bench.container("a").state.waiting.unwrap().reason, "ImagePullBackOff");
    assert_eq!(bench.status().phase, Phase::Pending);
    bench.edit(|pod| pod["spec"]["containers"][0]["image"] = json!("present"));
    assert_eq!(bench.take_trace(), ["0 no image a", "0 launch b", "10 no image a", "30 no image a", "69 launch a"]);
}

#[test]
fn a_new_image_restarts_that_container_even_under_never() {
    let mut bench = Bench::new(json!({"restartPolicy": "Never", "containers": [{"name": "a"}, {"name": "b"}]}));
    bench.edit(|pod| pod["spec"]["containers"][1]["image"] = json!("new"));
    bench.exit("b", 143);
    assert_eq!(bench.take_trace(), ["0 launch a", "0 launch b", "0 signal b 15", "0 launch b"]);
}

#[test]
fn the_deadline_fails_the_pod_once_its_containers_have_stopped() {
    let mut bench = Bench::new(json!({"activeDeadlineSeconds": 12, "containers": [{"name": "a"}]}));
    bench.pass(12);
    assert_eq!(bench.status().phase, Phase::Running);
    bench.exit("a", 0);
    assert_eq!((bench.status().phase, bench.status().reason.as_str()), (Phase::Failed, "DeadlineExceeded"));
    bench.reboot();
    assert_eq!((bench.status().phase, bench.status().reason.as_str()), (Phase::Failed, "DeadlineExceeded"));
}

#[test]
fn the_deadline_keeps_the_time_before_each_stop_of_the_node_but_not_before_a_power_cut() {
    let mut bench = Bench::new(json!({"activeDeadlineSeconds": 100, "containers": [{"name": "a"}]}));
    for is_orderly in [true, false, true] {
        bench.pass(30);
        if is_orderly {
            bench.give(Input::End(Cause::Halted));
            bench.exit("a", 0);
        }
        bench.reboot();
    }
    bench.take_trace();
    bench.pass(40);
    assert_eq!(bench.take_trace(), ["130 signal a 15"]);
}

#[test]
fn no_setting_of_the_clock_moves_a_back_off_a_deadline_or_a_grace_period() {
    let trace = |settings: [i64; 3]| {
        let mut bench = Bench::new(json!({"activeDeadlineSeconds": 60, "containers": [{"name": "a"}]}));
        bench.exit("a", 1);
        bench.exit("a", 1);
        for (booted_at, seconds) in settings.into_iter().zip([20, 50, 50]) {
            bench.booted_at = booted_at;
            bench.restart_agent();
            bench.pass(seconds);
        }
        bench.take_trace()
    };
    // A new agent repeats the signal.
    let want = [
        "0 launch a",
        "0 launch a",
        "10 launch a",
        "60 signal a 15",
        "70 signal a 15",
        "90 signal a 9",
        "90 tear down",
    ];
    for settings in [[0; 3], [1_800_000_000, 1_500_000_000, 4_000_000_000], [4_000_000_000, 1_800_000_000, -60]] {
        assert_eq!(trace(settings), want, "{settings:?}");
    }
}

#[test]
fn after_a_reboot_only_unfinished_work_that_may_be_repeated_runs_again() {
    for (policy, want, phase) in [
        ("Always", &["0 launch i", "0 launch a", "0 launch b"][..], Phase::Running),
        ("OnFailure", &["0 launch i", "0 launch b"], Phase::Running),
        ("Never", &["0 tear down"], Phase::Failed),
    ] {
        let spec = json!({"restartPolicy": policy, "initContainers": [{"name": "i"}], "containers": [{"name": "a"}, {"name": "b"}]});
        let mut bench = Bench::new(spec);
        bench.exit("i", 0);
        bench.exit("a", 0);
        bench.take_trace();
        bench.reboot();
        if policy != "Never" {
            bench.exit("i", 0);
            assert_eq!(bench.container("b").last_state.terminated.unwrap().reason, "Unknown");
        }
        assert_eq!(
            (bench.take_trace(), bench.status().phase),
            (want.iter().map(|line| line.to_string()).collect(), phase)
        );
    }
}

#[test]
fn a_halt_finishes_nothing() {
    let mut bench = Bench::new(json!({"restartPolicy": "OnFailure", "containers": [{"name": "a"}]}));
    bench.give(Input::End(Cause::Halted));
    bench.exit("a", 0);
    assert!(bench.life.is_released());
    assert_eq!(bench.status().phase, Phase::Running);
    bench.reboot();
    assert_eq!(bench.take_trace(), ["0 launch a", "0 signal a 15", "0 tear down", "0 launch a"]);
}

#[test]
fn a_clean_exit_in_a_halt_is_not_success_in_a_cluster_either() {
    for (policy, phase, launches) in [("OnFailure", Phase::Running, 1), ("Never", Phase::Failed, 0)] {
        let mut bench = Bench::new(json!({"restartPolicy": policy, "containers": [{"name": "a"}]}));
        bench.give(Input::End(Cause::Halted));
        bench.exit("a", 0);
        bench.reboot_in_cluster();
        assert_eq!((bench.status().phase, bench.running.len()), (phase, launches), "{policy}");
    }
}

#[test]
fn a_finished_pod_keeps_its_last_state_across_a_reboot() {
    let mut bench = Bench::new(json!({"restartPolicy": "OnFailure", "containers": [{"name": "a"}]}));
    bench.exit("a", 3);
    bench.exit("a", 0);
    let before = bench.container("a");
    bench.reboot_in_cluster();
    let after = bench.container("a");
    assert_eq!((after.state, after.last_state, after.restart_count), (before.state, before.last_state, 1));
}

#[test]
fn a_launch_that_keeps_failing_is_written_to_disk_once() {
    let containers = json!([{"name": "a"}, {"name": "b", "image": "unfit"}]);
    let mut bench = Bench::new(json!({"restartPolicy": "Never", "containers": containers}));
    let before = (bench.saves, bench.disk_writes);
    bench.pass(100);
    assert!(bench.saves > before.0 && bench.disk_writes == before.1);
}

#[test]
fn a_lost_kill_is_sent_again() {
    let mut bench = Bench::new(json!({"containers": [{"name": "a"}]}));
    bench.loses_signals = true;
    bench.give(Input::End(Cause::Removed));
    bench.pass(45);
    bench.loses_signals = false;
    bench.pass(45);
    assert_eq!(bench.take_trace()[2..], ["30 signal a 9", "40 signal a 9", "50 signal a 9", "50 tear down"]);
}

#[test]
fn readiness_gates_hold_ready_back_and_transition_times_stay() {
    let mut bench = Bench::new(json!({"readinessGates": [{"conditionType": "g"}], "containers": [{"name": "a"}]}));
    let before = bench.status();
    assert_eq!(before.condition("Ready").unwrap().reason, "ReadinessGatesNotReady");
    bench.pass(7);
    bench.edit(|pod| pod["status"] = json!({"conditions": [{"type": "g", "status": "True"}]}));
    let after = bench.status();
    assert_eq!(after.condition("Ready").unwrap().last_transition_time.unwrap().seconds, 7);
    assert_eq!(after.condition("ContainersReady"), before.condition("ContainersReady"));
}

#[test]
fn a_resize_is_not_reported_as_applied() {
    let mut bench = Bench::new(json!({"containers": [{"name": "a", "resources": {"limits": {"memory": "8Mi"}}}]}));
    let before = bench.container("a").resources;
    bench.edit(|pod| pod["spec"]["containers"][0]["resources"]["limits"]["memory"] = json!("64Mi"));
    bench.exit("a", 1);
    assert_eq!((bench.container("a").restart_count, bench.container("a").resources), (1, before));
}

#[test]
fn an_update_that_drops_a_container_is_ignored() {
    let mut bench = Bench::new(json!({"containers": [{"name": "a"}, {"name": "b"}]}));
    bench.edit(|pod| pod["spec"]["containers"] = json!([{"name": "b"}]));
    assert_eq!(bench.status().container_statuses.len(), 2);
}
