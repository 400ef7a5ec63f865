//! Decides the Services' DNS records, as the Kubernetes DNS specification gives them. No I/O.

use std::net::Ipv4Addr;

use super::objects::{Known, Port};
use crate::net::dns::{Data, Record, reverse_name};

pub fn records(known: &Known, domain: &str) -> Vec<Record> {
    let mut all = Vec::new();
    for service in known.services.values() {
        let (name, mut own) = (format!("{}.{}.svc.{domain}", service.name, service.namespace), Records::default());
        if service.spec.kind == "ExternalName" {
            all.push(Record { name, data: Data::Alias(service.spec.external_name.trim_end_matches('.').into()) });
            continue;
        }
        let cluster_ip = service.cluster_ip();
        if let Some(ip) = cluster_ip {
            own.add_host(&name, ip);
            own.add_ports(&name, &service.spec.ports, &name);
        }
        for slice in known.slices_of(service) {
            for (ip, endpoint) in slice.ready() {
                let label = Some(endpoint.hostname.clone()).filter(|name| !name.is_empty());
                let host = format!("{}.{name}", label.unwrap_or_else(|| ip.to_string().replace('.', "-")));
                own.add_host(&host, ip);
                if cluster_ip.is_none() {
                    own.add(&name, Data::Address(ip));
                    own.add_ports(&name, &slice.ports, &host);
                }
            }
        }
        all.append(&mut own.0);
    }
    all
}

#[derive(Default)]
struct Records(Vec<Record>);

impl Records {
    fn add(&mut self, name: &str, data: Data) {
        let record = Record { name: name.into(), data };
        if !self.0.contains(&record) {
            self.0.push(record);
        }
    }

    fn add_host(&mut self, name: &str, ip: Ipv4Addr) {
        self.add(name, Data::Address(ip));
        self.add(&reverse_name(ip), Data::Pointer(name.into()));
    }

    /// The Service's own name lists every port, named or not, as it does in CoreDNS.
    fn add_ports(&mut self, service: &str, ports: &[Port], host: &str) {
        for port in ports.iter().filter(|port| port.port != 0) {
            self.add(service, Data::Service(port.port, host.into()));
            if !port.name.is_empty() {
                let name = format!("_{}._{}.{service}", port.name, port.protocol).to_ascii_lowercase();
                self.add(&name, Data::Service(port.port, host.into()));
            }
        }
    }
}
