//! `coracle logs`

use std::process::ExitCode;

use super::client::{Agent, pass_on};
use super::flags::Flags;
use super::print;
use crate::sys::clock::parse_seconds;
use crate::sys::{Result, task};

const HELP: &str = "\
Prints a container's log.

Usage: coracle logs POD [FLAGS]

A static pod may be named as in its manifest, without the node's name.

Flags:
  -c, --container NAME   The container (default: the pod's first)
  -n, --namespace NAME   The pod's namespace, if several have a pod of this name
  -f, --follow           Go on printing until the container ends
  -p, --previous         The run before the latest restart
      --tail LINES       Only the last lines
      --since DURATION   Only lines newer than this, such as 30s, 5m or 1h30m
      --timestamps       Start each line with its time
      --state-dir DIR    The node's state folder (default: $CORACLE_STATE_DIR, or /var/lib/coracle)
";

pub fn run(mut flags: Flags) -> Result<ExitCode> {
    let (mut agent, mut pod, mut container) = (Agent::default(), None, None);
    let (mut follow, mut previous, mut timestamps, mut tail, mut since) = (false, false, false, -1, 0);
    while let Some(arg) = flags.next()? {
        match arg.flag() {
            "-h" | "--help" => return print(HELP),
            "-c" | "--container" => container = Some(flags.text()?),
            "-f" | "--follow" => follow = flags.switch()?,
            "-p" | "--previous" => previous = flags.switch()?,
            "--timestamps" => timestamps = flags.switch()?,
            "--tail" => tail = flags.parse::<i64>()?,
            "--since" => {
                let text = flags.text()?;
                let misuse = || flags.misuse(format!("--since {text:?} is not a duration such as 30s, 5m or 1h30m"));
                since = parse_seconds(&text).ok_or_else(misuse)?;
            }
            "" if pod.is_none() => pod = Some(arg.text().to_owned()),
            "" if container.is_none() => container = Some(arg.text().to_owned()),
            other => agent.flag(other, &mut flags)?,
        }
    }
    let pod = pod.ok_or_else(|| flags.misuse("name a pod"))?;
    let path = agent.find_container(&pod, container.as_deref())?;
    let mut line = format!("GET /containerLogs/{path}?follow={follow}&previous={previous}&timestamps={timestamps}");
    // As for kubectl, a negative count and a zero duration mean everything.
    if tail >= 0 {
        line += &format!("&tailLines={tail}");
    }
    if since > 0 {
        line += &format!("&sinceSeconds={since}");
    }
    task::block_on(async {
        let mut answer = agent.request(&line, "").await?;
        while let Some(text) = answer.next().await?
            && pass_on(&mut std::io::stdout(), &text)?
        {}
        Ok(ExitCode::SUCCESS)
    })
}
