//! `coracle pods`

use std::collections::BTreeSet;
use std::process::ExitCode;

use super::client::{Agent, note};
use super::flags::Flags;
use super::print;
use super::table::{print_json, table};
use crate::model::{Pod, rollback};
use crate::server::summary::{age, progress};
use crate::sys::clock::Timestamp;
use crate::sys::{Result, printable};

const HELP: &str = "\
Lists the running node's pods.

Usage: coracle pods [FLAGS]

Flags:
  -n, --namespace NAME   Only this namespace (default: all)
  -o, --output FORMAT    `wide` adds addresses and sources; `json` prints a v1 PodList
      --state-dir DIR    The node's state folder (default: $CORACLE_STATE_DIR, or /var/lib/coracle)
";

pub fn run(mut flags: Flags) -> Result<ExitCode> {
    let (mut agent, mut output) = (Agent::default(), String::new());
    while let Some(arg) = flags.next()? {
        match arg.flag() {
            "-h" | "--help" => return print(HELP),
            "-o" | "--output" => output = flags.text()?,
            other => agent.flag(other, &mut flags)?,
        }
    }
    let columns = match output.as_str() {
        "json" => return print_json("PodList", agent.list("/pods")?),
        "wide" => 9,
        "" => 6,
        other => return Err(flags.misuse(format!("the output {other:?} is neither wide nor json"))),
    };
    let (now, mut sorted) = (Timestamp::now(), BTreeSet::new());
    for pod in agent.list("/pods")? {
        let pod = Pod::from_value(&pod)?;
        if let Some(why) = pod.metadata.annotations.get(rollback::IN_FORCE).filter(|_| pod.is_static()) {
            note(&printable(&format!("Pod {} is rolled back. {why}.", pod.metadata.name)));
        }
        sorted.insert(row(&pod, now));
    }
    if sorted.is_empty() {
        note(&agent.namespace.map_or("No pods.".into(), |namespace| format!("No pods in the namespace {namespace}.")));
        return Ok(ExitCode::SUCCESS);
    }
    let headings = ["NAMESPACE", "NAME", "READY", "STATUS", "RESTARTS", "AGE", "IP", "NODE", "SOURCE"];
    let shown = |row: &[String; 9]| row[usize::from(agent.namespace.is_some())..columns].to_vec();
    print(&table(&[headings.map(String::from)].iter().chain(&sorted).map(shown).collect::<Vec<_>>()))
}

fn row(pod: &Pod, now: Timestamp) -> [String; 9] {
    let status = &pod.status;
    let [ready, summary, restarts] = progress(pod, now);
    let or_none = |text: &str| if text.is_empty() { "<none>" } else { text }.to_owned();
    [
        pod.metadata.namespace.clone(),
        pod.metadata.name.clone(),
        ready,
        summary,
        restarts,
        age(pod.metadata.creation_timestamp.or(status.start_time), now),
        or_none(&status.pod_ip),
        or_none(&pod.spec.node_name),
        or_none(pod.source()),
    ]
}
