//! Network namespaces, and what an administrator does in one, for this module's tests. All acts in the calling
//! thread's namespace.

use std::fs::File;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::{AsFd, AsRawFd};
use std::path::PathBuf;

use super::http::testing::isolate_network;
use super::links::{INET, LOOPBACK, Peer};
use super::netlink::{CREATE, DUMP, Request, Socket, attribute};
use super::nftables::IPV4_HEADER;

pub fn change(request: &Request) {
    Socket::route().unwrap().execute(request).unwrap();
}

fn index(link: &str) -> u32 {
    Socket::route().unwrap().link_index(link).unwrap().unwrap_or_else(|| panic!("there is no link {link}"))
}

/// Both ends are up.
pub fn add_veth(name: &str, peer: &str, far: &Namespace) {
    let end = Peer { name: peer, mac: [2, 0, 0, 0, 0, 1], namespace: far.0.as_fd() };
    change(Request::default().add_veth(name, 0, &end));
    change(Request::default().set_up(index(name)));
    far.enter(|| change(Request::default().set_up(index(peer))));
}

/// An IPv6 address is ready at once.
pub fn add_address(link: &str, ip: &str, prefix: u8) {
    let mut request = Request::default();
    change(match ip.parse().unwrap() {
        IpAddr::V4(ip) => request.add_address(index(link), ip, prefix),
        IpAddr::V6(ip) => {
            let (family, no_duplicate_detection) = (u8::try_from(libc::AF_INET6).unwrap(), 2);
            request.message("add an address", libc::RTM_NEWADDR, CREATE, &[family, prefix, no_duplicate_detection, 0]);
            request.append(&[&index(link).to_ne_bytes()]).bytes(libc::IFA_LOCAL, &ip.octets())
        }
    });
}

/// Deletes the link's IPv4 addresses.
pub fn flush_addresses(link: &str) {
    let link = index(link);
    for address in Socket::route().unwrap().addresses().unwrap().iter().filter(|address| address.link == link) {
        if let IpAddr::V4(ip) = address.ip {
            change(Request::default().delete_address(link, ip, address.prefix));
        }
    }
}

/// To one host, or with `None` a default route.
pub fn add_route(to: Option<&str>, gateway: &str, source: Option<&str>, metric: u32) {
    let prefix = if to.is_some() { 32 } else { 0 };
    let header = [INET, prefix, 0, 0, libc::RT_TABLE_MAIN, libc::RTPROT_BOOT, 0, libc::RTN_UNICAST, 0, 0, 0, 0];
    let mut request = Request::default();
    request.message("add a route", libc::RTM_NEWROUTE, CREATE, &header).u32(libc::RTA_PRIORITY, metric);
    for (kind, ip) in [(libc::RTA_DST, to), (libc::RTA_GATEWAY, Some(gateway)), (libc::RTA_PREFSRC, source)] {
        if let Some(ip) = ip {
            request.bytes(kind, &ip.parse::<Ipv4Addr>().unwrap().octets());
        }
    }
    change(&request);
}

/// The name, index and MAC of each Ethernet link. Tunnel modules put links of other kinds in every namespace.
pub fn ethernet_links() -> Vec<(String, u32, Vec<u8>)> {
    let (mut request, mut links) = (Request::default(), Vec::new());
    request.message("list links", libc::RTM_GETLINK, DUMP, &[0; 16]);
    let mut note = |body: &[u8]| {
        let name = String::from_utf8_lossy(attribute(body, 16, libc::IFLA_IFNAME)).replace('\0', "");
        // `gretap0` and `erspan0` are Ethernet, but have no MAC.
        let mac = attribute(body, 16, libc::IFLA_ADDRESS);
        if body[2..4] == libc::ARPHRD_ETHER.to_ne_bytes() && mac != [0; 6] {
            links.push((name, super::netlink::number(body, 4), mac.to_vec()));
        }
    };
    Socket::route().unwrap().query(&request, &mut note).unwrap();
    links
}

/// Every IPv4 table, chain and rule, as the kernel describes it.
pub fn ruleset() -> Vec<Vec<u8>> {
    let (socket, mut parts) = (Socket::netfilter().unwrap(), Vec::new());
    for get in [0x0a01, 0x0a04, 0x0a07] {
        let mut request = Request::default();
        request.message("list the ruleset", get, DUMP, &IPV4_HEADER);
        // The header holds the ruleset's generation, which every change raises.
        socket.query(&request, &mut |body| parts.push(body[IPV4_HEADER.len()..].to_vec())).unwrap();
    }
    parts
}

/// It ends when this is dropped.
pub struct Namespace(File);

impl Namespace {
    pub fn new() -> Self {
        let open = || {
            isolate_network();
            let down = [0, LOOPBACK, 0, libc::IFF_UP.cast_unsigned()].map(u32::to_ne_bytes).concat();
            change(Request::default().message("take the loopback down", libc::RTM_NEWLINK, 0, &down));
            File::open("/proc/thread-self/ns/net").unwrap()
        };
        Self(std::thread::spawn(open).join().unwrap())
    }

    pub fn path(&self) -> PathBuf {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd()).into()
    }

    /// Sockets that `work` opens stay in the namespace.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let entered = || {
            rustix::thread::move_into_link_name_space(self.0.as_fd(), None).unwrap();
            work()
        };
        std::thread::scope(|scope| scope.spawn(entered).join().unwrap())
    }
}
