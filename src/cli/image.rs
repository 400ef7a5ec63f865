//! `coracle image`: works on the store directly, so it needs no running agent and does not disturb one.

use std::fs::File;
use std::io::{IsTerminal, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Mutex;
use std::time::Duration;

use super::flags::{Arg, Flags};
use super::table::table;
use super::{print, report};
use crate::image::{Image, Images, Progress, Reference, RegistrySettings, Report, Stage, human_size};
use crate::sys::clock::Uptime;
use crate::sys::dirs::{Dirs, require_root};
use crate::sys::{Context, Error, Result, lock, printable};

const HELP: &str = "\
Lists, pulls, imports or removes images, whether or not the node is running.

Usage: coracle image ls
       coracle image pull NAME...
       coracle image import [--name NAME] FILE...
       coracle image rm NAME|ID...

`import` reads what `docker save` or `podman save` writes, and OCI archives, plain or
compressed with gzip or zstd. A FILE of - means standard input.
`rm` spares the layers that a container is using.

Flags:
  --name NAME         For import: store the archive's image under this name
  --registries FILE   For pull: mirrors, logins and certificates (default /etc/coracle/registries.yaml)
  --state-dir DIR     The node's state folder (default /var/lib/coracle, or CORACLE_STATE_DIR)
";

const REDRAW_INTERVAL: Duration = Duration::from_millis(100);
const CLEAR_LINE: &str = "\r\x1b[K";

pub fn run(mut flags: Flags) -> Result<ExitCode> {
    let (mut action, mut operands) = (String::new(), Vec::<PathBuf>::new());
    let (mut state, mut registries, mut name) = (None, None, None);
    while let Some(arg) = flags.next()? {
        match arg.flag() {
            "--help" | "-h" => return print(HELP),
            "--state-dir" | "--root-dir" => state = Some(flags.path()?),
            "--registries" => registries = Some(flags.path()?),
            "--name" => name = Some(stored_name(&flags.text()?)?),
            _ if matches!(arg, Arg::Flag(_)) => return Err(flags.unexpected()),
            _ if action.is_empty() => arg.text().clone_into(&mut action),
            _ => operands.push(arg.into_path()),
        }
    }
    let misuse = match (action.as_str(), operands.len()) {
        ("ls" | "list", 1..) => "ls takes no argument",
        ("pull" | "rm", 0) => "name at least one image",
        ("import", 0) => "name an archive, or - for standard input",
        ("import", 2..) if name.is_some() => "--name goes with one archive",
        ("ls" | "list" | "pull" | "rm", _) if name.is_some() => "--name is for import",
        ("ls" | "list" | "pull" | "rm" | "import", _) => "",
        _ => "expected ls, pull, import or rm",
    };
    if !misuse.is_empty() {
        return Err(flags.misuse(misuse));
    }
    require_root("use the image store")?;
    let _ = log::set_logger(&Warnings).map(|()| log::set_max_level(log::LevelFilter::Warn));
    let dirs = Dirs::locate(state)?;
    let settings = if action == "pull" { RegistrySettings::load(registries.as_deref())? } else { Default::default() };
    if matches!(action.as_str(), "pull" | "import") || dirs.state.join("images").exists() {
        dirs.open_state()?;
    }
    let images = Images::open(&dirs, settings)?;
    if operands.is_empty() {
        return print(&listing(&images.list()?));
    }
    let mut code = ExitCode::SUCCESS;
    for operand in &operands {
        let done = match action.as_str() {
            "pull" => pull(&images, &operand.to_string_lossy()),
            "import" => import(&images, operand, name.as_ref()),
            _ => remove(&images, &operand.to_string_lossy()),
        };
        draw("");
        match done {
            Ok(said) => _ = print(&said)?,
            Err(error) => {
                report(&error);
                code = ExitCode::FAILURE;
            }
        }
    }
    Ok(code)
}

fn stored_name(text: &str) -> Result<Reference> {
    let name = Reference::parse(text)?;
    if name.is_host() {
        return Err(Error::new("`host` is built in: it means this machine's own programs, and is never stored"));
    }
    Ok(name)
}

fn pull(images: &Images, name: &str) -> Result<String> {
    let name = stored_name(name)?;
    let image = images.pull_reporting(&name, progress()).context(|| format!("cannot pull {name}"))?;
    Ok(describe("Pulled", &image))
}

fn import(images: &Images, path: &Path, name: Option<&Reference>) -> Result<String> {
    let from_input = path == Path::new("-");
    let opened =
        if from_input { std::io::stdin().as_fd().try_clone_to_owned().map(File::from) } else { File::open(path) };
    let imported = opened.map_err(Error::from).and_then(|archive| {
        if archive.is_terminal() {
            return Err(Error::new("it is a terminal").remedy("Pipe an archive in, or name a file."));
        }
        images.import(archive, name, progress())
    });
    let imported = imported.cannot("import", if from_input { "standard input".as_ref() } else { path })?;
    Ok(imported.iter().map(|image| describe("Imported", image)).collect())
}

/// A name wins over an id that is spelt the same. An id takes all of its names with it.
fn remove(images: &Images, wanted: &str) -> Result<String> {
    let name = stored_name(wanted);
    if let Ok(name) = &name
        && images.remove(name)?
    {
        return Ok(format!("Removed {name}\n"));
    }
    let digits = wanted.trim_start_matches("sha256:");
    let mut found = images.list()?;
    found.retain(|image| digits.len() >= 4 && image.id.trim_start_matches("sha256:").starts_with(digits));
    let Some(first) = found.first() else {
        return Err(Error::new(format!("there is no image {}", name?)).remedy("`coracle image ls` lists them."));
    };
    if found.iter().any(|image| image.id != first.id) {
        return Err(Error::new(format!("several images have an id that starts with {digits}")));
    }
    let remove =
        |image: &Image| images.remove(&Reference::parse(&image.name)?).map(|_| format!("Removed {}\n", image.name));
    found.iter().map(remove).collect()
}

fn short_id(image: &Image) -> &str {
    image.id.trim_start_matches("sha256:").get(..12).unwrap_or_default()
}

fn describe(verb: &str, image: &Image) -> String {
    format!("{verb} {} ({}, {})\n", image.name, short_id(image), human_size(image.size))
}

fn listing(images: &[Image]) -> String {
    let mut rows = vec![["NAME", "ID", "SIZE"].map(String::from).into()];
    rows.extend(images.iter().map(|image| vec![image.name.clone(), short_id(image).into(), human_size(image.size)]));
    table(&rows)
}

/// Keeps one line of a terminal up to date. Elsewhere it shows nothing.
fn progress() -> Report {
    let last = Mutex::new(None);
    Box::new(move |Progress { stage, layer, layers, done, total }| {
        let (mut last, now) = (lock(&last), Uptime::now());
        if last.is_some_and(|(step, at)| step == (stage, layer) && now.since(at) < REDRAW_INTERVAL) {
            return;
        }
        *last = Some(((stage, layer), now));
        let verb = match stage {
            Stage::Reading => "Reading",
            Stage::Downloading => "Downloading",
            Stage::Unpacking => "Unpacking",
        };
        draw(&match done.saturating_mul(100).checked_div(total) {
            Some(percent) => format!("{verb} layer {layer}/{layers}: {percent}% of {}", human_size(total)),
            None => format!("{verb} {}", human_size(done)),
        });
    })
}

fn draw(line: &str) {
    if std::io::stderr().is_terminal() && std::env::var_os("TERM").is_none_or(|term| term != "dumb") {
        // Progress that cannot be shown is no reason to stop.
        let _ = std::io::stderr().write_all(format!("{CLEAR_LINE}{line}").as_bytes());
    }
}

/// Prints the store's warnings without tearing the progress line.
struct Warnings;

impl log::Log for Warnings {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        draw("");
        let _ = writeln!(std::io::stderr(), "coracle: warning: {}", printable(&record.args().to_string()));
    }

    fn flush(&self) {}
}
