//! `coracle doctor`: what this machine lacks, and how to mend it.

mod kernel;
mod surroundings;

use std::fmt::Write;
use std::process::ExitCode;

use super::flags::Flags;
use super::run::Options;
use crate::sys::dirs::Dirs;
use crate::sys::{Result, printable};

const HELP: &str = "\
Checks that this machine can run pods, and says how to mend what it lacks. It may load kernel modules,
and changes nothing else. Exits with 1 if pods cannot run.

Usage: coracle doctor [FLAGS]

It takes the flags of `coracle run`, and checks the state folder and ports that they name.
";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Grade {
    Fine,
    /// Pods run, without something.
    Warning,
    Failure,
}

#[derive(Debug)]
struct Finding {
    grade: Grade,
    what: String,
    remedy: String,
}

impl Finding {
    fn fine(what: impl Into<String>) -> Self {
        Self { grade: Grade::Fine, what: what.into(), remedy: String::new() }
    }

    fn warning(what: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { grade: Grade::Warning, what: what.into(), remedy: remedy.into() }
    }

    fn failure(what: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { grade: Grade::Failure, ..Self::warning(what, remedy) }
    }
}

pub fn run(mut flags: Flags) -> Result<ExitCode> {
    let Some(options) = Options::read(&mut flags)? else { return super::print(HELP) };
    let dirs = Dirs::locate(options.state_dir.clone())?;
    let as_root = |check: &dyn Fn() -> Vec<Finding>| match rustix::process::geteuid().is_root() {
        true => check(),
        false => vec![Finding::warning("not checked, for want of root", "Run the same command with sudo.")],
    };
    // The last two leave the machine's namespaces.
    let checks = [
        ("kernel", kernel::basics()),
        ("cgroups", kernel::cgroups()),
        ("clock", vec![surroundings::clock(&dirs)]),
        ("disk", vec![surroundings::disk(&dirs)]),
        ("ports", as_root(&|| vec![surroundings::port(&options, &dirs)])),
        ("firewall", as_root(&surroundings::firewall)),
        ("overlay", as_root(&|| vec![kernel::overlay(&dirs)])),
        ("modules", as_root(&kernel::network_modules)),
    ];
    let (mut report, mut code) = (String::new(), ExitCode::SUCCESS);
    for (name, findings) in checks {
        for Finding { grade, what, remedy } in findings {
            let word = match grade {
                Grade::Fine => "ok",
                Grade::Warning => "WARN",
                Grade::Failure => "FAIL",
            };
            let _ = writeln!(report, "{word:4}  {name:8}  {}", printable(&what));
            if !remedy.is_empty() {
                let _ = writeln!(report, "{:16}{}", "", printable(&remedy));
            }
            code = if grade == Grade::Failure { ExitCode::FAILURE } else { code };
        }
    }
    super::print(&report).map(|_| code)
}
