//! Child processes that cannot hang a test or outlive it.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command};

use rustix::process::{Pid, Signal};

use super::eventually;

/// A command running in the background, with its output kept. Killed when dropped.
pub struct Process {
    child: Child,
    command: String,
    stdout: File,
    stderr: File,
}

#[derive(Debug)]
pub struct Output {
    pub command: String,
    /// 128 plus the signal's number if one ended the process.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Process {
    /// Standard input stays as `command` has it.
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        // Files, unlike pipes, never block the child, and can be read while its own children hold them open.
        let (stdout, stderr) = (tempfile::tempfile().unwrap(), tempfile::tempfile().unwrap());
        command.stdout(stdout.try_clone().unwrap()).stderr(stderr.try_clone().unwrap());
        let words: Vec<_> = command.get_args().map(|word| word.to_string_lossy()).collect();
        let text = format!("{} {}", command.get_program().display(), words.join(" "));
        let child = command.spawn().unwrap_or_else(|error| panic!("cannot run {text}: {error}"));
        Self { child, command: text, stdout, stderr }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        rustix::process::kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// What it has written so far.
    pub fn stdout(&self) -> String {
        contents(&self.stdout)
    }

    pub fn stderr(&self) -> String {
        contents(&self.stderr)
    }

    /// `None` while it runs.
    pub fn ended(&mut self) -> Option<Output> {
        let status = self.child.try_wait().unwrap()?;
        let code = status.code().or(status.signal().map(|signal| 128 + signal)).unwrap();
        Some(Output { command: self.command.clone(), code, stdout: self.stdout(), stderr: self.stderr() })
    }

    #[track_caller]
    pub fn wait(&mut self) -> Output {
        eventually(&format!("`{}` to end", self.command), || self.ended().ok_or_else(|| self.stderr()))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Output {
    /// Standard output, once the command is known to have succeeded.
    #[track_caller]
    pub fn success(self) -> String {
        assert!(self.code == 0, "`{}` ended with {}:\n{}{}", self.command, self.code, self.stdout, self.stderr);
        self.stdout
    }

    /// Standard error, once the command is known to have failed.
    #[track_caller]
    pub fn failure(self) -> String {
        assert!(self.code != 0, "`{}` should have failed:\n{}{}", self.command, self.stdout, self.stderr);
        self.stderr
    }
}

/// Leaves alone the file's offset, which the child shares.
fn contents(file: &File) -> String {
    let mut bytes = vec![0; file.metadata().unwrap().len().try_into().unwrap()];
    file.read_exact_at(&mut bytes, 0).unwrap();
    String::from_utf8_lossy(&bytes).into_owned()
}
