//! Runs one CNI plugin, within limits of time and output.
//!
//! Its streams are files and not pipes, so neither a daemon that it leaves behind nor the end of the agent can trip
//! anybody up.

use std::fs::File;
use std::io::Seek;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process_group, pidfd_open};

use crate::model::parse_json;
use crate::sys::clock::Uptime;
use crate::sys::{Context, Error, Result, files, printable};

pub const TIME_LIMIT: Duration = Duration::from_secs(120);
const MAX_OUTPUT: u32 = 1 << 20;
const MAX_MESSAGE_CHARS: usize = 1000;
/// Plugins run `iptables`, and a service may have been started with no `PATH`.
const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Returns what the plugin printed. `scratch` names a file for its input.
pub fn run(program: &Path, env: &[(&str, &str)], input: &str, scratch: &Path, limit: Duration) -> Result<Vec<u8>> {
    await_predecessor(scratch, limit);
    files::write_atomic(scratch, input.as_bytes())?;
    let stdin = File::open(scratch).and_then(|file| file.lock().map(|()| file)).cannot("open", scratch)?;
    let (stdout, stderr) = (bounded_file()?, bounded_file()?);
    let path = std::env::var("PATH").map_or(SYSTEM_PATH.into(), |own| format!("{own}:{SYSTEM_PATH}"));
    let mut command = Command::new(program);
    command.envs(env.iter().copied()).env("PATH", path).current_dir("/").process_group(0);
    let spawned = command.stdin(stdin).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?).spawn();
    let status = spawned.map_err(Error::from).and_then(|mut child| wait(&mut child, Uptime::now() + limit));
    let _ = std::fs::remove_file(scratch);
    let (status, output) = (status?, written(&stdout)?);
    if output.len() >= MAX_OUTPUT as usize {
        return Err(Error::new(format!("its output reached the limit of {MAX_OUTPUT} bytes")));
    } else if status.success() {
        return Ok(output);
    }
    let said = parse_json(&output).unwrap_or_default();
    let text = match [&said["msg"], &said["details"]].map(|text| text.as_str().unwrap_or_default()) {
        ["", _] => format!("it ended with {status}: {}", String::from_utf8_lossy(written(&stderr)?.trim_ascii())),
        [message, ""] => message.into(),
        [message, details] => format!("{message}; {details}"),
    };
    Err(Error::new(format!("{:.MAX_MESSAGE_CHARS$}", printable(&text))))
}

/// A plugin that an earlier agent started holds the lock on its input for as long as it runs.
fn await_predecessor(scratch: &Path, limit: Duration) {
    let (Ok(input), deadline) = (File::open(scratch), Uptime::now() + limit) else { return };
    while input.try_lock().is_err() && Uptime::now() < deadline {
        std::thread::sleep(Duration::from_millis(50));
    }
}

/// Takes memory only for what is written, and refuses what would go beyond the limit.
fn bounded_file() -> Result<File> {
    let file = File::from(memfd_create("cni", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
    file.set_len(MAX_OUTPUT.into())?;
    Ok(fcntl_add_seals(&file, SealFlags::GROW).map(|()| file)?)
}

fn written(mut file: &File) -> Result<Vec<u8>> {
    let mut bytes = vec![0; usize::try_from(file.stream_position()?.min(MAX_OUTPUT.into())).unwrap_or(0)];
    Ok(file.read_exact_at(&mut bytes, 0).map(|()| bytes)?)
}

fn wait(child: &mut Child, deadline: Uptime) -> Result<ExitStatus> {
    let pid = Pid::from_child(child);
    let ended = pidfd_open(pid, PidfdFlags::empty()).and_then(|pidfd| {
        let left = || Timespec::try_from(deadline.since(Uptime::now())).unwrap_or_default();
        rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&pidfd, PollFlags::IN)], Some(&left())))
    });
    if ended == Ok(1) {
        return Ok(child.wait()?);
    }
    let _ = (kill_process_group(pid, Signal::KILL), child.wait());
    Err(ended.map_or_else(Error::from, |_| Error::new("it took too long, and was killed")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plugin_that_misbehaves_is_an_error() {
        let dir = tempfile::tempdir().unwrap();
        // The shell takes its input for the script.
        let run = |script, limit_ms| {
            run(
                "/bin/sh".as_ref(),
                &[("WORD", "ahoy")],
                script,
                &dir.path().join("in"),
                Duration::from_millis(limit_ms),
            )
        };
        assert_eq!(run("printf $WORD", 60_000).unwrap(), b"ahoy");
        for (script, limit_ms, want) in [
            (r#"echo '{"code": 7, "msg": "no room", "details": "at all"}'; exit 1"#, 60_000, "no room; at all"),
            ("printf 'pan\\nic' >&2; exit 2", 60_000, "it ended with exit status: 2: pan\\nic"),
            ("exec yes", 60_000, "its output reached the limit of 1048576 bytes"),
            ("sleep 600", 50, "it took too long, and was killed"),
        ] {
            assert_eq!(run(script, limit_ms).unwrap_err().to_string(), want);
        }
        assert_eq!(files::list(dir.path()).unwrap().len(), 0);
    }
}
