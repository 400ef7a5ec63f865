//! The node's own logins, from what `docker login` leaves behind: `config.json` and credential helpers.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use smol::io::AsyncReadExt;

use crate::image::credentials::{Credentials, Login, MAX_CONFIG, location, parse_config};
use crate::image::job::Job;
use crate::image::oci::text;
use crate::image::reference::{DOCKER_HUB, excerpt};
use crate::model::parse_json;
use crate::sys::{Context, Error, Result, clock, files, printable};

const HELPER_TIMEOUT: Duration = Duration::from_secs(30);

/// The files are read at each need, so a new login takes effect without a restart. A broken one is passed over.
pub fn logins(paths: &[PathBuf], registry: &str, repository: &str, job: &Job) -> Vec<Login> {
    let mut found = Vec::new();
    for path in paths {
        if let Err(error) = read(path, registry, repository, job, &mut found) {
            log::warn!("{}", printable(&format!("cannot get a login from {}: {error}", path.display())));
        }
    }
    found
}

fn read(path: &Path, registry: &str, repository: &str, job: &Job, found: &mut Vec<Login>) -> Result<()> {
    let Some(bytes) = files::read(path, MAX_CONFIG)? else { return Ok(()) };
    let config = parse_config(&bytes)?;
    let mut stored = Credentials::default();
    stored.add(&config["auths"])?;
    let own_helper = config["credHelpers"].as_object().into_iter().flatten().find(|(key, _)| location(key) == registry);
    let helped = match own_helper.and_then(|(_, name)| name.as_str()).unwrap_or(text(&config, "credsStore")) {
        "" => Ok(()),
        name => {
            let program = format!("docker-credential-{}", excerpt(name));
            ask(&program, registry, job).map(|login| found.extend(login)).context(|| program)
        }
    };
    found.extend(stored.matching(registry, repository));
    helped
}

fn ask(program: &str, registry: &str, job: &Job) -> Result<Option<Login>> {
    if program.contains('/') {
        return Err(Error::new("a helper is named without a path, and found on PATH"));
    }
    let mut command = Command::new(program);
    let mut child = command.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let server = if registry == DOCKER_HUB { "https://index.docker.io/v1/" } else { registry };
    let answer = converse(&mut child, server, job);
    // It has closed its output or run out of time; either way nothing more is wanted of it.
    let _ = child.kill();
    let _ = child.wait();
    let answer = answer?;
    if answer.starts_with(b"credentials not found") {
        return Ok(None);
    }
    let answer = parse_json(&answer).map_err(|_| Error::new("it gave no login"))?;
    Ok(match (text(&answer, "Username"), text(&answer, "Secret").to_owned()) {
        (_, secret) if secret.is_empty() => None,
        ("<token>", token) => Some(Login::IdentityToken(token)),
        (user, password) => Some(Login::Password { user: user.to_owned(), password }),
    })
}

fn converse(child: &mut Child, server: &str, job: &Job) -> Result<Vec<u8>> {
    // A helper may answer without reading.
    let _ = child.stdin.take().map(|mut input| input.write_all(server.as_bytes()));
    let output = child.stdout.take().ok_or_else(|| Error::new("it has no output"))?;
    let (mut output, mut answer, mut outcome) = (smol::Async::new(output)?.take(MAX_CONFIG), Vec::new(), None);
    job.block_on(Box::pin(async { outcome = clock::timeout(HELPER_TIMEOUT, output.read_to_end(&mut answer)).await }))?;
    outcome.ok_or_else(|| Error::new("it did not answer in 30 s"))??;
    Ok(answer)
}
