//! A pod's place on the network: its names, its sandbox, its host ports and the files that describe them.

use std::fs::{self, Permissions};
use std::net::IpAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::{dns, sysctls};
use crate::api::events::Subject;
use crate::model::{Pod, Protocol};
use crate::net::{self, HostPort};
use crate::node::PodContext;
use crate::runtime::SandboxSpec;
use crate::sys::pool::DISK;
use crate::sys::tick::next_tick;
use crate::sys::{Context, Error, Result, files, mount};

/// Every container gets these in `/etc`.
pub const FILES: [&str; 3] = ["hosts", "hostname", "resolv.conf"];

/// In the pod's folder on the tmpfs.
pub const SANDBOX: &str = "sandbox";

const MAX_HOSTS_BYTES: u64 = 4 << 20;

/// Beside those files, and written after them. While `resolv.conf` is provisional, this is a copy of it.
const GIVEN: &str = "given";
const FINAL: &str = "final";

const LOOPBACK_HOSTS: &str = "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n\
    fe00::0\tip6-localnet\nfe00::0\tip6-mcastprefix\nfe00::1\tip6-allnodes\nfe00::2\tip6-allrouters\n";

pub fn dir(ctx: &PodContext) -> PathBuf {
    ctx.run_dir.join("etc")
}

/// The short name, and the full one if the pod has a subdomain.
fn names<'a>(pod: &'a Pod, cluster_domain: &str) -> (&'a str, Option<String>) {
    if let Some(name) = &pod.spec.hostname_override {
        return (name, None);
    }
    let name = if pod.spec.hostname.is_empty() { &pod.metadata.name } else { &pod.spec.hostname };
    let short =
        name.get(..63).filter(|_| name.len() > 63).map_or(name.as_str(), |cut| cut.trim_end_matches(['-', '.']));
    let (subdomain, namespace) = (&pod.spec.subdomain, &pod.metadata.namespace);
    (short, (!subdomain.is_empty()).then(|| format!("{short}.{subdomain}.{namespace}.svc.{cluster_domain}")))
}

/// What `hostname` prints in the pod.
pub fn kernel_name(pod: &Pod, cluster_domain: &str) -> Result<String> {
    match names(pod, cluster_domain) {
        _ if pod.spec.host_network => Ok(rustix::system::uname().nodename().to_string_lossy().into_owned()),
        (_, Some(full)) if pod.spec.set_hostname_as_fqdn && full.len() > 64 => Err(Error::new(format!(
            "failed to construct FQDN from pod hostname and cluster domain, FQDN {full} is too long \
             (64 characters is the max, {} characters requested)",
            full.len()
        ))),
        (_, Some(full)) if pod.spec.set_hostname_as_fqdn => Ok(full),
        (short, _) => Ok(short.into()),
    }
}

pub fn sandbox(ctx: &PodContext) -> Result<SandboxSpec> {
    let spec = &ctx.pod.spec;
    let sysctls = spec.security_context.sysctls.iter();
    Ok(SandboxSpec {
        dir: ctx.run_dir.join(SANDBOX),
        host_network: spec.host_network,
        host_ipc: spec.host_ipc,
        hostname: kernel_name(&ctx.pod, &ctx.facts.settings.cluster_domain)?,
        sysctls: sysctls.map(|sysctl| (sysctls::dotted(&sysctl.name), sysctl.value.clone())).collect(),
    })
}

/// The ports to forward. A `hostNetwork` pod listens on the node itself and needs none.
pub fn host_ports(pod: &Pod) -> Vec<HostPort> {
    let ports = pod.spec.host_ports().filter(|_| !pod.spec.host_network).filter_map(|port| {
        Some(HostPort {
            protocol: match port.protocol {
                Protocol::Tcp => net::Protocol::Tcp,
                Protocol::Udp => net::Protocol::Udp,
                Protocol::Sctp => net::Protocol::Sctp,
            },
            // An address that cannot be read must not come to mean every address.
            host_ip: if port.host_ip.is_empty() { None } else { Some(port.host_ip.parse().ok()?) },
            host_port: port.host_port,
            container_port: port.container_port,
        })
    });
    ports.collect()
}

/// Writes `hostname` and `resolv.conf` once. From then on they are the pod's: a VPN client sets its own resolver.
pub async fn write_network_files(ctx: &PodContext) -> Result<()> {
    let (dir, hostname) = (dir(ctx), kernel_name(&ctx.pod, &ctx.facts.settings.cluster_domain)? + "\n");
    if dir.join(GIVEN).exists() {
        return Ok(());
    }
    DISK.run(move || {
        // Containers can write to these files, so they get a tmpfs of their own to fill and not the node's.
        mount::tmpfs(&dir, 0o700, Some(2 * MAX_HOSTS_BYTES))?;
        put(&dir.join("hostname"), &hostname)
    })
    .await?;
    write_resolver(ctx)
}

/// A board's pods may start before its network. Ends once the pod has name servers, the machine's or its own.
pub async fn await_name_servers(ctx: &PodContext) {
    let read = |name| files::read(&dir(ctx).join(name), dns::MAX_FILE_BYTES).ok().flatten();
    let provisional = || read(GIVEN).is_some_and(|given| Some(given) == read("resolv.conf"));
    while provisional() {
        next_tick().await;
        if let Some(Err(error)) = provisional().then(|| write_resolver(ctx)) {
            ctx.events.warning(&Subject::pod(&ctx.pod), "DNSConfigForming", error.to_string());
        }
    }
}

fn write_resolver(ctx: &PodContext) -> Result<()> {
    let mut settings = ctx.facts.settings.clone();
    if settings.own_dns {
        settings.cluster_dns.extend(ctx.facts.pod_cidr.and_then(net::Cidr::gateway).map(IpAddr::from));
    }
    let made = dns::resolv_conf(&ctx.pod, &settings, &|path| files::read(path, dns::MAX_FILE_BYTES))?;
    let (record, given) = (dir(ctx).join(GIVEN), if made.provisional { &made.text } else { FINAL });
    if holds(&record, given) {
        return Ok(());
    }
    put(&dir(ctx).join("resolv.conf"), &made.text)?;
    files::write_atomic(&record, given.as_bytes())?;
    for (reason, message) in made.warnings {
        ctx.events.warning(&Subject::pod(&ctx.pod), reason, message);
    }
    Ok(())
}

/// Blocks. As on the kubelet, the start of a container undoes what the pod has written to this file.
pub fn write_hosts(path: &Path, pod: &Pod, cluster_domain: &str, pod_ips: &[IpAddr]) -> Result<()> {
    let machine = if pod.spec.host_network { files::read("/etc/hosts".as_ref(), MAX_HOSTS_BYTES)? } else { None };
    put(path, &hosts_file(pod, cluster_domain, pod_ips, &machine.unwrap_or_default()))
}

fn holds(path: &Path, text: &str) -> bool {
    matches!(files::read(path, text.len() as u64), Ok(Some(held)) if held == text.as_bytes())
}

/// In place, because a container's mount would not follow a rename.
fn put(path: &Path, text: &str) -> Result<()> {
    let readable = |()| fs::set_permissions(path, Permissions::from_mode(0o644));
    if holds(path, text) { Ok(()) } else { fs::write(path, text).and_then(readable).cannot("write", path) }
}

fn hosts_file(pod: &Pod, cluster_domain: &str, pod_ips: &[IpAddr], machine: &[u8]) -> String {
    let mut text = match names(pod, cluster_domain) {
        _ if pod.spec.host_network => {
            format!("# Kubernetes-managed hosts file (host network).\n{}", String::from_utf8_lossy(machine))
        }
        (short, full) => {
            let full = full.map(|full| full + "\t").unwrap_or_default();
            let own: String = pod_ips.iter().map(|ip| format!("{ip}\t{full}{short}\n")).collect();
            format!("# Kubernetes-managed hosts file.\n{LOOPBACK_HOSTS}{own}")
        }
    };
    if !pod.spec.host_aliases.is_empty() {
        text.push_str("\n# Entries added by HostAliases.\n");
    }
    for alias in &pod.spec.host_aliases {
        text.extend([&alias.ip, "\t", &alias.hostnames.join("\t"), "\n"]);
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::prepare::fixtures::pod;
    use serde_json::json;

    #[test]
    fn names_reach_the_kernel_and_the_hosts_file() {
        let (full, long, cut) = ("web.crew.shop.svc.c.test", "a".repeat(61) + "-.tail", "a".repeat(61));
        let both = format!("{full}\tweb");
        for (spec, kernel, listed) in [
            (json!({}), "app", "app"),
            (json!({"setHostnameAsFQDN": true}), "app", "app"),
            (json!({"hostname": "web", "subdomain": "crew"}), "web", &both),
            (json!({"hostname": "web", "subdomain": "crew", "setHostnameAsFQDN": true}), full, &both),
            (json!({"hostname": long}), &cut, &cut),
        ] {
            let pod = pod(spec);
            assert_eq!(kernel_name(&pod, "c.test").unwrap(), kernel);
            let hosts = hosts_file(&pod, "c.test", &[[10, 0, 0, 9].into()], b"");
            assert_eq!(hosts.lines().last().unwrap(), format!("10.0.0.9\t{listed}"));
        }
        let too_long = pod(json!({"hostname": cut, "subdomain": "crew", "setHostnameAsFQDN": true}));
        assert!(kernel_name(&too_long, "c.test").unwrap_err().to_string().contains("82 characters requested"));
    }

    #[test]
    fn a_host_network_pod_gets_the_machines_hosts_and_its_aliases() {
        let pod = pod(json!({"hostNetwork": true, "hostAliases": [{"ip": "10.0.0.1", "hostnames": ["a", "b"]}]}));
        let want = "# Kubernetes-managed hosts file (host network).\n::1 me\n# Entries added by HostAliases.\n10.0.0.1\ta\tb\n";
        assert_eq!(hosts_file(&pod, "", &[], b"::1 me"), want);
    }
}
