//! Routing netlink: links, addresses and routes.

use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::{AsRawFd, BorrowedFd};

use libc::{RTM_DELADDR, RTM_DELLINK, RTM_GETADDR, RTM_GETLINK, RTM_GETROUTE, RTM_NEWADDR, RTM_NEWLINK, RTM_NEWROUTE};
use rustix::io::Errno;

use super::Cidr;
use super::netlink::{CREATE, DUMP, EXCLUSIVE, Request, Socket, array, attribute, number};
use crate::sys::Result;

pub const LOOPBACK: u32 = 1;
pub const INET: u8 = 2;
/// That of Ethernet, and of a new link.
pub const DEFAULT_MTU: u32 = 1500;
const UP: u32 = 1;
const MAIN_TABLE: u8 = 254;

// `IFLA_*`.
const LINK_HEADER: usize = 16;
const LINK_ADDRESS: u16 = 1;
const LINK_NAME: u16 = 3;
const LINK_MTU: u16 = 4;
const LINK_MASTER: u16 = 10;
const LINK_INFO: u16 = 18;
const LINK_GROUP: u16 = 27;
const LINK_NAMESPACE_FD: u16 = 28;
const LINK_TX_QUEUES: u16 = 31;
const LINK_RX_QUEUES: u16 = 32;
const INFO_KIND: u16 = 1;
const INFO_DATA: u16 = 2;
const INFO_PORT_DATA: u16 = 5;
const VETH_PEER: u16 = 1;
const BRIDGE_MULTICAST_SNOOPING: u16 = 23;
const PORT_HAIRPIN: u16 = 4;

// `IFA_*`.
const ADDRESS_HEADER: usize = 8;
const ADDRESS_PEER: u16 = 1;
const ADDRESS_LOCAL: u16 = 2;
const ADDRESS_BROADCAST: u16 = 4;
/// Secondary or temporary, failed, deprecated, tentative.
const ADDRESS_UNFIT: u8 = 0x01 | 0x08 | 0x20 | 0x40;

// `RTA_*`.
const ROUTE_HEADER: usize = 12;
const ROUTE_DESTINATION: u16 = 1;
const ROUTE_LINK: u16 = 4;
const ROUTE_GATEWAY: u16 = 5;
const ROUTE_METRIC: u16 = 6;
const ROUTE_SOURCE: u16 = 7;
const ROUTE_MULTIPATH: u16 = 9;
const ROUTE_LINK_DOWN: u32 = 16;

pub struct Link {
    pub index: u32,
    pub name: String,
    pub up: bool,
    pub mtu: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Address {
    pub link: u32,
    pub ip: IpAddr,
    pub prefix: u8,
    /// Of global scope, primary and ready for use.
    pub public: bool,
}

/// Of the main table.
pub struct Route {
    pub to: Cidr,
    pub link: u32,
    pub gateway: Option<IpAddr>,
    pub source: Option<IpAddr>,
    pub metric: u32,
    /// Its link's cable is out.
    pub unplugged: bool,
}

fn link_header(index: u32, flags: u32) -> Vec<u8> {
    [0, index, flags, flags].map(u32::to_ne_bytes).concat()
}

fn ip(bytes: &[u8]) -> Option<IpAddr> {
    array::<16>(bytes, 0).map(IpAddr::from).or_else(|| array::<4>(bytes, 0).map(IpAddr::from))
}

/// The route in this message, if it is a unicast one of the main table.
pub fn route(body: &[u8]) -> Option<Route> {
    let [family, prefix, _, _, MAIN_TABLE, _, _, libc::RTN_UNICAST] = array(body, 0)? else { return None };
    let field = |kind| attribute(body, ROUTE_HEADER, kind);
    let anywhere = if family == INET { IpAddr::from([0u8; 4]) } else { IpAddr::from([0u8; 16]) };
    Some(Route {
        to: Cidr::around(ip(field(ROUTE_DESTINATION)).unwrap_or(anywhere), prefix)?,
        link: number(field(ROUTE_LINK), 0).max(number(field(ROUTE_MULTIPATH), 4)),
        gateway: ip(field(ROUTE_GATEWAY)),
        source: ip(field(ROUTE_SOURCE)),
        metric: number(field(ROUTE_METRIC), 0),
        unplugged: number(body, 8) & ROUTE_LINK_DOWN != 0,
    })
}

/// The link in this message.
pub fn link(body: &[u8]) -> Link {
    let field = |kind| attribute(body, LINK_HEADER, kind);
    Link {
        index: number(body, 4),
        name: String::from_utf8_lossy(field(LINK_NAME)).trim_end_matches('\0').into(),
        up: number(body, 8) & UP != 0,
        mtu: number(field(LINK_MTU), 0),
    }
}

impl Socket {
    pub fn link_index(&self, name: &str) -> Result<Option<u32>> {
        let (mut request, mut index) = (Request::default(), None);
        request.message("look up a link", RTM_GETLINK, 0, &link_header(0, 0)).text(LINK_NAME, name);
        self.query(request.unless(Errno::NODEV), &mut |body| index = Some(number(body, 4)))?;
        Ok(index)
    }

    pub fn links(&self) -> Result<Vec<Link>> {
        let mut links = Vec::new();
        self.query(Request::default().message("list links", RTM_GETLINK, DUMP, &link_header(0, 0)), &mut |body| {
            links.push(link(body))
        })?;
        Ok(links)
    }

    pub fn addresses(&self) -> Result<Vec<Address>> {
        let mut addresses = Vec::new();
        self.query(
            Request::default().message("list addresses", RTM_GETADDR, DUMP, &[0; ADDRESS_HEADER]),
            &mut |body| {
                let field = |kind| ip(attribute(body, ADDRESS_HEADER, kind));
                if let (Some([_, prefix, flags, scope]), Some(ip)) =
                    (array(body, 0), field(ADDRESS_LOCAL).or(field(ADDRESS_PEER)))
                {
                    addresses.push(Address {
                        link: number(body, 4),
                        ip,
                        prefix,
                        public: scope == 0 && flags & ADDRESS_UNFIT == 0,
                    });
                }
            },
        )?;
        Ok(addresses)
    }

    pub fn routes(&self) -> Result<Vec<Route>> {
        let mut routes = Vec::new();
        let mut request = Request::default();
        request.message("list routes", RTM_GETROUTE, DUMP, &[0; ROUTE_HEADER]);
        self.query(&request, &mut |body| routes.extend(route(body)))?;
        Ok(routes)
    }
}

/// The far end of a veth pair.
pub struct Peer<'a> {
    pub name: &'a str,
    pub mac: [u8; 6],
    pub namespace: BorrowedFd<'a>,
}

impl Request {
    /// Without a MAC of its own, a bridge takes a port's, and changes it under the pods as ports come and go.
    pub fn add_bridge(&mut self, name: &str, mac: [u8; 6], group: u32) -> &mut Self {
        self.message("create the bridge", RTM_NEWLINK, CREATE | EXCLUSIVE, &link_header(0, 0));
        self.text(LINK_NAME, name).bytes(LINK_ADDRESS, &mac).u32(LINK_GROUP, group).nest(LINK_INFO, &|info| {
            // Snooping keeps timers running, and does nothing useful with no querier.
            info.text(INFO_KIND, "bridge").nest(INFO_DATA, &|data| data.bytes(BRIDGE_MULTICAST_SNOOPING, &[0]))
        })
    }

    /// The peer is made in its namespace, which saves the slow move.
    pub fn add_veth(&mut self, name: &str, group: u32, peer: &Peer) -> &mut Self {
        self.message("create the veth pair", RTM_NEWLINK, CREATE | EXCLUSIVE, &link_header(0, 0));
        self.text(LINK_NAME, name).u32(LINK_GROUP, group).one_queue().nest(LINK_INFO, &|info| {
            info.text(INFO_KIND, "veth").nest(INFO_DATA, &|data| {
                data.nest(VETH_PEER, &|far| {
                    far.append(&[&link_header(0, 0)]).text(LINK_NAME, peer.name).bytes(LINK_ADDRESS, &peer.mac);
                    far.one_queue().u32(LINK_NAMESPACE_FD, peer.namespace.as_raw_fd().cast_unsigned())
                })
            })
        })
    }

    /// The default is a queue for each possible CPU.
    fn one_queue(&mut self) -> &mut Self {
        self.u32(LINK_TX_QUEUES, 1).u32(LINK_RX_QUEUES, 1)
    }

    /// In hairpin mode, so that a pod can reach itself through a host port or a Service.
    pub fn join_bridge(&mut self, name: &str, bridge: u32) -> &mut Self {
        self.message("join the bridge", RTM_NEWLINK, 0, &link_header(0, UP));
        self.text(LINK_NAME, name).u32(LINK_MASTER, bridge);
        self.message("set hairpin mode", RTM_NEWLINK, 0, &link_header(0, 0)).text(LINK_NAME, name);
        self.nest(LINK_INFO, &|info| info.nest(INFO_PORT_DATA, &|port| port.bytes(PORT_HAIRPIN, &[1])))
    }

    pub fn set_up(&mut self, index: u32) -> &mut Self {
        self.message("bring a link up", RTM_NEWLINK, 0, &link_header(index, UP))
    }

    pub fn set_mtu(&mut self, name: &str, mtu: u32) -> &mut Self {
        self.message("set the MTU", RTM_NEWLINK, 0, &link_header(0, 0)).text(LINK_NAME, name).u32(LINK_MTU, mtu)
    }

    pub fn delete_link(&mut self, name: &str) -> &mut Self {
        self.message("delete a link", RTM_DELLINK, 0, &link_header(0, 0)).text(LINK_NAME, name).unless(Errno::NODEV)
    }

    /// Much faster than one by one.
    pub fn delete_group(&mut self, group: u32) -> &mut Self {
        self.message("delete links", RTM_DELLINK, 0, &link_header(0, 0)).u32(LINK_GROUP, group).unless(Errno::NODEV)
    }

    pub fn add_address(&mut self, link: u32, ip: Ipv4Addr, prefix: u8) -> &mut Self {
        let broadcast = ip.to_bits() | u32::MAX.unbounded_shr(prefix.into());
        self.message("add an address", RTM_NEWADDR, CREATE | EXCLUSIVE, &[INET, prefix, 0, 0]).address(link, ip);
        self.be32(ADDRESS_BROADCAST, broadcast).unless(Errno::EXIST)
    }

    pub fn delete_address(&mut self, link: u32, ip: Ipv4Addr, prefix: u8) -> &mut Self {
        self.message("delete an address", RTM_DELADDR, 0, &[INET, prefix, 0, 0]);
        self.address(link, ip).unless(Errno::ADDRNOTAVAIL)
    }

    fn address(&mut self, link: u32, ip: Ipv4Addr) -> &mut Self {
        self.append(&[&link.to_ne_bytes()]).bytes(ADDRESS_LOCAL, &ip.octets()).bytes(ADDRESS_PEER, &ip.octets())
    }

    pub fn add_route(&mut self, to: Cidr, via: Ipv4Addr, metric: u32) -> &mut Self {
        self.route(RTM_NEWROUTE, CREATE | EXCLUSIVE, to, via).u32(ROUTE_METRIC, metric).unless(Errno::EXIST)
    }

    pub fn delete_route(&mut self, to: Cidr, via: Ipv4Addr, metric: u32) -> &mut Self {
        self.route(libc::RTM_DELROUTE, 0, to, via).u32(ROUTE_METRIC, metric).unless(Errno::SRCH)
    }

    fn route(&mut self, kind: u16, flags: u16, to: Cidr, via: Ipv4Addr) -> &mut Self {
        let header = [INET, to.prefix(), 0, 0, MAIN_TABLE, libc::RTPROT_STATIC, 0, libc::RTN_UNICAST, 0, 0, 0, 0];
        let network = if let IpAddr::V4(network) = to.network() { network } else { Ipv4Addr::BROADCAST };
        self.message("change a route", kind, flags, &header);
        self.bytes(ROUTE_DESTINATION, &network.octets()).bytes(ROUTE_GATEWAY, &via.octets())
    }

    /// Leaves alone a default route that is there, which a VPN in the pod may have set.
    pub fn add_default_route(&mut self, link: u32, gateway: Ipv4Addr) -> &mut Self {
        let header = [INET, 0, 0, 0, MAIN_TABLE, libc::RTPROT_BOOT, 0, libc::RTN_UNICAST, 0, 0, 0, 0];
        self.message("add the default route", RTM_NEWROUTE, CREATE | EXCLUSIVE, &header);
        self.bytes(ROUTE_GATEWAY, &gateway.octets()).u32(ROUTE_LINK, link).unless(Errno::EXIST)
    }
}
