//! Ends tracked UDP flows. They never close, so a steady sender would keep its old destination for ever.

use std::net::{Ipv4Addr, SocketAddrV4};

use rustix::io::Errno;

use super::Protocol;
use super::netlink::{DUMP, Request, Socket, array, attribute};
use super::nftables::IPV4_HEADER;
use crate::sys::Result;

// `IPCTNL_MSG_CT_*` and `CTA_*`.
const GET: u16 = 0x0101;
const DELETE: u16 = 0x0102;
const ORIGINAL: u16 = 1;
const REPLY: u16 = 2;
const ZONE: u16 = 18;
const TUPLE_ADDRESSES: u16 = 1;
const TUPLE_TRANSPORT: u16 = 2;
const SOURCE_ADDRESS: u16 = 1;
const DESTINATION_ADDRESS: u16 = 2;
const PROTOCOL: u16 = 1;
const SOURCE_PORT: u16 = 2;
const DESTINATION_PORT: u16 = 3;
/// Deletions in one request: their errors must fit the socket's buffer.
const AT_ONCE: usize = 64;

pub struct Flow {
    /// As the sender addressed it.
    pub sent_to: SocketAddrV4,
    pub delivered_to: Ipv4Addr,
    pub delivered_port: u16,
}

pub fn forget_udp(socket: &Socket, is_stale: &dyn Fn(&Flow) -> bool) -> Result<()> {
    let mut stale = Vec::new();
    socket.query(Request::default().message("list tracked flows", GET, DUMP, &IPV4_HEADER), &mut |body| {
        if udp_flow(body).is_some_and(|flow| is_stale(&flow)) {
            stale.push([ORIGINAL, ZONE].map(|kind| attribute(body, IPV4_HEADER.len(), kind).to_vec()));
        }
    })?;
    for flows in stale.chunks(AT_ONCE) {
        let mut request = Request::default();
        for [tuple, zone] in flows {
            request.message("end a tracked flow", DELETE, 0, &IPV4_HEADER).unless(Errno::NOENT);
            request.nest(ORIGINAL, &|original| original.append(&[tuple]));
            if !zone.is_empty() {
                request.bytes(ZONE, zone);
            }
        }
        socket.execute(&request)?;
    }
    Ok(())
}

fn udp_flow(body: &[u8]) -> Option<Flow> {
    let field = |tuple, part, kind| attribute(attribute(attribute(body, IPV4_HEADER.len(), tuple), 0, part), 0, kind);
    let address = |tuple, kind| array::<4>(field(tuple, TUPLE_ADDRESSES, kind), 0).map(Ipv4Addr::from);
    let port = |tuple, kind| array(field(tuple, TUPLE_TRANSPORT, kind), 0).map(u16::from_be_bytes);
    let sent_to = SocketAddrV4::new(address(ORIGINAL, DESTINATION_ADDRESS)?, port(ORIGINAL, DESTINATION_PORT)?);
    let flow =
        Flow { sent_to, delivered_to: address(REPLY, SOURCE_ADDRESS)?, delivered_port: port(REPLY, SOURCE_PORT)? };
    (field(ORIGINAL, TUPLE_TRANSPORT, PROTOCOL) == [Protocol::Udp as u8]).then_some(flow)
}
