//! Runs a standalone node's DNS server while a pod needs it.

use std::net::{SocketAddr, SocketAddrV4};
use std::rc::Rc;

use super::names;
use super::objects::Known;
use crate::net::Cidr;
use crate::net::dns::{self, Listener, Server, Zone};
use crate::node::{PodSettings, prepare};
use crate::sys::{Error, Result};

pub struct Resolver {
    pub pods: Cidr,
    server: Rc<Server>,
    /// On a port of the kernel's choice, to which the rules lead.
    listener: Listener,
    /// On port 53 itself, while there are no rules.
    direct: Option<Listener>,
}

impl Resolver {
    pub fn start(pods: Cidr, settings: &PodSettings) -> Result<Self> {
        let ip = pods.gateway().ok_or_else(|| Error::new(format!("cannot serve DNS in {pods}")))?;
        let file = settings.resolv_conf.clone();
        let upstream = move || {
            let others = prepare::name_servers(&file).into_iter().filter(|server| *server != ip);
            others.map(|server| SocketAddr::new(server, dns::PORT)).collect()
        };
        let server = Server::new(pods, Box::new(upstream));
        Ok(Self { pods, listener: server.listen(ip, 0)?, server, direct: None })
    }

    pub fn address(&self) -> SocketAddrV4 {
        self.listener.address
    }

    pub fn learn(&self, known: &Known, settings: &PodSettings) {
        let domain = settings.cluster_domain.trim_matches('.').to_ascii_lowercase();
        self.server.set_zone(Zone::new(&domain, self.pods, names::records(known, &domain)));
    }

    pub fn set_has_rules(&mut self, has_rules: bool) -> Result<()> {
        if has_rules {
            self.direct = None;
        } else if self.direct.is_none() {
            self.direct = Some(self.server.listen(*self.address().ip(), dns::PORT)?);
        }
        Ok(())
    }
}
