//! The keeper: one process that is the parent of every container, and holds their output and exit codes, so that the
//! agent may come and go.
//!
//! It has one thread, waits only in `epoll_wait`, and sets a timeout only while something is being given up on. All
//! that it knows is also in its directory on the tmpfs, from which another keeper can carry on.

mod clients;
mod container;
mod exec;
mod handover;
mod host;
mod link;
mod output;
mod poller;
mod start;

use std::os::fd::{AsFd, OwnedFd, RawFd};

use rustix::net::{SocketFlags, accept_with};
use rustix::process::WaitOptions;

use super::protocol::Reply;
use crate::sys::Result;
use crate::sys::clock::Uptime;
use clients::{Awaits, Client};
use container::{Container, Phase};
use host::Host;
use link::Link;
use poller::Watched;
pub use start::{Origin, run_keeper};

struct Keeper {
    host: Host,
    lock: OwnedFd,
    /// Edge-triggered, so that running out of descriptors does not make the keeper spin.
    listener: Watched,
    child_signals: Watched,
    /// Added through `clients::insert`.
    containers: Vec<Container>,
    clients: Vec<Client>,
    closing: bool,
    /// An agent that had tethered it has gone.
    abandoned: bool,
}

impl Keeper {
    fn serve(&mut self) -> Result<()> {
        let mut changed = true;
        let mut deadline = None;
        loop {
            if changed || deadline.is_some_and(|due| due <= Uptime::now()) {
                self.settle();
                if self.closing && self.containers.is_empty() {
                    return Ok(());
                }
                self.upgrade_if_asked();
                let of_clients = self.clients.iter().filter_map(Client::deadline);
                deadline = self.containers.iter().filter_map(Container::deadline).chain(of_clients).min();
            }
            changed = false;
            for fd in self.host.poller.wait(deadline)? {
                changed |= self.handle(fd);
            }
        }
    }

    /// False if nothing happened but the passing on of output.
    fn handle(&mut self, fd: RawFd) -> bool {
        let Self { host, containers, clients, .. } = self;
        for container in containers.iter_mut() {
            if let Some(stream) = container.output.stream_of(fd) {
                let (id, mut behind) = (&container.state.id, false);
                container.output.pump(stream, &mut |stream, bytes| behind = clients::copy(clients, id, stream, bytes));
                return behind;
            }
            if container.reports_on(fd) {
                container.read_report(host);
            }
        }
        for client in clients.iter_mut() {
            if client.link.is(fd)
                && let Some((request, file)) = client.link.exchange()
                && matches!(client.awaits, Awaits::Nothing)
            {
                client.take_request(host, containers, &request, file);
            }
            if let Awaits::Exec(exec) = &mut client.awaits
                && exec.reports_on(fd)
                && let Err(error) = exec.read_report(&mut client.link)
            {
                client.answer(Err(error));
            }
            client.taps().iter_mut().filter(|tap| tap.is(fd)).for_each(link::Tap::flush);
        }
        let ended = containers.iter().position(|container| container.is_ended_by(fd));
        if ended.is_some() || self.child_signals.is(fd) {
            self.reap();
        }
        // If reaping did not find it, it is an adopted one.
        if let Some(container) = ended.and_then(|at| self.containers.get_mut(at)).filter(|one| one.is_ended_by(fd)) {
            container.ended(&self.host, None);
        }
        true
    }

    /// Besides launchers, the keeper's children are the orphans of containers in the machine's pid namespace.
    fn reap(&mut self) {
        let _ = rustix::io::read(&self.child_signals, &mut [0u8; 128]);
        while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
            let code = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
            if let Some(container) = self.containers.iter_mut().find(|one| one.has_pid(pid.as_raw_pid())) {
                container.ended(&self.host, code);
            }
            for client in &mut self.clients {
                if let Awaits::Exec(exec) = &mut client.awaits
                    && exec.reaped(pid)
                {
                    let started = exec.read_report(&mut client.link);
                    client.answer(started.map(|()| Reply { code, ..Reply::default() }));
                }
            }
        }
    }

    /// An agent that has tethered the keeper has died by the time another asks, so its end is awaited instead.
    fn upgrade_if_asked(&mut self) {
        if self.closing || self.clients.iter().any(|client| matches!(client.awaits, Awaits::OwnEnd)) {
            return;
        }
        while let Some(at) = self.clients.iter().position(|client| matches!(client.awaits, Awaits::Successor(_))) {
            let mut client = self.clients.remove(at);
            let Awaits::Successor(binary) = &client.awaits else { continue };
            let refusal = self.hand_over(binary);
            client.answer(refusal.map(|()| Reply::default()));
            self.clients.push(client);
        }
    }

    /// Draws the consequences of all that has happened.
    fn settle(&mut self) {
        let Self { host, containers, clients, closing, abandoned, .. } = self;
        let now = Uptime::now();
        *abandoned |= clients.iter().any(|client| matches!(client.awaits, Awaits::OwnEnd) && client.link.closed);
        *closing |= *abandoned || clients.iter().any(|client| matches!(client.awaits, Awaits::Shutdown));
        for container in containers.iter_mut() {
            if *closing {
                container.forget();
            }
            if container.empty(host, now) {
                let id = &container.state.id;
                container.output.finish(&mut |stream, bytes| _ = clients::copy(clients, id, stream, bytes));
                container.phase = Phase::Over;
            }
        }
        // Once for those who need a record that is about to go, and again for those who wait for it to have gone.
        clients.iter_mut().for_each(|client| client.review(containers, now));
        let known = containers.len();
        containers.extract_if(.., |container| container.is_due_to_go()).for_each(|container| container.erase(host));
        let mut changed = containers.len() != known;
        for client in clients.iter_mut().filter(|client| !*closing && matches!(client.awaits, Awaits::Room(..))) {
            client.start_if_due(host, containers);
            changed = true;
        }
        if changed {
            clients.iter_mut().for_each(|client| client.review(containers, now));
        }
        clients.retain(|client| !client.link.closed);
        clients::list(clients, containers);
        let behind: Vec<_> =
            clients.iter().filter(|client| client.deadline().is_some()).map(|client| &client.id).collect();
        containers.iter_mut().for_each(|container| container.output.hold(behind.contains(&&container.state.id)));
        while let Ok(socket) = accept_with(self.listener.as_fd(), SocketFlags::CLOEXEC | SocketFlags::NONBLOCK) {
            if let Ok(socket) = host.poller.reading(socket) {
                clients.push(Client { link: Link::new(socket), id: String::new(), awaits: Awaits::Nothing });
            }
        }
    }
}
