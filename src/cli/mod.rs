//! Commands, flags and output. Each command is a file with a `HELP` text and a `run` function.

mod check;
mod client;
mod controller;
mod doctor;
mod events;
mod exec;
mod flags;
mod image;
mod join;
mod keeper;
mod kubeconfig;
mod logs;
mod mesos;
mod pods;
mod run;
mod stop;
mod table;

use std::process::ExitCode;

use crate::sys::{Error, Result, printable};
use flags::Flags;

const HELP: &str = "\
coracle runs Kubernetes pods on this machine.

Usage: coracle COMMAND [FLAGS]

Commands:
  run         Run the node
  check       Validate manifests
  pods        List the running node's pods
  events      List its recent events
  logs        Print a container's log
  exec        Run a command in a container
  kubeconfig  Print the kubeconfig with which kubectl reaches a standalone node
  image       List, pull, import or remove images
  doctor      Say what this machine lacks, and how to mend it
  controller  Run the DaemonSet controller against a cluster
  mesos       Run a cluster's pods on Apache Mesos
  stop        End the agent and its pods gracefully
  reset       Stop, then undo mounts, links, rules and cgroups

`coracle COMMAND --help` describes a command; `coracle --version` prints the version.
";

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    dispatch(Flags::from_env()).unwrap_or_else(|error| {
        report(&error);
        ExitCode::FAILURE
    })
}

fn dispatch(mut flags: Flags) -> Result<ExitCode> {
    let command = flags.command()?;
    match command.as_str() {
        "run" => run::run(flags),
        "stop" => stop::run(flags, false),
        "reset" => stop::run(flags, true),
        "doctor" => doctor::run(flags),
        "check" => check::run(flags),
        "pods" => pods::run(flags),
        "events" => events::run(flags),
        "logs" => logs::run(flags),
        "exec" => exec::run(flags),
        "kubeconfig" => kubeconfig::run(flags),

        "image" => image::run(flags),

        "controller" => controller::run(flags),
        "mesos" => mesos::run(flags),
        "keeper" => keeper::run(flags),
        "" | "help" | "--help" | "-h" => print(HELP),
        "version" | "--version" | "-V" => print(&format!("coracle {}\n", crate::sys::VERSION)),
        other => Err(Error::new(format!("unknown command {other:?}")).remedy("`coracle --help` lists the commands.")),
    }
}

/// Writes to standard output. A reader that has gone, as `head` does, is no error.
fn print(text: &str) -> Result<ExitCode> {
    use std::io::{ErrorKind, Write};
    let mut out = std::io::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(Error::from(error).during("cannot write the output"))
        }
        _ => Ok(ExitCode::SUCCESS),
    }
}

fn report(error: &Error) {
    use std::io::Write;
    // With standard error closed there is nobody left to tell.
    let _ = writeln!(std::io::stderr(), "coracle: {}", printable(&error.to_string()));
}
