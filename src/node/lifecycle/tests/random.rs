//! Random pods through random histories. The bench itself checks that nothing runs twice or loses its sandbox.

use fastrand::Rng;
use serde_json::{Value, json};

use super::bench::Bench;
use crate::model::Phase;
use crate::node::lifecycle::{Cause, Input};

fn container(random: &mut Rng, name: String) -> Value {
    let mut container = json!({"name": name, "image": if random.u8(..12) == 0 { "absent" } else { "present" }});
    for probe in ["startupProbe", "livenessProbe", "readinessProbe"].into_iter().filter(|_| random.u8(..4) == 0) {
        container[probe] = json!({"periodSeconds": 3, "failureThreshold": 2, "successThreshold": 1});
    }
    for hook in ["postStart", "preStop"].into_iter().filter(|_| random.u8(..4) == 0) {
        container["lifecycle"][hook] = json!({"sleep": {"seconds": 1}});
    }
    container
}

fn spec(random: &mut Rng, policy: &str) -> Value {
    let mut init = |n| match random.bool() {
        true => json!({"name": format!("i{n}")}),
        false => {
            let mut sidecar = container(random, format!("s{n}"));
            sidecar["restartPolicy"] = json!("Always");
            sidecar
        }
    };
    let mut inits = vec![init(0), init(1)];
    inits.truncate(random.usize(..3));
    let mains: Vec<Value> = (0..random.u8(1..4)).map(|n| container(random, format!("m{n}"))).collect();
    json!({"restartPolicy": policy, "initContainers": inits, "containers": mains})
}

fn step(random: &mut Rng, bench: &mut Bench) {
    let some = random.choice(bench.running.clone());
    let slot = some.and_then(|index| Some((index, bench.life.state().slots[index].running()?.clone())));
    match (random.u8(..12), slot) {
        (0..=3, Some((index, _))) => {
            let name = bench.life.pod().all_containers().nth(index).unwrap().name.clone();
            bench.exit(&name, random.i32(0..2));
        }
        (4 | 5, Some((index, run))) if run.stop.is_some() => bench.give(Input::PreStopDone(index, Ok(()))),
        (4..=6, Some((index, run))) if !run.hooked && run.stop.is_none() => {
            bench.give(Input::PostStartDone(index, if random.bool() { Ok(()) } else { Err("no".into()) }));
        }
        (7, _) => {
            let before = bench.status();
            bench.restart_agent();
            let runs = |status: &crate::model::PodStatus| {
                status
                    .all_containers()
                    .filter_map(|c| Some((c.container_id.clone(), c.state.running.clone()?)))
                    .collect::<Vec<_>>()
            };
            assert_eq!(runs(&bench.status()), runs(&before), "a new agent changed what runs");
        }
        (8, _) if random.u8(..4) == 0 => bench.reboot(),
        (8, _) if random.u8(..3) == 0 => {
            bench.give(Input::End(Cause::Halted));
            bench.pass(32);
            bench.reboot_in_cluster();
        }
        (9, _) => bench.healthy = random.bool(),
        _ => bench.pass(random.u64(1..40)),
    }
}

#[test]
fn any_history_keeps_the_promises_and_ends_cleanly() {
    for seed in 0..150 {
        let mut random = Rng::with_seed(seed);
        let policy = random.choice(["Always", "OnFailure", "Never"]).unwrap();
        let mut bench = Bench::new(spec(&mut random, policy));
        let mut outcome: Option<Phase> = None;
        for _ in 0..40 {
            step(&mut random, &mut bench);
            let phase = bench.status().phase;
            assert!(outcome.is_none_or(|outcome| outcome == phase), "seed {seed}: left {outcome:?} for {phase}");
            outcome = phase.is_terminal().then_some(phase);
            assert!(outcome.is_none() || (bench.running.is_empty() && policy != "Always"), "seed {seed}");
        }
        for (container, launches) in bench.life.pod().all_containers().zip(&bench.launches) {
            let once = policy == "Never" && !container.is_sidecar();
            assert!(!once || *launches <= Some(0), "seed {seed}: {} ran again", container.name);
        }
        bench.give(Input::End(Cause::Removed));
        bench.pass(32);
        assert!(bench.life.is_released() && bench.deadline.is_none(), "seed {seed}: it outlived its grace period");
    }
}
