//! Runs the `exec` credential plugin of a kubeconfig.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde_json::{Value, json};

use super::kubeconfig::{Cluster, text};
use crate::model::parse_json;
use crate::sys::clock::{Timestamp, Uptime};
use crate::sys::{Context, Error, Result};

const VERSIONS: [&str; 2] = ["client.authentication.k8s.io/v1", "client.authentication.k8s.io/v1beta1"];
const TIME_LIMIT: Duration = Duration::from_secs(30);
const MAX_OUTPUT: usize = 1 << 20;

pub struct Plugin {
    command: PathBuf,
    args: Vec<String>,
    env: Vec<(String, String)>,
    api_version: String,
    install_hint: String,
}

/// At least one of a token and a certificate.
pub struct Issued {
    pub token: Option<String>,
    /// The chain and its key.
    pub certificate: Option<(String, String)>,
    pub expires: Option<Timestamp>,
}

impl Plugin {
    pub(super) fn read(exec: &Value, cluster: &Cluster, dir: &Path) -> Result<Self> {
        let command = text(exec, "command")?.ok_or_else(|| Error::new("it names no command"))?;
        let api_version = text(exec, "apiVersion")?.filter(|version| VERSIONS.contains(version));
        let api_version = api_version.ok_or_else(|| Error::new(format!("apiVersion must be {}", VERSIONS[0])))?;
        if exec["interactiveMode"] == "Always" {
            return Err(Error::new("interactiveMode is Always, and a node has no terminal"));
        }
        let list = |field: &str| exec[field].as_array().into_iter().flatten();
        let string = |value: &Value| {
            value.as_str().map(str::to_owned).ok_or_else(|| Error::new("args and env must hold only strings"))
        };
        let (mut args, mut env) = (Vec::new(), Vec::new());
        for arg in list("args") {
            args.push(string(arg)?);
        }
        for variable in list("env") {
            env.push((string(&variable["name"])?, string(&variable["value"])?));
        }
        let mut info = json!({"apiVersion": api_version, "kind": "ExecCredential", "spec": {"interactive": false}});
        if exec["provideClusterInfo"] == true {
            info["spec"]["cluster"] = cluster.for_plugin();
        }
        env.push(("KUBERNETES_EXEC_INFO".into(), info.to_string()));
        Ok(Self {
            command: if command.contains('/') { dir.join(command) } else { command.into() },
            args,
            env,
            api_version: api_version.into(),
            install_hint: text(exec, "installHint")?.unwrap_or_default().into(),
        })
    }

    /// Blocks for at most the time limit. The plugin's complaints go to the agent's standard error.
    pub fn run(&self) -> Result<Issued> {
        self.run_within(TIME_LIMIT).context(|| format!("credential plugin {}", self.command.display()))
    }

    fn run_within(&self, limit: Duration) -> Result<Issued> {
        let mut command = Command::new(&self.command);
        for (name, value) in &self.env {
            command.env(name, value);
        }
        let spawned = command.args(&self.args).stdin(Stdio::null()).stdout(Stdio::piped()).spawn();
        let mut child = spawned.map_err(|error| Error::from(error).remedy(&self.install_hint))?;
        let output = output(&mut child, Uptime::now() + limit).inspect_err(|_| {
            // These fail only if it has ended already.
            let _ = (child.kill(), child.wait());
        })?;
        // The parser's own message could quote a credential.
        let answer = parse_json(&output).map_err(|_| Error::new("its output is not JSON"))?;
        if answer["kind"] != "ExecCredential" || answer["apiVersion"] != self.api_version {
            return Err(Error::new(format!("its output is not an ExecCredential of {}", self.api_version)));
        }
        let field = |name| text(&answer["status"], name).map(|text| text.map(str::to_owned));
        let issued = Issued {
            token: field("token")?,
            certificate: field("clientCertificateData")?.zip(field("clientKeyData")?),
            expires: field("expirationTimestamp")?.as_deref().and_then(Timestamp::parse),
        };
        if issued.token.is_none() && issued.certificate.is_none() {
            return Err(Error::new("it gave neither a token nor a certificate with its key"));
        }
        Ok(issued)
    }
}

fn output(child: &mut Child, deadline: Uptime) -> Result<Vec<u8>> {
    let left = || {
        Some(deadline.since(Uptime::now())).filter(|left| !left.is_zero()).ok_or_else(|| Error::new("it took too long"))
    };
    let (mut output, mut chunk) = (Vec::new(), [0; 1024]);
    while let Some(stdout) = &mut child.stdout {
        let wait = Timespec::try_from(left()?).unwrap_or_default();
        if rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(stdout, PollFlags::IN)], Some(&wait)))? == 0 {
            continue;
        }
        match stdout.read(&mut chunk)? {
            0 => child.stdout = None,
            count => output.extend_from_slice(&chunk[..count]),
        }
        if output.len() > MAX_OUTPUT {
            return Err(Error::new(format!("its output is larger than the limit of {MAX_OUTPUT} bytes")));
        }
    }
    loop {
        match child.try_wait()? {
            Some(status) if status.success() => return Ok(output),
            Some(status) => return Err(Error::new(format!("it ended with {status}"))),
            None => std::thread::sleep(left()?.min(Duration::from_millis(5))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plugin_that_misbehaves_is_an_error() {
        for (script, limit_ms, want) in [
            ("exit 3", 30_000, "exit status: 3"),
            ("echo secret", 30_000, "its output is not JSON"),
            ("echo {}", 30_000, "not an ExecCredential"),
            (r#"echo '{"kind":"ExecCredential","apiVersion":"v"}'"#, 30_000, "neither a token"),
            ("exec yes", 30_000, "larger than the limit"),
            ("exec sleep 600", 50, "took too long"),
            ("exec sleep 600 >&-", 50, "took too long"),
        ] {
            let plugin = Plugin {
                command: "sh".into(),
                args: vec!["-c".into(), script.into()],
                env: Vec::new(),
                api_version: "v".into(),
                install_hint: String::new(),
            };
            let error = plugin.run_within(Duration::from_millis(limit_ms)).err().unwrap().to_string();
            assert!(error.contains(want), "{script}: {error}");
        }
    }
}
