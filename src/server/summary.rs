//! Ages, and a pod's progress, in the words of kubectl's tables. No I/O.

use crate::model::{ContainerStatus, Phase, Pod, RestartPolicy, Terminated};
use crate::sys::clock::Timestamp;

/// To two or three figures.
pub fn age(time: Option<Timestamp>, now: Timestamp) -> String {
    const MINUTE: (u64, char) = (60, 'm');
    const HOUR: (u64, char) = (3600, 'h');
    const DAY: (u64, char) = (86_400, 'd');
    const YEAR: (u64, char) = (365 * 86_400, 'y');
    let seconds = match time {
        None => return "<unknown>".into(),
        Some(time) if time.since(now).as_secs() > 1 => return "<invalid>".into(),
        Some(time) => now.since(time).as_secs(),
    };
    let ((span, unit), (fine_span, fine_unit)) = match seconds / 60 {
        0..2 => ((1, 's'), (1, 's')),
        2..10 => (MINUTE, (1, 's')),
        10..180 => (MINUTE, MINUTE),
        180..480 => (HOUR, MINUTE),
        _ => match seconds / DAY.0 {
            0..2 => (HOUR, HOUR),
            2..8 => (DAY, HOUR),
            8..730 => (DAY, DAY),
            730..2920 => (YEAR, DAY),
            _ => (YEAR, YEAR),
        },
    };
    match (seconds / span, seconds % span / fine_span) {
        (whole, 0) => format!("{whole}{unit}"),
        (whole, rest) => format!("{whole}{unit}{rest}{fine_unit}"),
    }
}

/// The READY, STATUS and RESTARTS columns.
pub fn progress(pod: &Pod, now: Timestamp) -> [String; 3] {
    let status = &pod.status;
    let (summary, is_initialising) = summary(pod);
    let sidecars = status.init_container_statuses.iter().filter(|status| is_sidecar(pod, &status.name));
    let lasting: Vec<&ContainerStatus> = sidecars.chain(&status.container_statuses).collect();
    let total =
        pod.spec.containers.len() + pod.spec.init_containers.iter().filter(|c| is_sidecar(pod, &c.name)).count();
    let ready = lasting.iter().filter(|status| status.ready && status.state.running.is_some()).count();

    let counted = if is_initialising { status.init_container_statuses.iter().collect() } else { lasting };
    let count: u64 = counted.iter().map(|status| u64::from(status.restart_count)).sum();
    let restarts = match counted.iter().filter_map(|status| status.last_state.terminated.as_ref()?.finished_at).max() {
        latest @ Some(_) if count > 0 => format!("{count} ({} ago)", age(latest, now)),
        _ => count.to_string(),
    };
    [format!("{ready}/{total}"), summary, restarts]
}

fn is_sidecar(pod: &Pod, name: &str) -> bool {
    pod.container(name).is_some_and(|container| container.restart_policy == Some(RestartPolicy::Always))
}

/// The STATUS column, and whether init containers are still at work.
fn summary(pod: &Pod) -> (String, bool) {
    let status = &pod.status;
    let holds = |condition| status.condition(condition).is_some_and(|condition| condition.is_true());
    let init = init_summary(pod);
    let is_initialising = init.is_some() && !holds("Initialized");
    let of_containers = || {
        let reason = status.container_statuses.iter().find_map(trouble).filter(|_| !is_initialising)?;
        let is_up = status.container_statuses.iter().any(|status| status.ready && status.state.running.is_some());
        let failure = status.container_statuses.iter().filter_map(|status| status.state.terminated.as_deref());
        Some(match failure.filter(|end| end.exit_code != 0).map(ending).next() {
            _ if reason != "Completed" => reason,
            _ if is_up && holds("Ready") => "Running".into(),
            Some(failure) => failure,
            None if is_up => "NotReady".into(),
            None => reason,
        })
    };
    let of_pod = match status.condition("PodScheduled") {
        Some(scheduled) if scheduled.reason == "SchedulingGated" => &scheduled.reason,
        _ if status.reason.is_empty() => status.phase.as_str(),
        _ => &status.reason,
    };
    let is_ending =
        pod.metadata.deletion_timestamp.is_some() && !matches!(status.phase, Phase::Succeeded | Phase::Failed);
    let summary = if is_ending { Some("Terminating".into()) } else { of_containers().or(init) };
    (summary.unwrap_or_else(|| of_pod.into()), is_initialising)
}

fn init_summary(pod: &Pod) -> Option<String> {
    let is_done = |status: &ContainerStatus| {
        status.state.terminated.as_ref().is_some_and(|end| end.exit_code == 0)
            || (is_sidecar(pod, &status.name) && status.started == Some(true))
    };
    let (done, current) = pod.status.init_container_statuses.iter().enumerate().find(|(_, status)| !is_done(status))?;
    Some(match trouble(current).filter(|reason| reason != "PodInitializing") {
        Some(reason) => format!("Init:{reason}"),
        None => format!("Init:{done}/{}", pod.spec.init_containers.len()),
    })
}

/// Why a container is not running.
fn trouble(status: &ContainerStatus) -> Option<String> {
    let waiting = status.state.waiting.as_ref().map(|waiting| waiting.reason.clone());
    waiting.filter(|reason| !reason.is_empty()).or_else(|| status.state.terminated.as_deref().map(ending))
}

fn ending(end: &Terminated) -> String {
    match end {
        Terminated { reason, .. } if !reason.is_empty() => reason.clone(),
        Terminated { signal: 0, exit_code, .. } => format!("ExitCode:{exit_code}"),
        Terminated { signal, .. } => format!("Signal:{signal}"),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_row_sums_up_the_containers() {
        let up = json!({"name": "a", "ready": true, "state": {"running": {}}});
        let waiting = |reason| json!({"name": "a", "state": {"waiting": {"reason": reason}}});
        let ended = |code, reason| json!({"name": "a", "state": {"terminated": {"exitCode": code, "reason": reason}}});
        let mut looping = waiting("CrashLoopBackOff");
        looping["restartCount"] = 3.into();
        looping["lastState"] = json!({"terminated": {"finishedAt": "1970-01-01T00:00:01Z"}});
        let done = || ended(0, "Completed");
        for (init, containers, want) in [
            (json!([done()]), json!([up, up]), "2/2 Running 0"),
            (json!([done()]), json!([up, looping]), "1/2 CrashLoopBackOff 3 (9s ago)"),
            (json!([done()]), json!([done(), up]), "1/2 NotReady 0"),
            (json!([done()]), json!([done(), ended(1, "Error")]), "0/2 Error 0"),
            (json!([done()]), json!([ended(7, ""), done()]), "0/2 ExitCode:7 0"),
            (json!([up]), json!([waiting("PodInitializing")]), "0/2 Init:0/1 0"),
            (json!([looping]), json!([waiting("PodInitializing")]), "0/2 Init:CrashLoopBackOff 3 (9s ago)"),
        ] {
            let spec = json!({"initContainers": [{"name": "i"}], "containers": [{"name": "a"}, {"name": "b"}]});
            let status = json!({"phase": "Running", "initContainerStatuses": init, "containerStatuses": containers});
            let pod = Pod::from_value(&json!({"spec": spec, "status": status})).unwrap();
            assert_eq!(progress(&pod, Timestamp::from_seconds(10)).join(" "), want);
        }
    }

    #[test]
    fn ages_read_as_kubectls() {
        for (seconds, want) in [
            (-5, "<invalid>"),
            (-1, "0s"),
            (119, "119s"),
            (120, "2m"),
            (125, "2m5s"),
            (10_799, "179m"),
            (10_860, "3h1m"),
            (180_000, "2d2h"),
        ] {
            assert_eq!(age(Some(Timestamp::default()), Timestamp::from_seconds(seconds)), want);
        }
    }
}
