//! Just enough netlink to wire up a test machine without the `ip` program. Acts in the calling thread's namespace.

use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use rustix::net::{AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType, netdevice, netlink};

const REQUEST: u16 = 0x1;
const ACKNOWLEDGE: u16 = 0x4;
const DUMP: u16 = 0x300;
const CREATE: u16 = 0x400;
const VETH_INFO_PEER: u16 = 1;
const NFT_GET_TABLE: u16 = 0xa01;
const NFT_NEW_TABLE: u16 = 0xa00;
const INET: u8 = 2;
const HEADER: usize = 16;

pub fn add_veth(name: &str, peer: &str, peer_namespace: BorrowedFd) {
    let namespace = attribute(libc::IFLA_NET_NS_FD, &peer_namespace.as_raw_fd().to_ne_bytes());
    let peer = [link_header(0, 0), attribute(libc::IFLA_IFNAME, peer.as_bytes()), namespace].concat();
    let data = attribute(libc::IFLA_INFO_DATA, &attribute(VETH_INFO_PEER, &peer));
    let info = attribute(libc::IFLA_LINKINFO, &[attribute(libc::IFLA_INFO_KIND, b"veth"), data].concat());
    let name = attribute(libc::IFLA_IFNAME, name.as_bytes());
    change("add a veth pair", libc::RTM_NEWLINK, CREATE, &[link_header(0, 0), name, info]);
}

pub fn set_up(link: &str) {
    change("set a link up", libc::RTM_NEWLINK, 0, &[link_header(index_of(link), libc::IFF_UP.unsigned_abs())]);
}

pub fn add_address(link: &str, address: Ipv4Addr, prefix: u8) {
    let header = [[INET, prefix, 0, 0], index_of(link).to_ne_bytes()].concat();
    change("add an address", libc::RTM_NEWADDR, CREATE, &[header, attribute(libc::IFA_LOCAL, &address.octets())]);
}

pub fn add_default_route(gateway: Ipv4Addr) {
    let header = vec![INET, 0, 0, 0, libc::RT_TABLE_MAIN, libc::RTPROT_BOOT, 0, libc::RTN_UNICAST, 0, 0, 0, 0];
    change("add a route", libc::RTM_NEWROUTE, CREATE, &[header, attribute(libc::RTA_GATEWAY, &gateway.octets())]);
}

pub fn has_nftables_table() -> bool {
    // A kernel without netfilter has no tables.
    let Ok(socket) = open(Some(netlink::NETFILTER)) else { return false };
    exchange(&socket, NFT_GET_TABLE, DUMP, &[0; 4])[4..6] == NFT_NEW_TABLE.to_ne_bytes()
}

fn open(protocol: Option<Protocol>) -> rustix::io::Result<OwnedFd> {
    rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, protocol)
}

fn index_of(link: &str) -> u32 {
    netdevice::name_to_index(open(None).unwrap(), link).unwrap()
}

fn link_header(index: u32, flags: u32) -> Vec<u8> {
    [0, index, flags, flags].map(u32::to_ne_bytes).concat()
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = u16::try_from(4 + value.len()).unwrap();
    let mut bytes = [&length.to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

fn change(what: &str, kind: u16, flags: u16, body: &[Vec<u8>]) {
    let reply = exchange(&open(None).unwrap(), kind, flags | ACKNOWLEDGE, &body.concat());
    let code = i32::from_ne_bytes(reply[HEADER..HEADER + 4].try_into().unwrap());
    assert!(code == 0, "cannot {what}: {}", std::io::Error::from_raw_os_error(-code));
}

/// Sends one message and returns the start of the first reply.
fn exchange(socket: &OwnedFd, kind: u16, flags: u16, body: &[u8]) -> [u8; 64] {
    let length = u32::try_from(HEADER + body.len()).unwrap();
    let message = [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &(flags | REQUEST).to_ne_bytes(), &[0; 8], body];
    rustix::net::send(socket, &message.concat(), SendFlags::empty()).unwrap();
    let mut reply = [0; 64];
    rustix::net::recv(socket, &mut reply, RecvFlags::empty()).unwrap();
    reply
}
