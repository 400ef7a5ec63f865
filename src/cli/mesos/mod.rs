//! `coracle mesos`: the two roles of the Mesos framework.

mod executor;
mod scheduler;

use std::process::ExitCode;
use std::time::Duration;

use super::flags::Flags;
use crate::mesos::wire::parse_duration;
use crate::sys::{Error, Result};

const HELP: &str = "\
Runs a cluster's pods on Apache Mesos.

Usage: coracle mesos scheduler FLAGS   Place pods by Mesos's offers
       coracle mesos executor FLAGS    Run them on an agent. Mesos starts this itself

Each has its own --help.
";

pub fn run(mut flags: Flags) -> Result<ExitCode> {
    match flags.subcommand()?.as_str() {
        "scheduler" => scheduler::run(flags),
        "executor" => executor::run(flags),
        "" | "-h" | "--help" => super::print(HELP),
        other => {
            Err(Error::new(format!("{other:?} is neither scheduler nor executor"))
                .remedy("See `coracle mesos --help`."))
        }
    }
}

/// The value of the flag just read.
fn duration(flags: &mut Flags, flag: &str) -> Result<(Duration, String)> {
    let text = flags.text()?;
    Ok((parse_duration(&text).map_err(|error| flags.misuse(error.during(flag)))?, text))
}
