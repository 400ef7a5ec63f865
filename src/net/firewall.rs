//! Finds what other programs' rules have in the way of pods. A packet must pass every table, so nothing in coracle's
//! own can overrule them.

use std::collections::BTreeMap;

use super::netlink::{DUMP, Request, Socket, array, attribute};
use super::nftables::{CHAIN_NAME, GET_CHAIN, GET_RULE, TABLE_NAME, text};
use crate::sys::{Result, files, printable};

const ANY_FAMILY: [u8; 4] = [0; 4];
const INPUT: u32 = 1;
const FORWARD: u32 = 2;
/// `NFT_META_IIFNAME` and `NFT_META_OIFNAME`.
const FROM_LINK: u32 = 6;
const TO_LINK: u32 = 7;

#[derive(Default)]
struct Chain {
    hook: Option<u32>,
    drops_by_policy: bool,
    /// A rule with no condition drops or rejects.
    drops_by_rule: bool,
    jumps: Vec<String>,
    /// `FROM_LINK` or `TO_LINK`, for each rule that names the pods' bridge.
    names_bridge: Vec<u32>,
}

/// By `FAMILY TABLE CHAIN`, as `nft` writes it.
type Chains = BTreeMap<String, Chain>;

/// Each with its remedy. Reading the rules takes root, and without it nothing is found.
pub fn obstacles() -> Vec<String> {
    let (chains, mut found) = (read().unwrap_or_default(), Vec::new());
    for (name, chain) in chains.iter().filter(|(_, chain)| chain.drops_by_policy || chain.drops_by_rule) {
        let (harm, needed): (_, &[_]) = match chain.hook {
            Some(INPUT) => ("pods cannot reach the node's DNS server or a hostNetwork pod", &[FROM_LINK]),
            Some(FORWARD) => ("pods, Services and host ports are cut off", &[FROM_LINK, TO_LINK]),
            _ => continue,
        };
        let reached = reachable(&chains, name);
        let is_named =
            |side| reached.iter().filter_map(|name| chains.get(*name)).any(|it| it.names_bridge.contains(side));
        if !needed.iter().all(is_named) {
            let remedy = remedy(name, &reached, needed);
            found.push(
                printable(&format!("The firewall's chain `{name}` drops what it does not know, so {harm}. {remedy}"))
                    .into_owned(),
            );
        }
    }
    let legacy = files::read("/proc/thread-self/net/ip_tables_names".as_ref(), 4096).ok().flatten().unwrap_or_default();
    let has_docker = || Socket::route().and_then(|host| host.link_index("docker0")).is_ok_and(|link| link.is_some());
    if legacy.split(|byte| *byte == b'\n').any(|table| table == b"filter") && has_docker() {
        found.push(
            "Docker may be dropping pods' packets with iptables-legacy, whose rules coracle cannot read. Unless you \
             have, run `iptables-legacy -I FORWARD -i coracle+ -j ACCEPT` and the same with -o."
                .into(),
        );
    }
    found
}

fn remedy(name: &str, reached: &[&str], sides: &[u32]) -> String {
    let has = |part: &str| reached.iter().any(|name| name.contains(part));
    let command = |side: &u32| {
        let (flag, word) = if *side == FROM_LINK { ('i', "in") } else { ('o', "out") };
        match name.strip_prefix("ip filter ").filter(|chain| matches!(*chain, "INPUT" | "FORWARD")) {
            Some("INPUT") if has(" ufw-") => "`ufw allow in on coracle+`".into(),
            Some(_) if has(" ufw-") => format!("`ufw route allow {word} on coracle+`"),
            Some(_) if has(" DOCKER-USER") => format!("`iptables -I DOCKER-USER -{flag} coracle+ -j ACCEPT`"),
            Some(chain) => format!("`iptables -I {chain} -{flag} coracle+ -j ACCEPT`"),
            None => format!("`nft 'insert rule {name} {flag}ifname \"coracle*\" accept'`"),
        }
    };
    if name.starts_with("inet firewalld ") {
        return "Run `firewall-cmd --permanent --zone=trusted --add-interface=coracle+` and reload it.".into();
    }
    format!("Run {}, and make that permanent.", sides.iter().map(command).collect::<Vec<_>>().join(" and "))
}

fn reachable<'a>(chains: &'a Chains, from: &'a str) -> Vec<&'a str> {
    let (mut reached, mut next) = (vec![from], 0);
    while let Some(name) = reached.get(next) {
        for target in chains.get(*name).into_iter().flat_map(|chain| &chain.jumps) {
            if !reached.contains(&target.as_str()) {
                reached.push(target);
            }
        }
        next += 1;
    }
    reached
}

fn read() -> Result<Chains> {
    let (socket, mut chains) = (Socket::netfilter()?, Chains::new());
    let table = |body: &[u8]| {
        let family = ["inet", "ip"].get(usize::from(body.first()?.checked_sub(1)?))?;
        Some(format!("{family} {}", text(body, TABLE_NAME)))
    };
    socket.query(Request::default().message("list chains", GET_CHAIN, DUMP, &ANY_FAMILY), &mut |body| {
        let (hook, policy) = (4, 5);
        let Some(table) = table(body) else { return };
        let chain = chains.entry(format!("{table} {}", text(body, CHAIN_NAME))).or_default();
        chain.hook = be32(attribute(attribute(body, 4, hook), 0, 1));
        chain.drops_by_policy = be32(attribute(body, 4, policy)) == Some(0);
    })?;
    socket.query(Request::default().message("list rules", GET_RULE, DUMP, &ANY_FAMILY), &mut |body| {
        let (chain, expressions) = (2, 4);
        let Some(table) = table(body) else { return };
        let chain = chains.entry(format!("{table} {}", text(body, chain))).or_default();
        read_rule(chain, &table, attribute(body, 4, expressions));
    })?;
    Ok(chains)
}

/// Attributes are numbered as in `linux/netfilter/nf_tables.h`.
fn read_rule(chain: &mut Chain, table: &str, mut expressions: &[u8]) {
    let (mut conditional, mut loaded) = (false, None);
    while let expression @ [_, ..] = attribute(expressions, 0, 1) {
        expressions = expressions.get(4 + expression.len().next_multiple_of(4)..).unwrap_or_default();
        let field = |kind| attribute(attribute(expression, 0, 2), 0, kind);
        match attribute(expression, 0, 1) {
            b"counter\0" | b"log\0" => {}
            b"reject\0" => chain.drops_by_rule |= !conditional,
            b"target\0" => chain.drops_by_rule |= !conditional && field(1).starts_with(b"REJECT"),
            b"immediate\0" => {
                let verdict = |kind| attribute(attribute(field(2), 0, 2), 0, kind);
                chain.drops_by_rule |= !conditional && be32(verdict(1)) == Some(0);
                if let [target @ .., 0] = verdict(2) {
                    chain.jumps.push(format!("{table} {}", String::from_utf8_lossy(target)));
                }
            }
            b"meta\0" => loaded = be32(field(2)),
            b"cmp\0" if attribute(field(3), 0, 1).starts_with(b"coracle") && be32(field(2)) == Some(0) => {
                chain.names_bridge.extend(loaded);
                conditional = true;
            }
            _ => conditional = true,
        }
    }
}

fn be32(bytes: &[u8]) -> Option<u32> {
    array(bytes, 0).map(u32::from_be_bytes)
}
