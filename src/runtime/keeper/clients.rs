//! Requests, and what each client is waiting for.

use std::os::fd::{AsFd, OwnedFd};

use super::container::{Container, Phase};
use super::exec::Exec;
use super::handover;
use super::host::{Host, PidNamespace};
use super::link::{Link, Tap};
use crate::runtime::StartFailure;
use crate::runtime::protocol::{self, Op, Passed, Reply, Request, Start, State, VERSION};
use crate::sys::clock::Uptime;
use crate::sys::{Error, Result};

pub struct Client {
    pub link: Link,
    /// The container that it asked about.
    pub id: String,
    pub awaits: Awaits,
}

pub enum Awaits {
    /// It has not asked yet.
    Nothing,
    List,
    Launch,
    Exit,
    Removal,
    /// An earlier container with this id must go first.
    Room(Start, OwnedFd),
    Exec(Exec),
    /// The code is there once the container is over.
    Output {
        taps: Vec<Tap>,
        ended: Option<Option<i32>>,
    },
    Shutdown,
    /// This binary is to take over.
    Successor(OwnedFd),
    /// No container may outlast it.
    OwnEnd,
    /// It has its answer, and will hang up.
    Done,
}

fn find<'a>(containers: &'a mut [Container], id: &str) -> Result<&'a mut Container> {
    let found = place_of(containers, id).ok().and_then(|place| containers.get_mut(place));
    found.ok_or_else(|| Error::new(format!("the keeper has no container {id:?}")))
}

/// Where the container is, or else where it belongs.
fn place_of(containers: &[Container], id: &str) -> std::result::Result<usize, usize> {
    containers.binary_search_by(|container| container.state.id.as_str().cmp(id))
}

/// Every event has each waiting client look for its container, so they are kept in the order of their ids.
pub fn insert(containers: &mut Vec<Container>, container: Container) {
    let (Ok(place) | Err(place)) = place_of(containers, &container.state.id);
    containers.insert(place, container);
}

fn with_states(states: Vec<State>) -> Reply {
    Reply { states, ..Reply::default() }
}

impl Client {
    pub fn answer(&mut self, reply: Result<Reply>) {
        self.link.send(&reply.unwrap_or_else(|error| Reply { error: Some(error.to_string()), ..Reply::default() }));
        self.awaits = Awaits::Done;
    }

    pub fn take_request(&mut self, host: &Host, containers: &mut [Container], text: &[u8], file: Option<OwnedFd>) {
        if let Some(reply) = self.obey(host, containers, text, file).transpose() {
            self.answer(reply);
        }
    }

    /// Gives the reply, or sets what the client awaits.
    fn obey(
        &mut self,
        host: &Host,
        containers: &mut [Container],
        text: &[u8],
        file: Option<OwnedFd>,
    ) -> Result<Option<Reply>> {
        let request: Request = protocol::decode_strictly(text)?;
        if request.version != VERSION {
            let versions = format!("the keeper speaks version {VERSION} and the agent version {}", request.version);
            return Err(protocol::outdated(versions));
        }
        self.id = request.id;
        let incomplete = || Error::new("the request is incomplete");
        self.awaits = match request.op {
            Op::List => Awaits::List,
            Op::Signal => {
                find(containers, &self.id)?.signal(request.signal.ok_or_else(incomplete)?)?;
                return Ok(Some(Reply::default()));
            }
            Op::Start => {
                let plain = self.id.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
                let start = request.start.ok_or_else(incomplete)?;
                if !plain || !(1..=128).contains(&self.id.len()) || start.cgroup.is_empty() {
                    return Err(Error::new(
                        "a container needs a cgroup, and an id of up to 128 letters, digits and dashes",
                    ));
                }
                Awaits::Room(start, file.ok_or_else(incomplete)?)
            }
            Op::Wait => Awaits::Exit,
            Op::Forget => {
                find(containers, &self.id).into_iter().for_each(Container::forget);
                Awaits::Removal
            }
            Op::Exec => {
                Awaits::Exec(Exec::launch(host, find(containers, &self.id)?, &request.session.ok_or_else(incomplete)?)?)
            }
            Op::Attach => {
                self.attach(host, find(containers, &self.id)?, request.session.ok_or_else(incomplete)?.stdin)?
            }
            Op::Shutdown => Awaits::Shutdown,
            Op::Tether => Awaits::OwnEnd,
            Op::Upgrade => match file.ok_or_else(incomplete)? {
                binary if handover::is_running(&binary)? => return Ok(Some(Reply::default())),
                binary => Awaits::Successor(binary),
            },
        };
        Ok(None)
    }

    fn attach(&mut self, host: &Host, container: &mut Container, wants_stdin: bool) -> Result<Awaits> {
        container.pidfd()?;
        let Start { stdin, stdin_once, tty, .. } = container.state.start;
        let (mut taps, mut streams) = (Vec::new(), Vec::new());
        for name in [Passed::Stdout, Passed::Stderr].into_iter().take(if tty { 1 } else { 2 }) {
            let (tap, end) = Tap::new(&host.poller)?;
            taps.push(tap);
            streams.push((name, end));
        }
        if tty {
            streams.extend(container.output.input(false)?.map(|master| (Passed::Terminal, master)));
        }
        if stdin && wants_stdin {
            streams.extend(container.output.input(stdin_once && !tty)?.map(|end| (Passed::Stdin, end)));
        }
        self.link.send_streams(&streams);
        Ok(Awaits::Output { taps, ended: None })
    }

    /// Launches the container that this client asked for, unless it is known already.
    pub fn start_if_due(&mut self, host: &Host, containers: &mut Vec<Container>) {
        let Awaits::Room(start, plan) = &self.awaits else { return };
        match find(containers, &self.id) {
            Ok(known) if known.forgotten || (protocol::is_pause(&self.id) && known.state.end.is_some()) => return,
            Ok(_) => {}
            Err(_) => {
                let namespace = match &start.pid_of {
                    Some(other) => find(containers, other).and_then(|other| other.pidfd()).map(PidNamespace::Of),
                    None => Ok(if start.host_pid { PidNamespace::Keepers } else { PidNamespace::New }),
                };
                match namespace
                    .map(|namespace| Container::launch(host, &self.id, start.clone(), namespace, plan.as_fd()))
                {
                    Ok(container) => insert(containers, container),
                    Err(error) => return self.answer(Err(error.during("cannot share a pid namespace"))),
                }
            }
        }
        self.awaits = Awaits::Launch;
    }

    /// Answers, if what it awaits has come.
    pub fn review(&mut self, containers: &mut [Container], now: Uptime) {
        if !matches!(self.awaits, Awaits::Launch | Awaits::Exit | Awaits::Removal | Awaits::Output { .. }) {
            return;
        }
        let reply = match (&mut self.awaits, find(containers, &self.id)) {
            (Awaits::Output { taps, ended }, container) => {
                if let Some(over) = container.ok().filter(|container| container.phase == Phase::Over) {
                    *ended = Some(over.state.end.as_ref().and_then(|end| end.code));
                }
                match (taps.iter().filter_map(Tap::deadline).min(), *ended) {
                    (Some(deadline), _) if deadline <= now => Err(Error::new("the attached client stopped reading")),
                    (None, Some(code)) => Ok(Reply { code, ..Reply::default() }),
                    _ => return,
                }
            }
            (Awaits::Removal, Err(_)) => Ok(Reply::default()),
            (Awaits::Removal, Ok(container)) => return container.forget(),
            (_, Err(error)) => Err(error),
            (awaits, Ok(container)) => match (&container.failure, container.phase) {
                (Some(StartFailure { stage, error }), Phase::Over) => {
                    Ok(Reply { error: Some(error.to_string()), stage: Some(*stage), ..Reply::default() })
                }
                (Some(_), _) | (_, Phase::Launching) => return,
                (_, phase) if phase != Phase::Over && matches!(awaits, Awaits::Exit) => return,
                _ => Ok(with_states(vec![container.published()])),
            },
        };
        self.answer(reply);
    }

    pub fn taps(&mut self) -> &mut [Tap] {
        if let Awaits::Output { taps, .. } = &mut self.awaits { taps } else { &mut [] }
    }

    /// When it will be dropped, if it is attached and has fallen behind.
    pub fn deadline(&self) -> Option<Uptime> {
        let Awaits::Output { taps, .. } = &self.awaits else { return None };
        taps.iter().filter_map(Tap::deadline).min()
    }
}

/// Passes a container's output to those who are attached to it. True if one has fallen behind.
pub fn copy(clients: &mut [Client], id: &str, stream: usize, bytes: &[u8]) -> bool {
    let mut behind = false;
    for tap in clients.iter_mut().filter(|client| client.id == id).filter_map(|client| client.taps().get_mut(stream)) {
        tap.push(bytes);
        behind |= tap.deadline().is_some();
    }
    behind
}

/// Answers those who want the list, once it is certain that no container will start that is not on it. A launch that
/// nobody waits for is called off, so one that hangs cannot hold up the agent that follows the one that asked for it.
pub fn list(clients: &mut [Client], containers: &mut [Container]) {
    if !clients.iter().any(|client| matches!(client.awaits, Awaits::List)) {
        return;
    }
    let mut certain = true;
    for container in containers.iter_mut().filter(|one| one.phase == Phase::Launching && !one.forgotten) {
        let waits = |client: &Client| matches!(client.awaits, Awaits::Launch) && client.id == container.state.id;
        if container.state.run.is_some() || clients.iter().any(waits) { certain = false } else { container.forget() }
    }
    for client in clients.iter_mut().filter(|client| certain && matches!(client.awaits, Awaits::List)) {
        let listed = containers
            .iter()
            .filter(|one| one.failure.is_none() && !one.forgotten && !protocol::is_pause(&one.state.id));
        client.answer(Ok(with_states(listed.map(Container::published).collect())));
    }
}
