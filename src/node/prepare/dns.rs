//! A pod's `resolv.conf`.

use std::net::IpAddr;
use std::path::Path;

use crate::model::{DnsPolicy, Pod};
use crate::node::PodSettings;
use crate::sys::{Result, files, printable};

pub const MAX_FILE_BYTES: u64 = 1 << 20;

/// The limits of the C libraries' resolvers.
const MAX_SERVERS: usize = 3;
const MAX_SEARCHES: usize = 32;
const MAX_SEARCH_BYTES: usize = 2048;
const MAX_NAME_BYTES: usize = 253;

/// Where the usual stub resolvers list the servers that they ask.
const UPSTREAM_FILES: [&str; 3] =
    ["/run/systemd/resolve/resolv.conf", "/run/NetworkManager/no-stub-resolv.conf", "/run/dnsmasq/resolv.conf"];

/// The reasons and messages of Warning events.
type Warnings = Vec<(&'static str, String)>;
type Read<'a> = &'a dyn Fn(&Path) -> Result<Option<Vec<u8>>>;

#[derive(Default)]
struct Resolver {
    servers: Vec<String>,
    searches: Vec<String>,
    options: Vec<String>,
}

pub struct ResolvConf {
    pub text: String,
    pub warnings: Warnings,
    /// The pod needs the machine's name servers, and the machine names none that it could reach.
    pub provisional: bool,
}

pub fn resolv_conf(pod: &Pod, settings: &PodSettings, read: Read) -> Result<ResolvConf> {
    let (policy, mut warnings) = (pod.spec.dns_policy, Warnings::new());
    let wants_cluster =
        policy == DnsPolicy::ClusterFirstWithHostNet || (policy == DnsPolicy::ClusterFirst && !pod.spec.host_network);
    let (mut resolver, mut provisional) = (Resolver::default(), false);
    if policy != DnsPolicy::None && !settings.resolv_conf.as_os_str().is_empty() {
        resolver = machine_resolver(&settings.resolv_conf, pod.spec.host_network, read)?;
    }
    if wants_cluster && !settings.cluster_dns.is_empty() {
        resolver.use_cluster(&pod.metadata.namespace, settings);
    } else if policy != DnsPolicy::None {
        // A static pod has this policy by default, and usually no cluster to ask.
        if wants_cluster && !pod.is_static() {
            let message = "the node does not have ClusterDNS IP configured and cannot create Pod using \
                \"ClusterFirst\" policy. Falling back to \"Default\" policy.";
            warnings.push(("MissingClusterDNS", message.into()));
        }
        if settings.resolv_conf.as_os_str().is_empty() {
            (resolver.servers, resolver.searches) = (vec!["127.0.0.1".into()], vec![".".into()]);
        } else if resolver.servers.is_empty() {
            provisional = true;
        } else if resolver.is_stub() && !pod.spec.host_network {
            provisional = true;
            let message = format!(
                "{} names only loopback servers, which a pod cannot reach. \
                 Set the node's resolvConf to a file that names the real ones.",
                settings.resolv_conf.display()
            );
            warnings.push(("DNSConfigForming", message));
        }
    }
    if let Some(own) = &pod.spec.dns_config {
        own.nameservers.iter().for_each(|server| add(&mut resolver.servers, server));
        own.searches.iter().for_each(|search| add(&mut resolver.searches, search));
        for option in &own.options {
            let value = option.value.as_deref().unwrap_or_default();
            resolver.set_option(&[option.name.as_str(), if value.is_empty() { "" } else { ":" }, value].concat());
        }
    }
    resolver.fit_limits(&mut warnings);
    Ok(ResolvConf { text: resolver.text(), warnings, provisional })
}

/// Those that the file names now, loopback ones included.
pub fn name_servers(path: &Path) -> Vec<IpAddr> {
    let file = files::read(path, MAX_FILE_BYTES).ok().flatten().unwrap_or_default();
    Resolver::parse(&file).servers.iter().filter_map(|server| server.parse().ok()).collect()
}

/// A missing file is no error: a board's network may come up after its pods.
fn machine_resolver(path: &Path, host_network: bool, read: Read) -> Result<Resolver> {
    let own = Resolver::parse(&read(path)?.unwrap_or_default());
    if host_network || !own.is_stub() {
        return Ok(own);
    }
    let mut upstream = UPSTREAM_FILES.iter().filter_map(|path| Some(Resolver::parse(&read(path.as_ref()).ok()??)));
    Ok(upstream.find(|found| !found.servers.is_empty() && !found.is_stub()).unwrap_or(own))
}

fn add(list: &mut Vec<String>, item: &str) {
    if !list.iter().any(|known| known == item) {
        list.push(item.into());
    }
}

impl Resolver {
    fn parse(file: &[u8]) -> Self {
        let mut resolver = Self::default();
        for line in String::from_utf8_lossy(file).lines() {
            let mut words = line.split_whitespace();
            match words.next() {
                Some("nameserver") => resolver.servers.extend(words.next().map(String::from)),
                Some("search") => {
                    let names = words.map(|name| name.trim_end_matches('.')).filter(|name| !name.is_empty());
                    resolver.searches = names.map(String::from).collect();
                }
                Some("options") => words.for_each(|option| resolver.set_option(option)),
                _ => {}
            }
        }
        resolver
    }

    fn is_stub(&self) -> bool {
        let loopback = |server: &String| server.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback());
        !self.servers.is_empty() && self.servers.iter().all(loopback)
    }

    fn set_option(&mut self, option: &str) {
        self.options.retain(|known| known.split(':').next() != option.split(':').next());
        self.options.push(option.into());
    }

    fn use_cluster(&mut self, namespace: &str, settings: &PodSettings) {
        self.servers = settings.cluster_dns.iter().map(IpAddr::to_string).collect();
        self.options = vec!["ndots:5".into()];
        let domain = &settings.cluster_domain;
        if !domain.is_empty() {
            let cluster = vec![format!("{namespace}.svc.{domain}"), format!("svc.{domain}"), domain.clone()];
            for search in std::mem::replace(&mut self.searches, cluster) {
                add(&mut self.searches, &search);
            }
        }
    }

    fn fit_limits(&mut self, warnings: &mut Warnings) {
        let (servers, searches) = (self.servers.len(), self.searches.len());
        self.servers.truncate(MAX_SERVERS);
        self.searches.truncate(MAX_SEARCHES);
        self.searches.retain(|name| name.len() <= MAX_NAME_BYTES);
        while self.searches.join(" ").len() > MAX_SEARCH_BYTES {
            self.searches.pop();
        }
        for (before, kept, limit, items, line) in [
            (servers, &self.servers, "Nameserver", "nameservers", "nameserver"),
            (searches, &self.searches, "Search Line", "search paths", "search"),
        ] {
            if kept.len() < before {
                let applied = format!("the applied {line} line is: {}", kept.join(" "));
                let message = format!("{limit} limits were exceeded, some {items} have been omitted, {applied}");
                warnings.push(("DNSConfigForming", message));
            }
        }
    }

    fn text(&self) -> String {
        let mut text = String::new();
        let mut line = |key: &str, words: &str| {
            if !words.is_empty() {
                text.extend([key, " ", &printable(words), "\n"]);
            }
        };
        line("search", &self.searches.join(" "));
        self.servers.iter().for_each(|server| line("nameserver", server));
        line("options", &self.options.join(" "));
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::prepare::fixtures::pod;
    use serde_json::{Value, json};

    const MACHINE: &str = "# by DHCP\nsearch old\nsearch lan. . c.test\nnameserver 10.0.0.1\noptions ndots:1 rotate\n";
    const AS_MACHINE: &str = "search lan c.test\nnameserver 10.0.0.1\noptions ndots:1 rotate\n";
    const AS_CLUSTER: &str = "search shop.svc.c.test svc.c.test c.test lan\nnameserver 10.96.0.10\noptions ndots:5\n";

    fn build(spec: Value, cluster: bool, files: &[(&str, &str)]) -> (String, Vec<&'static str>) {
        let cluster_dns = cluster.then(|| "10.96.0.10".parse().unwrap()).into_iter().collect();
        let settings = PodSettings { cluster_dns, cluster_domain: "c.test".into(), ..PodSettings::default() };
        let read = |path: &Path| Ok(files.iter().find(|file| path == file.0).map(|file| file.1.into()));
        let ResolvConf { text, warnings, .. } = resolv_conf(&pod(spec), &settings, &read).unwrap();
        (text, warnings.into_iter().map(|(reason, _)| reason).collect())
    }

    #[test]
    fn each_policy_has_its_base() {
        for (policy, host, cluster, want, warnings) in [
            ("ClusterFirst", false, true, AS_CLUSTER, &[][..]),
            ("ClusterFirst", true, true, AS_MACHINE, &[]),
            ("ClusterFirst", false, false, AS_MACHINE, &["MissingClusterDNS"]),
            ("ClusterFirstWithHostNet", true, true, AS_CLUSTER, &[]),
            ("Default", false, true, AS_MACHINE, &[]),
            ("None", false, true, "", &[]),
        ] {
            let got =
                build(json!({"dnsPolicy": policy, "hostNetwork": host}), cluster, &[("/etc/resolv.conf", MACHINE)]);
            assert_eq!(got, (want.into(), warnings.into()), "{policy} {host}");
        }
    }

    #[test]
    fn the_pods_own_settings_merge_within_the_limits() {
        let spec = json!({"dnsPolicy": "Default", "dnsConfig": {
            "nameservers": ["10.0.0.1", "10.0.0.2", "10.0.0.3", "10.0.0.4"],
            "searches": ["lan", "own"],
            "options": [{"name": "ndots", "value": "2"}, {"name": "x\nnameserver"}],
        }});
        let want = "search lan c.test own\nnameserver 10.0.0.1\nnameserver 10.0.0.2\nnameserver 10.0.0.3\n\
            options rotate ndots:2 x\\nnameserver\n";
        assert_eq!(build(spec, false, &[("/etc/resolv.conf", MACHINE)]), (want.into(), vec!["DNSConfigForming"]));
        for (width, kept) in [(2, 32), (250, 8)] {
            let searches: Vec<_> = (0..40).map(|n| format!("{n:0width$}")).collect();
            let (text, warnings) = build(json!({"dnsPolicy": "None", "dnsConfig": {"searches": searches}}), false, &[]);
            assert_eq!((text.split(' ').count() - 1, warnings), (kept, vec!["DNSConfigForming"]));
        }
    }

    #[test]
    fn only_a_pod_that_lacks_the_machines_servers_waits_for_them() {
        for (spec, machine, want) in [
            (json!({}), "", true),
            (json!({}), "nameserver 127.0.0.53", true),
            (json!({}), MACHINE, false),
            (json!({"hostNetwork": true}), "nameserver 127.0.0.53", false),
            (json!({"dnsPolicy": "None"}), "", false),
        ] {
            let got = resolv_conf(&pod(spec.clone()), &PodSettings::default(), &|_| Ok(Some(machine.into())));
            assert_eq!(got.unwrap().provisional, want, "{spec} {machine}");
        }
    }

    #[test]
    fn a_stub_resolver_gives_way_to_its_upstream() {
        let stub = "nameserver 127.0.0.53\n";
        let files = [("/etc/resolv.conf", stub), (UPSTREAM_FILES[0], MACHINE)];
        assert_eq!(build(json!({"dnsPolicy": "Default"}), false, &files), (AS_MACHINE.into(), vec![]));
        assert_eq!(build(json!({"hostNetwork": true}), false, &files), (stub.into(), vec![]));
        assert_eq!(build(json!({"dnsPolicy": "Default"}), false, &files[..1]), (stub.into(), vec!["DNSConfigForming"]));
    }
}
