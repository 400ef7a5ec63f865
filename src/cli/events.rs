//! `coracle events`

use std::process::ExitCode;

use serde_json::Value;

use super::client::{Agent, note};
use super::flags::Flags;
use super::print;
use super::table::{print_json, table};
use crate::model::text;
use crate::server::summary::age;
use crate::sys::Result;
use crate::sys::clock::Timestamp;

const HELP: &str = "\
Lists the running node's recent events, oldest first. They last until the agent ends.

Usage: coracle events [POD] [FLAGS]

A static pod may be named as in its manifest, without the node's name.

Flags:
  -n, --namespace NAME   Only this namespace (default: all)
  -o, --output json      Print a v1 EventList
      --state-dir DIR    The node's state folder (default: $CORACLE_STATE_DIR, or /var/lib/coracle)
";

pub fn run(mut flags: Flags) -> Result<ExitCode> {
    let (mut agent, mut output, mut pod) = (Agent::default(), String::new(), None);
    while let Some(arg) = flags.next()? {
        match arg.flag() {
            "-h" | "--help" => return print(HELP),
            "-o" | "--output" => output = flags.text()?,
            "" if pod.is_none() => pod = Some(arg.text().to_owned()),
            other => agent.flag(other, &mut flags)?,
        }
    }
    if !matches!(output.as_str(), "" | "json") {
        return Err(flags.misuse(format!("the output {output:?} is not json")));
    }
    let mut events = agent.list("/events")?;
    if let Some(pod) = &pod {
        // The pod may have gone or been refused, so the name is not looked up.
        events.retain(|event| is_about(event, pod));
    }
    if output == "json" {
        return print_json("EventList", events);
    }
    if events.is_empty() {
        note(&pod.map_or("No events.".into(), |pod| format!("No events about a pod {pod:?}.")));
        return Ok(ExitCode::SUCCESS);
    }
    let (now, first_column) = (Timestamp::now(), usize::from(agent.namespace.is_some()));
    let mut rows = vec![["NAMESPACE", "LAST SEEN", "TYPE", "REASON", "OBJECT", "MESSAGE"].map(String::from)];
    rows.extend(events.iter().map(|event| row(event, now)));
    print(&table(&rows.iter().map(|row| row[first_column..].to_vec()).collect::<Vec<_>>()))
}

fn is_about(event: &Value, pod: &str) -> bool {
    let (object, node) = (&event["involvedObject"], text(&event["reportingInstance"]));
    object["kind"] == "Pod" && (object["name"] == pod || text(&object["name"]) == format!("{pod}-{node}"))
}

fn row(event: &Value, now: Timestamp) -> [String; 6] {
    let ago = |field: &str| age(Timestamp::parse(text(&event[field])), now);
    let seen = match event["count"].as_u64() {
        Some(count @ 2..) => format!("{} (x{count} over {})", ago("lastTimestamp"), ago("firstTimestamp")),
        _ => ago("lastTimestamp"),
    };
    let object = &event["involvedObject"];
    [
        text(&event["metadata"]["namespace"]).into(),
        seen,
        text(&event["type"]).into(),
        text(&event["reason"]).into(),
        format!("{}/{}", text(&object["kind"]), text(&object["name"])),
        text(&event["message"]).trim_end().into(),
    ]
}
