//! Finds out what this kernel's networking can do, by trying it in a namespace that is thrown away.

use std::fs::File;
use std::net::Ipv4Addr;
use std::os::fd::AsFd;

use rustix::thread::UnshareFlags;

use super::links::Peer;
use super::netlink::{Request, Socket};
use super::nftables::{self, Action, Chain, Hook, Match, Rule};
use crate::sys::{Context, Error, Result, process};

pub struct Lack {
    /// What does not work.
    pub effect: &'static str,
    /// Between spaces.
    pub modules: &'static str,
    pub error: Error,
    /// Pods that have their own network cannot start.
    pub is_fatal: bool,
}

/// Moves the calling thread into a new network namespace, for good.
pub fn lacks() -> Result<Vec<Lack>> {
    process::unshare(UnshareFlags::NEWNET).context(|| "cannot create a network namespace")?;
    let (links, namespace) = (Socket::route()?, File::open("/proc/thread-self/ns/net")?);
    let peer = Peer { name: "far", mac: [2, 0, 0, 0, 0, 2], namespace: namespace.as_fd() };
    let rule = |hook, matches, action| {
        let chain = Chain { name: "probe".into(), hook: Some(hook), rules: vec![Rule(matches, action)] };
        nftables::replace(&Socket::netfilter()?, "probe", &[chain])
    };
    let (tcp, no_pod) = (Match::Protocol(6), "only hostNetwork pods can start");
    let to_port = vec![Match::ToNode, tcp.clone(), Match::OriginalPort(80)];
    let tried = [
        (no_pod, "bridge", links.execute(Request::default().add_bridge("bridge", [2, 0, 0, 0, 0, 1], 1))),
        (no_pod, "veth", links.execute(Request::default().add_veth("near", 1, &peer))),
        (
            "pods cannot reach other machines",
            "nf_tables nft_chain_nat nft_masq",
            rule(Hook::Postrouting, Vec::new(), Action::Masquerade),
        ),
        (
            "host ports, Services and the pods' DNS do not work",
            "nft_nat nft_ct nft_fib_ipv4 nft_reject_ipv4",
            rule(Hook::Prerouting, to_port, Action::Redirect(Ipv4Addr::LOCALHOST, 80))
                .and_then(|()| rule(Hook::Raw, vec![tcp], Action::Reset)),
        ),
    ];
    let lack = |(effect, modules, outcome): (_, _, Result<()>)| {
        Some(Lack { effect, modules, error: outcome.err()?, is_fatal: effect == no_pod })
    };
    Ok(tried.into_iter().filter_map(lack).collect())
}
