//! Which sysctls a pod may set.

use crate::model::Pod;
use crate::sys::{Error, Result};

/// Those that cannot affect another pod or the node.
const SAFE: &str = "kernel.shm_rmid_forced net.ipv4.ip_local_port_range net.ipv4.ip_local_reserved_ports \
    net.ipv4.ip_unprivileged_port_start net.ipv4.ping_group_range net.ipv4.tcp_fin_timeout \
    net.ipv4.tcp_keepalive_intvl net.ipv4.tcp_keepalive_probes net.ipv4.tcp_keepalive_time net.ipv4.tcp_rmem \
    net.ipv4.tcp_syncookies net.ipv4.tcp_wmem";

const IPC: &str = "kernel.sem kernel.shm* kernel.msg* fs.mqueue.*";

/// A name may be written with slashes. In the dotted form, a slash stands for a dot within one part.
pub fn dotted(name: &str) -> String {
    if name.chars().find(|c| matches!(c, '.' | '/')) != Some('/') {
        return name.into();
    }
    let swap = |c| match c {
        '.' => '/',
        '/' => '.',
        other => other,
    };
    name.chars().map(swap).collect()
}

pub fn check(pod: &Pod, allowed_unsafe: &[String]) -> Result<()> {
    for sysctl in &pod.spec.security_context.sysctls {
        let name = dotted(&sysctl.name);
        let covers = |pattern: &str| pattern.strip_suffix('*').map_or(pattern == name, |stem| name.starts_with(stem));
        let (net, ipc) = (covers("net.*"), IPC.split(' ').any(covers));
        let allowed = SAFE.split(' ').any(covers) || allowed_unsafe.iter().any(|pattern| covers(&dotted(pattern)));
        let (fault, remedy) = match () {
            () if !net && !ipc => ("not allowlisted", "It belongs to the whole machine, so set it there."),
            () if !allowed => ("not allowlisted", "Add it to the node's allowedUnsafeSysctls."),
            () if net && pod.spec.host_network => ("not allowed with host net enabled", ""),
            () if ipc && pod.spec.host_ipc => ("not allowed with host ipc enabled", ""),
            () => continue,
        };
        return Err(Error::new(format!("forbidden sysctl: {name:?} {fault}")).remedy(remedy));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::prepare::fixtures::pod;
    use serde_json::json;

    #[test]
    fn only_safe_or_allowed_names_in_the_pods_own_namespaces_pass() {
        assert_eq!(dotted("net/ipv4/conf/eth0.7/forwarding"), "net.ipv4.conf.eth0/7.forwarding");
        for (name, allowed, host, want) in [
            ("net.ipv4.tcp_rmem", "", "", ""),
            ("net/ipv4/tcp_rmem", "", "hostIPC", ""),
            ("net.ipv4.tcp_rmem", "", "hostNetwork", "host net"),
            ("kernel.shm_rmid_forced", "", "hostIPC", "host ipc"),
            ("net.core.somaxconn", "", "", "not allowlisted"),
            ("net.core.somaxconn", "net/core/*", "", ""),
            ("kernel.msgmax", "kernel.msgmax", "", ""),
            ("kernel.panic", "*", "", "whole machine"),
        ] {
            let pod = pod(json!({host: true, "securityContext": {"sysctls": [{"name": name}]}}));
            let got = check(&pod, &[allowed.into()]).err().map(|error| error.to_string()).unwrap_or_default();
            assert!(got.contains(want) && got.is_empty() == want.is_empty(), "{name}: {got}");
        }
    }
}
