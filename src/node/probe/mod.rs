//! One attempt at a probe or a lifecycle hook. When to try, and what follows, is the lifecycle's business.

mod dial;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod grpc;
mod hpack;
mod http;

use std::fs::File;
use std::net::IpAddr;
use std::time::Duration;

pub use dial::authority;
pub use http::connect;
use smol::Async;
use smol::future::zip;
use smol::io::AsyncReadExt;

use super::prepare::expand::expand;
use crate::model::{Container, GrpcAction, HttpGetAction, IntOrString, LifecycleHandler, Pod, Probe, Scheme};
use crate::runtime::{ExecSpec, Keeper};
use crate::sys::clock::timeout;
use crate::sys::task::Boxed;
use crate::sys::{Error, KUBERNETES_VERSION, Result};

/// Of a command's output or a response's body.
const MAX_OUTPUT: usize = 10 << 10;
/// How long a command's children may hold its output open after it has exited.
const OUTPUT_PATIENCE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub pod: &'a Pod,
    pub container: &'a Container,
    /// The keeper's id for the container.
    pub id: &'a str,
    pub pod_ip: Option<IpAddr>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Success,
    /// A success that deserves an event.
    Warning(String),
    Failure(String),
    /// The probe could not be carried out, so it counts neither way.
    Unknown(String),
}

pub async fn run_probe(keeper: &Keeper, target: &Target<'_>, probe: &Probe) -> Outcome {
    let seconds = probe.timeout_seconds.max(1);
    let attempt: Boxed<_> = match &probe.exec {
        Some(exec) => Box::pin(exec_probe(keeper, target, &exec.command, seconds)),
        None => Box::pin(network_probe(target, probe, seconds)),
    };
    attempt.await.unwrap_or_else(|error| Outcome::Unknown(error.to_string()))
}

async fn exec_probe(keeper: &Keeper, target: &Target<'_>, command: &[String], seconds: u32) -> Result<Outcome> {
    // As on the kubelet, references see only the values that are written out in `env`.
    let written = |name: &str| target.container.env.iter().rev().find(|var| var.name == name).map(|var| &*var.value);
    let args = command.iter().map(|word| expand(word, &written)).collect::<Result<Vec<_>>>()?;
    let line = args.join(" ");
    Ok(match timeout(Duration::from_secs(seconds.into()), exec(keeper, target.id, args)).await.transpose()? {
        Some((0, _)) => Outcome::Success,
        Some((_, output)) => Outcome::Failure(output),
        None => Outcome::Failure(format!("command timed out: {line:?} timed out after {seconds}s")),
    })
}

async fn network_probe(target: &Target<'_>, probe: &Probe, seconds: u32) -> Result<Outcome> {
    let (attempt, late): (Boxed<Result<Outcome>>, _) = if let Some(action) = &probe.http_get {
        let request = request(target, action, "probe")?;
        let late = format!("Get {:?}: context deadline exceeded (Client.Timeout exceeded)", request.url());
        (Box::pin(async { http::get(request).await.map(http_outcome) }), late)
    } else if let Some(action) = &probe.tcp_socket {
        let (host, port) = (host(target, &action.host)?, port(target, &action.port)?);
        let late = format!("dial tcp {}: i/o timeout", authority(&host, port));
        (Box::pin(async move { dial::tcp(&host, port).await.map(|_| Outcome::Success) }), late)
    } else if let Some(action) = &probe.grpc {
        let late = format!("timeout: health rpc did not complete within {seconds}s");
        (Box::pin(grpc_probe(host(target, "")?, action)), late)
    } else {
        return Err(Error::new("missing probe handler"));
    };
    Ok(match timeout(Duration::from_secs(seconds.into()), attempt).await {
        Some(outcome) => outcome.unwrap_or_else(|error| Outcome::Failure(error.to_string())),
        None => Outcome::Failure(late),
    })
}

fn http_outcome(response: http::Response) -> Outcome {
    match response.status {
        200..300 => Outcome::Success,
        300..400 => {
            let body = String::from_utf8_lossy(&response.body);
            Outcome::Warning(format!("Probe terminated redirects, Response body: {body}"))
        }
        status => Outcome::Failure(format!("HTTP probe failed with statuscode: {status}")),
    }
}

async fn grpc_probe(host: String, action: &GrpcAction) -> Result<Outcome> {
    let address = authority(&host, action.port);
    let connected = dial::tcp(&host, action.port).await;
    let mut stream = connected.map_err(|error| error.during(format!("failed to connect service {address:?}")))?;
    let fault = grpc::check(&mut stream, &address, &action.service).await;
    Ok(fault
        .map_err(|error| error.during("error: health rpc probe failed"))?
        .map_or(Outcome::Success, Outcome::Failure))
}

/// Has no time limit of its own. Dropping the future ends the hook.
pub async fn run_hook(keeper: &Keeper, target: &Target<'_>, handler: &LifecycleHandler) -> Result<()> {
    if let Some(action) = &handler.exec {
        match exec(keeper, target.id, action.command.clone()).await? {
            (0, _) => Ok(()),
            (code, output) => {
                Err(Error::new(format!("command '{}' exited with {code}: {output}", action.command.join(" "))))
            }
        }
    } else if let Some(action) = &handler.http_get {
        Box::pin(http_hook(target, action)).await
    } else if let Some(action) = &handler.sleep {
        smol::Timer::after(Duration::from_secs(u64::try_from(action.seconds).unwrap_or(0))).await;
        Ok(())
    } else {
        Err(Error::new("invalid handler: a hook must be exec, httpGet or sleep"))
    }
}

/// Any status will do. A server that turns out to speak plain HTTP is asked again, without the credentials.
async fn http_hook(target: &Target<'_>, action: &HttpGetAction) -> Result<()> {
    let mut request = request(target, action, "lifecycle")?;
    match http::get(request.clone()).await {
        Err(error) if error.to_string().ends_with(http::NOT_TLS) => {
            request.tls = false;
            request.headers.retain(|(name, _)| !name.eq_ignore_ascii_case("authorization"));
            http::get(request).await.map_err(|_| error)
        }
        answer => answer,
    }
    .map(drop)
}

/// The exit code, and the start of standard output followed by standard error.
async fn exec(keeper: &Keeper, id: &str, args: Vec<String>) -> Result<(i32, String)> {
    let mut session = keeper.exec(id, &ExecSpec { args, ..ExecSpec::default() }).await?;
    let (mut out, mut err, mut code) = (Vec::new(), Vec::new(), None);
    let reading = zip(drain(session.stdout.take(), &mut out), drain(session.stderr.take(), &mut err));
    let waiting = async {
        code = Some(session.wait().await);
        smol::Timer::after(OUTPUT_PATIENCE).await;
    };
    smol::future::or(async { _ = reading.await }, waiting).await;
    out.append(&mut err);
    out.truncate(MAX_OUTPUT);
    let code = match code {
        Some(code) => code?,
        None => session.wait().await?,
    };
    Ok((code, String::from_utf8_lossy(&out).into_owned()))
}

/// Reads past the limit, so that the command is not held up.
async fn drain(stream: Option<Async<File>>, kept: &mut Vec<u8>) {
    let (Some(mut stream), mut buffer) = (stream, vec![0; 4096]) else { return };
    while let Ok(count @ 1..) = stream.read(&mut buffer).await {
        kept.extend(buffer.iter().take(count.min(MAX_OUTPUT - kept.len())));
        // A command that writes without end must not keep the executor, and its own deadline, waiting.
        smol::future::yield_now().await;
    }
}

fn host(target: &Target, named: &str) -> Result<String> {
    match target.pod_ip {
        _ if !named.is_empty() => Ok(named.into()),
        Some(ip) => Ok(ip.to_string()),
        // The machine has no address yet, but its pods can be reached all the same.
        None if target.pod.spec.host_network => Ok("127.0.0.1".into()),
        None => Err(Error::new("the pod has no address")),
    }
}

fn port(target: &Target, port: &IntOrString) -> Result<u16> {
    let number = match port {
        IntOrString::Int(number) => u16::try_from(*number).ok(),
        IntOrString::String(name) => {
            let named = target.container.ports.iter().find(|port| port.name == *name);
            let number = named.map(|port| port.container_port).or(name.parse().ok());
            Some(number.ok_or_else(|| Error::new(format!("the container has no port named {name:?}")))?)
        }
    };
    number.filter(|number| *number != 0).ok_or_else(|| Error::new("invalid port number"))
}

fn request(target: &Target, action: &HttpGetAction, role: &str) -> Result<http::Request> {
    let mut headers: Vec<_> = action.http_headers.iter().map(|one| (one.name.clone(), one.value.clone())).collect();
    for (name, default) in [("User-Agent", user_agent(role)), ("Accept", "*/*".into())] {
        if !headers.iter().any(|(given, _)| given.eq_ignore_ascii_case(name)) {
            headers.push((name.into(), default));
        }
        // Giving one of these an empty value is how a pod leaves it out.
        headers.retain(|(given, value)| !(given.eq_ignore_ascii_case(name) && value.is_empty()));
    }
    let (host, port) = (host(target, &action.host)?, port(target, &action.port)?);
    Ok(http::Request {
        tls: action.scheme == Scheme::Https,
        host,
        port,
        target: http::action_target(&action.path),
        headers,
    })
}

/// Such as `kube-probe/1.34`, which servers match on to keep probes out of their logs.
fn user_agent(role: &str) -> String {
    let version = KUBERNETES_VERSION.trim_start_matches('v');
    format!("kube-{role}/{}", version.rsplit_once('.').map_or(version, |(minor, _)| minor))
}

#[cfg(test)]
mod tests;
