//! An IPv4 nftables table as plain data, and the one transaction that replaces it.

mod expressions;

use std::net::Ipv4Addr;

use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use smol::Async;

use super::links::INET;
use super::netlink::{APPEND, CREATE, DUMP, Request, Socket, array, attribute};
use crate::sys::{Context, Result};

// `NFNL_*` and `NFT_MSG_*`.
const SUBSYSTEM: u8 = 10;
const BATCH_BEGIN: u16 = 16;
const BATCH_END: u16 = 17;
const NEW_TABLE: u16 = 0x0a00;
const GET_TABLE: u16 = 0x0a01;
const DELETE_TABLE: u16 = 0x0a02;
const NEW_CHAIN: u16 = 0x0a03;
pub const GET_CHAIN: u16 = 0x0a04;
const DELETE_CHAIN: u16 = 0x0a05;
const NEW_RULE: u16 = 0x0a06;
pub const GET_RULE: u16 = 0x0a07;
const DELETE_RULE: u16 = 0x0a08;
const NEW_SET: u16 = 0x0a09;
const GET_SET: u16 = 0x0a0a;
const DELETE_SET: u16 = 0x0a0b;
const BATCH_HEADER: [u8; 4] = [0, 0, 0, SUBSYSTEM];
pub const IPV4_HEADER: [u8; 4] = [INET, 0, 0, 0];

/// Every message's first attribute.
pub const TABLE_NAME: u16 = 1;
pub const CHAIN_NAME: u16 = 3;
const SET_NAME: u16 = 2;
/// `NFNLGRP_NFTABLES`, as a bit.
const RULESET_CHANGES: u32 = 1 << 6;

#[derive(Clone, Debug, PartialEq)]
pub struct Chain {
    pub name: String,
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
    /// These three come before those, and before other programs' address translation.
    EarlyPrerouting,
    EarlyOutput,
    EarlyPostrouting,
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
    FromNode,
    FromLink(String),
    ToLink(String),
    Protocol(u8),
    Port(u16),
    /// The destination port before any rewriting.
    OriginalPort(u16),
    /// The connection's destination has been rewritten.
    Redirected,
    /// By `Action::Mark`.
    Marked,
    /// Holds at random, once in this many times.
    OneIn(u32),
    /// The source address is in the set with this name.
    Remembered(String),
    /// Keeps the source address in a set for this many seconds, and holds unless the set is full.
    Remember(String, u32),
    Not(Box<Match>),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Drop,
    /// Answers with a TCP reset.
    Reset,
    /// Answers that the port is unreachable.
    Reject,
    /// Sets or clears the bit of the packet's mark that asks for masquerading, and goes on to the next rule.
    Mark(bool),
    Jump(String),
    /// Goes on after the jump that led here.
    Return,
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
    commit(socket, &mut request, table, chains)
}

/// Like `replace`, but the sets that the new rules still use keep what they remember.
pub fn rewrite(socket: &Socket, table: &str, chains: &[Chain]) -> Result<()> {
    let mut sets = Vec::new();
    for test in chains.iter().flat_map(|chain| &chain.rules).flat_map(|rule| &rule.0) {
        if let Match::Remembered(set) = test {
            sets.push(set);
        }
    }
    let mut request = Request::default();
    request.message("use nftables", BATCH_BEGIN, 0, &BATCH_HEADER);
    request.message("add the table", NEW_TABLE, CREATE, &IPV4_HEADER).text(TABLE_NAME, table);
    request.message("delete the old rules", DELETE_RULE, 0, &IPV4_HEADER).text(TABLE_NAME, table);
    for (get, delete, name) in [(GET_CHAIN, DELETE_CHAIN, CHAIN_NAME), (GET_SET, DELETE_SET, SET_NAME)] {
        socket.query(Request::default().message("read the table", get, DUMP, &IPV4_HEADER), &mut |body| {
            let old = text(body, name);
            if text(body, TABLE_NAME) == table && !sets.contains(&&old) {
                request.message("clear the table", delete, 0, &IPV4_HEADER).text(TABLE_NAME, table).text(name, &old);
            }
        })?;
    }
    for (id, set) in (1..).zip(sets) {
        let (flags, timed_and_dynamic, key_type, ipv4_address, key_bytes, set_id) = (3, 0x30, 4, 7, 5, 10);
        request.message("add a set", NEW_SET, CREATE, &IPV4_HEADER).text(TABLE_NAME, table).text(SET_NAME, set);
        request.be32(flags, timed_and_dynamic).be32(key_type, ipv4_address).be32(key_bytes, 4).be32(set_id, id);
    }
    commit(socket, &mut request, table, chains)
}

fn commit(socket: &Socket, request: &mut Request, table: &str, chains: &[Chain]) -> Result<()> {
    chains.iter().for_each(|chain| add_chain(request, table, chain));
    for chain in chains {
        chain.rules.iter().for_each(|rule| add_rule(request, table, &chain.name, rule));
    }
    socket.execute(request.message("commit the table", BATCH_END, 0, &BATCH_HEADER))
}

pub fn exists(socket: &Socket, table: &str) -> Result<bool> {
    Ok(handle(socket, table)?.is_some())
}

/// Tells a table from an earlier one of the same name, such as a copy that a firewall has saved and restored.
pub fn handle(socket: &Socket, table: &str) -> Result<Option<u64>> {
    let (mut request, mut found, handle) = (Request::default(), None, 4);
    request.message("look up the table", GET_TABLE, 0, &IPV4_HEADER).text(TABLE_NAME, table).unless(Errno::NOENT);
    socket.query(&request, &mut |body| {
        found = Some(array(attribute(body, IPV4_HEADER.len(), handle), 0).map_or(0, u64::from_be_bytes));
    })?;
    Ok(found)
}

/// A name in a message from the kernel.
pub fn text(body: &[u8], kind: u16) -> String {
    String::from_utf8_lossy(attribute(body, IPV4_HEADER.len(), kind)).trim_end_matches('\0').into()
}

/// Hears when anyone deletes a table.
pub struct TableLosses(Async<Socket>);

impl TableLosses {
    pub fn subscribe() -> Result<Self> {
        let socket = Socket::netfilter()?;
        rustix::net::bind(&socket, &SocketAddrNetlink::new(0, RULESET_CHANGES)).context(|| "cannot follow nftables")?;
        Ok(Self(Async::new_nonblocking(socket)?))
    }

    /// Completes when a table may have gone.
    pub async fn next(&self) {
        loop {
            if self.0.readable().await.is_err() {
                return std::future::pending().await;
            }
            let mut deleted = false;
            let drained = self.0.get_ref().drain(&mut |kind, _, _| deleted |= kind == DELETE_TABLE);
            if deleted || drained.is_err() {
                return;
            }
        }
    }
}

fn add_chain(request: &mut Request, table: &str, chain: &Chain) {
    let (hook, kind) = (4, 7);
    request
        .message("add a chain", NEW_CHAIN, CREATE, &IPV4_HEADER)
        .text(TABLE_NAME, table)
        .text(CHAIN_NAME, &chain.name);
    let (chain_type, number, priority) = match chain.hook {
        None => return,
        Some(Hook::Raw) => ("filter", 0, -300_i32),
        Some(Hook::Prerouting) => ("nat", 0, -100),
        Some(Hook::Output) => ("nat", 3, -100),
        Some(Hook::Postrouting) => ("nat", 4, 100),
        Some(Hook::EarlyPrerouting) => ("nat", 0, -110),
        Some(Hook::EarlyOutput) => ("nat", 3, -110),
        Some(Hook::EarlyPostrouting) => ("nat", 4, 90),
    };
    request.nest(hook, &|hook| hook.be32(1, number).be32(2, priority.cast_unsigned())).text(kind, chain_type);
}

fn add_rule(request: &mut Request, table: &str, chain: &str, Rule(matches, action): &Rule) {
    let (chain_name, expressions) = (2, 4);
    request.message("add a rule", NEW_RULE, CREATE | APPEND, &IPV4_HEADER).text(TABLE_NAME, table);
    request
        .text(chain_name, chain)
        .nest(expressions, &|list| matches.iter().fold(list, |list, test| list.test(test, true)).act(action));
}
