//! Routes to virtual addresses. The kernel finds a route for the node's own connection before any rule sees it, so
//! without these a machine with no default route could not use a Service.

use std::net::Ipv4Addr;

use libc::{RTA_DST, RTA_OIF, RTA_PRIORITY, RTM_DELROUTE, RTM_GETROUTE, RTM_NEWROUTE};
use rustix::io::Errno;

use crate::net::links::{INET, LOOPBACK};
use crate::net::netlink::{CREATE, DUMP, EXCLUSIVE, Request, Socket, array, attribute, number};
use crate::sys::Result;

const HEADER_BYTES: usize = 12;

/// Routes `through` the loopback, which always exists, and makes `local` an address of the node. `metric` tells this
/// node's routes from all others.
pub fn set(host: &Socket, metric: u32, through: &[Ipv4Addr], local: Option<Ipv4Addr>) -> Result<()> {
    let mut missing: Vec<_> = through.iter().map(|ip| (*ip, false)).chain(local.map(|ip| (ip, true))).collect();
    let mut changes = Request::default();
    let mut change = |step, kind, flags, done, (ip, is_local): (Ipv4Addr, bool)| {
        let (table, scope, route_type) = if is_local {
            (libc::RT_TABLE_LOCAL, libc::RT_SCOPE_HOST, libc::RTN_LOCAL)
        } else {
            (libc::RT_TABLE_MAIN, libc::RT_SCOPE_LINK, libc::RTN_UNICAST)
        };
        let header = [INET, 32, 0, 0, table, libc::RTPROT_STATIC, scope, route_type, 0, 0, 0, 0];
        changes.message(step, kind, flags, &header).unless(done);
        changes.bytes(RTA_DST, &ip.octets()).u32(RTA_OIF, LOOPBACK).u32(RTA_PRIORITY, metric);
    };
    let header = [INET, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    host.query(Request::default().message("list routes", RTM_GETROUTE, DUMP, &header), &mut |body| {
        let field = |kind| attribute(body, HEADER_BYTES, kind);
        if let Some(ip) = array::<4>(field(RTA_DST), 0)
            && (number(field(RTA_PRIORITY), 0), number(field(RTA_OIF), 0)) == (metric, LOOPBACK)
        {
            let route = (ip.into(), body.get(7) == Some(&libc::RTN_LOCAL));
            match missing.iter().position(|wanted| *wanted == route) {
                Some(at) => _ = missing.swap_remove(at),
                None => change("delete a Service's route", RTM_DELROUTE, 0, Errno::SRCH, route),
            }
        }
    })?;
    for route in missing {
        change("add a Service's route", RTM_NEWROUTE, CREATE | EXCLUSIVE, Errno::EXIST, route);
    }
    host.execute(&changes)
}
