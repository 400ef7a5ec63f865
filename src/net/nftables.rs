//! An IPv4 nftables table as plain data, and the one transaction that replaces it.

use std::net::Ipv4Addr;

use rustix::io::Errno;

use super::links::INET;
use super::netlink::{APPEND, CREATE, Request, Socket};
use crate::sys::Result;

// `NFNL_*` and `NFT_MSG_*`.
const SUBSYSTEM: u8 = 10;
const BATCH_BEGIN: u16 = 16;
const BATCH_END: u16 = 17;
const NEW_TABLE: u16 = 0x0a00;
const GET_TABLE: u16 = 0x0a01;
const DELETE_TABLE: u16 = 0x0a02;
const NEW_CHAIN: u16 = 0x0a03;
const NEW_RULE: u16 = 0x0a06;
const BATCH_HEADER: [u8; 4] = [0, 0, 0, SUBSYSTEM];
pub const IPV4_HEADER: [u8; 4] = [INET, 0, 0, 0];

/// Every message's first attribute.
const TABLE_NAME: u16 = 1;
const VERDICT_REGISTER: u32 = 0;
const REGISTER: u32 = 1;
const SECOND_REGISTER: u32 = 2;

#[derive(Clone, Debug, PartialEq)]
pub struct Chain {
    pub name: &'static str,
    /// `None` for a chain that is only jumped to.
    pub hook: Option<Hook>,
    pub rules: Vec<Rule>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hook {
    /// Arriving packets, before connection tracking.
    Raw,
    /// The first packet of each connection that arrives.
    Prerouting,
    /// The first packet of each connection that the node makes.
    Output,
    Postrouting,
}

/// The action is taken if every match holds.
#[derive(Clone, Debug, PartialEq)]
pub struct Rule(pub Vec<Match>, pub Action);

#[derive(Clone, Debug, PartialEq)]
pub enum Match {
    Source(Ipv4Addr, u8),
    Destination(Ipv4Addr, u8),
    /// The destination is one of the node's addresses.
    ToNode,
    FromLink(String),
    ToLink(String),
    Protocol(u8),
    Port(u16),
    /// The destination port before any rewriting.
    OriginalPort(u16),
    /// The connection's destination has been rewritten.
    Redirected,
    Not(Box<Match>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Drop,
    Jump(&'static str),
    Redirect(Ipv4Addr, u16),
    Masquerade,
}

/// Packets meet either the old table or the new. With no chains, there is no new one.
pub fn replace(socket: &Socket, table: &str, chains: &[Chain]) -> Result<()> {
    let mut request = Request::default();
    request.message("use nftables", BATCH_BEGIN, 0, &BATCH_HEADER);
    // Adding it first makes the deletion succeed whether or not it was there.
    request.message("add the table", NEW_TABLE, CREATE, &IPV4_HEADER).text(TABLE_NAME, table);
    request.message("delete the table", DELETE_TABLE, 0, &IPV4_HEADER).text(TABLE_NAME, table);
    if !chains.is_empty() {
        request.message("add the table", NEW_TABLE, CREATE, &IPV4_HEADER).text(TABLE_NAME, table);
    }
    chains.iter().for_each(|chain| add_chain(&mut request, table, chain));
    for chain in chains {
        chain.rules.iter().for_each(|rule| add_rule(&mut request, table, chain.name, rule));
    }
    socket.execute(request.message("commit the table", BATCH_END, 0, &BATCH_HEADER))
}

pub fn exists(socket: &Socket, table: &str) -> Result<bool> {
    let (mut request, mut found) = (Request::default(), false);
    request.message("look up the table", GET_TABLE, 0, &IPV4_HEADER).text(TABLE_NAME, table).unless(Errno::NOENT);
    socket.query(&request, &mut |_| found = true)?;
    Ok(found)
}

fn add_chain(request: &mut Request, table: &str, chain: &Chain) {
    let (name, hook, kind) = (3, 4, 7);
    request.message("add a chain", NEW_CHAIN, CREATE, &IPV4_HEADER).text(TABLE_NAME, table).text(name, chain.name);
    let (chain_type, number, priority) = match chain.hook {
        None => return,
        Some(Hook::Raw) => ("filter", 0, -300_i32),
        Some(Hook::Prerouting) => ("nat", 0, -100),
        Some(Hook::Output) => ("nat", 3, -100),
        Some(Hook::Postrouting) => ("nat", 4, 100),
    };
    request.nest(hook, &|hook| hook.be32(1, number).be32(2, priority.cast_unsigned())).text(kind, chain_type);
}

fn add_rule(request: &mut Request, table: &str, chain: &str, Rule(matches, action): &Rule) {
    let (chain_name, expressions) = (2, 4);
    request.message("add a rule", NEW_RULE, CREATE | APPEND, &IPV4_HEADER).text(TABLE_NAME, table);
    request
        .text(chain_name, chain)
        .nest(expressions, &|list| matches.iter().fold(list, |list, test| list.test(test, true)).act(*action));
}

/// Expressions. Their attributes are numbered as in `linux/netfilter/nf_tables.h`, and named where they are used.
impl Request {
    fn test(&mut self, test: &Match, holds: bool) -> &mut Self {
        const INPUT_NAME: u32 = 6;
        const OUTPUT_NAME: u32 = 7;
        const TRANSPORT_PROTOCOL: u32 = 16;
        const STATUS_DNAT: u32 = 1 << 5;
        match test {
            Match::Not(test) => self.test(test, !holds),
            Match::Source(network, prefix) => self.load_address(12, *prefix).compare(&network.octets(), holds),
            Match::Destination(network, prefix) => self.load_address(16, *prefix).compare(&network.octets(), holds),
            Match::ToNode => {
                let (into, result, address_type, flags, of_destination) = (1, 2, 3, 3, 2);
                let fib = &[(into, REGISTER), (result, address_type), (flags, of_destination)];
                self.numbers("fib", fib).compare(&u32::from(libc::RTN_LOCAL).to_ne_bytes(), holds)
            }
            Match::FromLink(name) => self.load_meta(INPUT_NAME).compare(&link_name(name), holds),
            Match::ToLink(name) => self.load_meta(OUTPUT_NAME).compare(&link_name(name), holds),
            Match::Protocol(number) => self.load_meta(TRANSPORT_PROTOCOL).compare(&[*number], holds),
            Match::Port(port) => self.load_payload(2, 2, 2).compare(&port.to_be_bytes(), holds),
            Match::OriginalPort(port) => {
                let (into, key, destination_port, direction, original) = (1, 2, 12, 3, 0);
                self.expression("ct", &|ct| {
                    ct.be32(into, REGISTER).be32(key, destination_port).bytes(direction, &[original])
                });
                self.compare(&port.to_be_bytes(), holds)
            }
            Match::Redirected => {
                let (into, key, status) = (1, 2, 2);
                self.numbers("ct", &[(into, REGISTER), (key, status)]);
                self.mask(STATUS_DNAT.to_ne_bytes()).compare(&[0; 4], !holds)
            }
        }
    }

    fn act(&mut self, action: Action) -> &mut Self {
        let (value, verdict, code, chain) = (1, 2, 1, 2);
        match action {
            Action::Drop => self.immediate(VERDICT_REGISTER, &|data| data.nest(verdict, &|drop| drop.be32(code, 0))),
            Action::Jump(target) => self.immediate(VERDICT_REGISTER, &|data| {
                data.nest(verdict, &|jump| jump.be32(code, libc::NFT_JUMP.cast_unsigned()).text(chain, target))
            }),
            Action::Redirect(ip, port) => {
                self.immediate(REGISTER, &|data| data.bytes(value, &ip.octets()));
                self.immediate(SECOND_REGISTER, &|data| data.bytes(value, &port.to_be_bytes()));
                let (kind, dnat, family, address, port) = (1, 1, 2, 3, 5);
                self.numbers(
                    "nat",
                    &[(kind, dnat), (family, INET.into()), (address, REGISTER), (port, SECOND_REGISTER)],
                )
            }
            Action::Masquerade => self.numbers("masq", &[]),
        }
    }

    fn load_meta(&mut self, what: u32) -> &mut Self {
        let (into, key) = (1, 2);
        self.numbers("meta", &[(into, REGISTER), (key, what)])
    }

    /// `header` is 1 for IP's and 2 for the transport's.
    fn load_payload(&mut self, header: u32, at: u32, bytes: u32) -> &mut Self {
        let (into, base, offset, length) = (1, 2, 3, 4);
        self.numbers("payload", &[(into, REGISTER), (base, header), (offset, at), (length, bytes)])
    }

    fn load_address(&mut self, at: u32, prefix: u8) -> &mut Self {
        self.load_payload(1, at, 4);
        if prefix == 32 { self } else { self.mask((!u32::MAX.unbounded_shr(prefix.into())).to_be_bytes()) }
    }

    fn mask(&mut self, bits: [u8; 4]) -> &mut Self {
        let (from, into, length, and, xor) = (1, 2, 3, 4, 5);
        self.expression("bitwise", &|bitwise| {
            bitwise.be32(from, REGISTER).be32(into, REGISTER).be32(length, 4).value(and, &bits).value(xor, &[0; 4])
        })
    }

    fn compare(&mut self, bytes: &[u8], equal: bool) -> &mut Self {
        let (from, operator, data) = (1, 2, 3);
        self.expression("cmp", &|cmp| cmp.be32(from, REGISTER).be32(operator, (!equal).into()).value(data, bytes))
    }

    fn immediate(&mut self, register: u32, fill: &dyn Fn(&mut Self) -> &mut Self) -> &mut Self {
        let (into, data) = (1, 2);
        self.expression("immediate", &|immediate| immediate.be32(into, register).nest(data, fill))
    }

    fn value(&mut self, kind: u16, bytes: &[u8]) -> &mut Self {
        self.nest(kind, &|data| data.bytes(1, bytes))
    }

    fn numbers(&mut self, name: &str, attributes: &[(u16, u32)]) -> &mut Self {
        self.expression(name, &|data| attributes.iter().fold(data, |data, &(kind, value)| data.be32(kind, value)))
    }

    fn expression(&mut self, name: &str, fill: &dyn Fn(&mut Self) -> &mut Self) -> &mut Self {
        let (element, kind, data) = (1, 1, 2);
        self.nest(element, &|expression| expression.text(kind, name).nest(data, fill))
    }
}

fn link_name(name: &str) -> Vec<u8> {
    name.bytes().chain([0; 16]).take(16).collect()
}
