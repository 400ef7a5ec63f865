//! Decides the answer to a question from the cluster's records. No I/O.

use std::net::Ipv4Addr;

use super::wire::{self, Code, Data, Record};
use crate::net::Cidr;

const MAX_ALIASES: usize = 8;
/// Of the Kubernetes DNS specification.
const SCHEMA_VERSION: &str = "1.1.0";
const REVERSE: &str = "in-addr.arpa";

#[derive(Default)]
pub struct Zone {
    /// Empty for none.
    domain: String,
    pods: Cidr,
    records: Vec<Record>,
}

#[derive(Debug, PartialEq)]
pub enum Answer<'a> {
    /// From the zone with this name.
    Here(Code, Vec<Record>, &'a str),
    /// Aliases that lead to a name which other servers know.
    Leads(Vec<Record>, String),
    Elsewhere,
}

/// The name of an address's PTR record.
pub fn reverse_name(ip: Ipv4Addr) -> String {
    format!("{}.{REVERSE}", Ipv4Addr::from_bits(ip.to_bits().swap_bytes()))
}

impl Zone {
    pub fn new(domain: &str, pods: Cidr, mut records: Vec<Record>) -> Self {
        records.push(Record { name: domain.into(), data: Data::Authority });
        records.push(Record { name: format!("dns-version.{domain}"), data: Data::Text(SCHEMA_VERSION) });
        Self { domain: domain.into(), pods, records }
    }

    pub fn answer(&self, name: &str, kind: u16) -> Answer<'_> {
        let (mut name, mut aliases) = (name.to_owned(), Vec::new());
        while aliases.len() <= MAX_ALIASES {
            let mut found: Vec<_> = self.records.iter().filter(|record| record.name == name).cloned().collect();
            found.extend(self.pod_address(&name).map(|ip| Record { name: name.clone(), data: Data::Address(ip) }));
            let Some(zone) = self.zone_of(&name, !found.is_empty()) else {
                return if aliases.is_empty() { Answer::Elsewhere } else { Answer::Leads(aliases, name) };
            };
            if let Some(Record { data: Data::Alias(target), .. }) = found.first()
                && !matches!(kind, wire::CNAME | wire::ANY)
            {
                name.clone_from(target);
                aliases.append(&mut found);
                continue;
            }
            let code = if found.is_empty() && !self.has_children(&name) { Code::NoSuchName } else { Code::Success };
            aliases.extend(found.into_iter().filter(|record| kind == wire::ANY || record.data.kind() == kind));
            return Answer::Here(code, aliases, zone);
        }
        Answer::Here(Code::Failure, Vec::new(), &self.domain)
    }

    fn zone_of(&self, name: &str, has_records: bool) -> Option<&str> {
        if let Some(ip) = below(name, REVERSE).and_then(|digits| digits.parse::<Ipv4Addr>().ok()) {
            let ip = Ipv4Addr::from_bits(ip.to_bits().swap_bytes());
            return (has_records || Cidr::around(ip.into(), self.pods.prefix()) == Some(self.pods)).then_some(REVERSE);
        }
        // A Service's full name with one of the machine's search domains after it. Were the machine offline, the
        // failure of that look-up would keep musl from trying the name itself.
        let is_searched = name.contains(&format!(".svc.{}.", self.domain));
        let is_inside = name == self.domain || below(name, &self.domain).is_some() || is_searched;
        (is_inside && !self.domain.is_empty()).then_some(&self.domain)
    }

    /// From `10-244-0-5.NAMESPACE.pod.DOMAIN`.
    fn pod_address(&self, name: &str) -> Option<Ipv4Addr> {
        let (address, namespace) = below(below(name, &self.domain)?, "pod")?.split_once('.')?;
        address.replace('-', ".").parse().ok().filter(|_| !namespace.contains('.'))
    }

    /// Such a name exists, though it has no record: a resolver may take "no such name" to cover all below it.
    fn has_children(&self, name: &str) -> bool {
        let is_pods = |name: &str| below(name, &self.domain) == Some("pod");
        is_pods(name)
            || name.split_once('.').is_some_and(|(_, parent)| is_pods(parent))
            || self.records.iter().any(|record| below(&record.name, name).is_some())
    }
}

/// The labels of `name` before those of `parent`.
fn below<'a>(name: &'a str, parent: &str) -> Option<&'a str> {
    name.strip_suffix(parent)?.strip_suffix('.')
}
