use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::time::Duration;

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketType, sockopt};

use super::*;
use crate::net::http::testing::isolate_network;
use crate::net::testing::{
    Namespace, add_address, add_route, add_veth, change, ethernet_links, flush_addresses, ruleset,
};

const PATIENCE: Duration = Duration::from_secs(30);
pub const NODE: &str = "192.168.7.1";
pub const NEIGHBOUR: &str = "192.168.7.2";
pub const GATEWAY: &str = "10.244.0.1";

/// This thread is the node. It has a neighbour on its LAN, and no default route.
pub struct Rig {
    pub dirs: Dirs,
    pub network: PodNetwork,
    pub neighbour: Namespace,
    _state: tempfile::TempDir,
}

impl Rig {
    pub fn new() -> Self {
        isolate_network();
        set_sysctl("ipv4/ip_forward", false).unwrap();
        let (state, neighbour) = (tempfile::tempdir().unwrap(), Namespace::new());
        add_veth("lan", "lan", &neighbour);
        add_address("lan", NODE, 24);
        neighbour.enter(|| add_address("lan", NEIGHBOUR, 24));
        let dirs = Dirs::locate(Some(state.path().into())).unwrap();
        Self { network: PodNetwork::new(&dirs, Cidr::default()), dirs, neighbour, _state: state }
    }

    pub fn pod(&self, key: &str, ports: &[HostPort]) -> (Namespace, String) {
        let namespace = Namespace::new();
        let address = self.network.attach(key, &namespace.path(), ports).unwrap();
        (namespace, address.to_string())
    }

    /// Many kernels track SCTP but have no SCTP sockets, so this sends an association's first packet by hand.
    pub fn sctp_arrives_at(&self, pod: &Namespace, port: u16) -> u16 {
        let raw =
            || rustix::net::socket(AddressFamily::INET, SocketType::RAW, Some(rustix::net::ipproto::SCTP)).unwrap();
        let (server, client) = (pod.enter(raw), self.neighbour.enter(raw));
        sockopt::set_socket_timeout(&server, sockopt::Timeout::Recv, Some(PATIENCE)).unwrap();
        let mut init =
            [4000 << 16 | u32::from(port), 0, 0, 1 << 24 | 20, 7, 1500, 1 << 16 | 1, 1].map(u32::to_be_bytes).concat();
        let bit = |crc: u32, _| crc >> 1 ^ if crc & 1 == 1 { 0x82f6_3b78 } else { 0 };
        let crc32c = !init.iter().fold(u32::MAX, |crc, byte| (0..8).fold(crc ^ u32::from(*byte), bit));
        init[8..12].copy_from_slice(&crc32c.to_le_bytes());
        rustix::net::sendto(&client, &init, SendFlags::empty(), &SocketAddr::new(NODE.parse().unwrap(), 0)).unwrap();

        let mut packet = [0; 64];
        rustix::net::recv(&server, &mut packet, RecvFlags::empty()).unwrap();
        u16::from_be_bytes([packet[22], packet[23]])
    }

    fn restart(&mut self) {
        self.network = PodNetwork::new(&self.dirs, Cidr::default());
    }

    fn localnet(&self) -> String {
        let bridge = &self.network.names.bridge;
        std::fs::read_to_string(format!("/proc/sys/net/ipv4/conf/{bridge}/route_localnet")).unwrap()
    }
}

fn port(protocol: Protocol, host_ip: &str, host_port: u16) -> HostPort {
    HostPort { protocol, host_ip: host_ip.parse().ok(), host_port, container_port: 80 }
}

pub fn listen() -> TcpListener {
    TcpListener::bind("0.0.0.0:80").unwrap()
}

pub fn connect(host: &str, port: u16) -> std::io::Result<TcpStream> {
    TcpStream::connect_timeout(&SocketAddr::new(host.parse().unwrap(), port), PATIENCE)
}

/// Connects, and says whom the server takes the client for.
pub fn seen_as(server: &TcpListener, host: &str, port: u16) -> String {
    let _client = connect(host, port).unwrap_or_else(|error| panic!("{host}:{port}: {error}"));
    server.accept().unwrap().1.ip().to_string()
}

pub fn is_refused(host: &str, port: u16) -> bool {
    connect(host, port).is_err_and(|error| error.kind() == std::io::ErrorKind::ConnectionRefused)
}

pub fn udp(address: &str) -> UdpSocket {
    let socket = UdpSocket::bind(address).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

pub fn receive(socket: &UdpSocket) -> String {
    let mut buffer = [0; 64];
    let length = socket.recv(&mut buffer).unwrap();
    String::from_utf8_lossy(&buffer[..length]).into()
}

fn link_names() -> Vec<String> {
    ethernet_links().into_iter().map(|(name, ..)| name).collect()
}

#[test]
fn pods_reach_each_other_and_the_node_as_themselves_and_the_lan_as_the_node() {
    let rig = Rig::new();
    rig.network.detach("unknown").unwrap();
    assert_eq!(link_names(), ["lan"], "nothing is made until a pod needs it");
    let ((a, a_ip), (b, b_ip)) = (rig.pod("a", &[]), rig.pod("b", &[]));
    assert_eq!([&a_ip, &b_ip], ["10.244.0.2", "10.244.0.3"]);

    let (in_b, on_node, on_lan) = (b.enter(listen), listen(), rig.neighbour.enter(listen));
    assert_eq!(a.enter(|| seen_as(&in_b, &b_ip, 80)), a_ip);
    assert_eq!(a.enter(|| seen_as(&on_node, NODE, 80)), a_ip);
    assert_eq!(a.enter(|| seen_as(&on_lan, NEIGHBOUR, 80)), NODE);
    assert_eq!(b.enter(|| seen_as(&in_b, "127.0.0.1", 80)), "127.0.0.1");
    assert_eq!(seen_as(&in_b, &b_ip, 80), GATEWAY);
    assert_eq!(rig.localnet(), "0\n");

    let bridge_mac = || ethernet_links().into_iter().find(|link| link.0 == rig.network.names.bridge).unwrap().2;
    let before = bridge_mac();
    rig.network.detach("a").unwrap();
    assert_eq!(a.enter(ethernet_links), []);
    assert_eq!(bridge_mac(), before);
    assert_eq!(rig.pod("c", &[]).1, "10.244.0.4");
}

#[test]
fn a_pod_keeps_ipv6_and_asks_its_neighbours_nothing_about_it() {
    let rig = Rig::new();
    let (pod, _) = rig.pod("a", &[]);
    let setting = |name| pod.enter(|| std::fs::read_to_string(format!("/proc/sys/net/ipv6/conf/{name}")).ok());
    let want = |value: &str| Path::new("/proc/sys/net/ipv6").exists().then(|| format!("{value}\n"));
    for name in ["eth0/disable_ipv6", "eth0/accept_dad", "eth0/router_solicitations"] {
        assert_eq!(setting(name), want("0"), "{name}");
    }
    assert_eq!(setting("eth0/mldv2_unsolicited_report_interval"), want("3600000"));
    assert_eq!(setting("default/accept_dad"), want("1"), "the pod's own links are its own affair");
}

#[test]
fn a_host_port_answers_from_everywhere_with_and_without_bridge_netfilter() {
    let rig = Rig::new();
    let (web, _) = rig.pod("web", &[port(Protocol::Tcp, "0.0.0.0", 8080)]);
    let ((other, _), server) = (rig.pod("other", &[]), web.enter(listen));
    for bridge_netfilter in [true, false] {
        // Without that module there is no such sysctl, and only the second case exists.
        let _ = set_sysctl("bridge/bridge-nf-call-iptables", bridge_netfilter);
        assert_eq!(rig.neighbour.enter(|| seen_as(&server, NODE, 8080)), NEIGHBOUR);
        assert_eq!(seen_as(&server, NODE, 8080), NODE);
        assert_eq!(seen_as(&server, "127.0.0.1", 8080), GATEWAY);
        assert_eq!(other.enter(|| seen_as(&server, NODE, 8080)), GATEWAY);
        assert_eq!(web.enter(|| seen_as(&server, NODE, 8080)), GATEWAY);
        assert!(other.enter(|| is_refused(NEIGHBOUR, 8080)), "only the node's own addresses are redirected");
    }
    rig.network.detach("web").unwrap();
    assert!(rig.neighbour.enter(|| is_refused(NODE, 8080)) && is_refused("127.0.0.1", 8080));
    assert_eq!(rig.localnet(), "0\n");
}

#[test]
fn a_host_ip_narrows_a_port_and_clashes_are_refused() {
    let rig = Rig::new();
    let (local, _) = rig.pod("local", &[port(Protocol::Tcp, "127.0.0.1", 8080)]);
    assert!(rig.neighbour.enter(|| is_refused(NODE, 8080)));
    let (lan, _) = rig.pod("lan", &[port(Protocol::Tcp, NODE, 8080), port(Protocol::Udp, "", 8080)]);
    assert_eq!(seen_as(&local.enter(listen), "127.0.0.1", 8080), GATEWAY);
    let server = lan.enter(listen);
    assert_eq!(rig.neighbour.enter(|| seen_as(&server, NODE, 8080)), NEIGHBOUR);
    assert!(is_refused(GATEWAY, 8080));

    let third = Namespace::new();
    for (host_ip, want) in [("", "held by another pod"), (NODE, "held by another pod"), ("fd00::1", "IPv4 only")] {
        let error = rig.network.attach("third", &third.path(), &[port(Protocol::Tcp, host_ip, 8080)]).unwrap_err();
        assert!(error.to_string().contains(want), "{error}");
    }
}

#[test]
fn the_loopback_stays_the_nodes_own() {
    let rig = Rig::new();
    let (pod, _) = rig.pod("pod", &[port(Protocol::Udp, "127.0.0.1", 5000), port(Protocol::Udp, NODE, 5001)]);
    let (on_node, in_pod) = (udp("0.0.0.0:6000"), pod.enter(|| udp("0.0.0.0:80")));
    for (sender, link, node, server, closed, open) in
        [(&pod, POD_LINK, GATEWAY, &on_node, 6000, 6000), (&rig.neighbour, "lan", NODE, &in_pod, 5000, 5001)]
    {
        sender.enter(|| {
            flush_addresses("lo");
            set_sysctl(&format!("ipv4/conf/{link}/route_localnet"), true).unwrap();
            add_route(Some("127.0.0.1"), node, None, 0);
            let socket = udp("0.0.0.0:0");
            socket.send_to(b"to the loopback", ("127.0.0.1", closed)).unwrap();
            socket.send_to(b"to the node", (node, open)).unwrap();
        });
        assert_eq!(receive(server), "to the node");
    }
}

#[test]
fn a_steady_udp_sender_follows_the_port_from_the_node_to_pod_to_pod_and_back() {
    let rig = Rig::new();
    // With any pod, the node tracks flows.
    let (bystander, _) = rig.pod("bystander", &[]);
    let (sender, on_node) = (rig.neighbour.enter(|| udp("0.0.0.0:53")), || udp("0.0.0.0:53"));
    let client = bystander.enter(|| udp("0.0.0.0:0"));
    client.send_to(b"question", (NEIGHBOUR, 53)).unwrap();
    let (_, asker) = sender.recv_from(&mut [0; 64]).unwrap();
    let reaches = |server: &UdpSocket| {
        sender.send_to(b"reading", (NODE, 53)).unwrap();
        assert_eq!(receive(server), "reading");
    };
    reaches(&on_node());
    for key in ["first", "second"] {
        let (pod, _) = rig.pod(key, &[port(Protocol::Udp, "", 53)]);
        reaches(&pod.enter(|| udp("0.0.0.0:80")));
        rig.network.detach(key).unwrap();
        reaches(&on_node());
    }
    sender.send_to(b"answer", asker).unwrap();
    assert_eq!(receive(&client), "answer", "a pod's own flow to that port number is left alone");
}

#[test]
fn an_sctp_port_is_redirected() {
    let rig = Rig::new();
    let (pod, _) = rig.pod("pod", &[port(Protocol::Sctp, "", 9000)]);
    assert_eq!(rig.sctp_arrives_at(&pod, 9000), 80);
}

#[test]
fn attaching_again_keeps_the_address_and_mends_what_was_lost() {
    let mut rig = Rig::new();
    let ports = [port(Protocol::Tcp, "", 8080)];
    let ((mut pod, address), (other, other_ip)) = (rig.pod("pod", &ports), rig.pod("other", &[]));
    let (in_other, bridge) = (other.enter(listen), rig.network.names.bridge.clone());
    for harm in ["nothing", "agent", "rules", "address", "bridge", "namespace"] {
        let links = ethernet_links();
        match harm {
            "agent" => rig.restart(),
            "rules" => nftables::replace(&Socket::netfilter().unwrap(), &rig.network.names.table, &[]).unwrap(),
            "address" => flush_addresses(&bridge),
            "bridge" => change(Request::default().delete_link(&bridge)),
            "namespace" => pod = Namespace::new(),
            _ => {}
        }
        assert_eq!(rig.network.attach("pod", &pod.path(), &ports).unwrap().to_string(), address, "{harm}");
        assert_eq!(seen_as(&pod.enter(listen), "127.0.0.1", 8080), GATEWAY, "{harm}");
        assert_eq!(pod.enter(|| seen_as(&in_other, &other_ip, 80)), address, "{harm}");
        assert!(harm != "agent" || ethernet_links() == links);
    }
    rig.restart();
    rig.network.detach("pod").unwrap();
    assert!(is_refused(NODE, 8080));
}

#[test]
fn pods_keep_an_old_subnet_until_the_last_of_them_goes() {
    let rig = Rig::new();
    let (old, old_ip) = rig.pod("old", &[]);
    rig.network.reshape(&Shape { subnet: "10.99.1.0/24".parse().ok(), barred: Vec::new(), mtu: 1500 }).unwrap();
    let (new, new_ip) = rig.pod("new", &[]);
    assert_eq!(new_ip, "10.99.1.2");
    let (in_new, on_lan) = (new.enter(listen), rig.neighbour.enter(listen));
    assert_eq!(old.enter(|| seen_as(&in_new, &new_ip, 80)), old_ip);
    assert_eq!(old.enter(|| seen_as(&on_lan, NEIGHBOUR, 80)), NODE);
    let old_subnet_is_served = || {
        let addresses = Socket::route().unwrap().addresses().unwrap();
        let in_a_rule = ruleset().concat().windows(4).any(|bytes| bytes == [10, 244, 0, 0]);
        (addresses.iter().any(|address| address.ip.to_string() == GATEWAY), in_a_rule)
    };
    assert_eq!(old_subnet_is_served(), (true, true));
    rig.network.detach("old").unwrap();
    assert_eq!(new.enter(|| seen_as(&on_lan, NEIGHBOUR, 80)), NODE);
    assert_eq!(old_subnet_is_served(), (false, false));
}

#[test]
fn without_nftables_only_pods_with_host_ports_are_held_up() {
    let rig = Rig::new();
    // The routing family refuses these messages just as a kernel with no nftables does.
    let refusing = Socket::route().ok();
    rig.network.with_shared(|shared| Ok(std::mem::replace(&mut shared.netfilter, refusing))).unwrap();
    let (web, ports) = (Namespace::new(), [port(Protocol::Tcp, "", 8080)]);
    let error = rig.network.attach("web", &web.path(), &ports).unwrap_err().to_string();
    assert!(error.starts_with("cannot open the host ports: ") && error.contains("nf_tables"), "{error}");
    rig.network.detach("web").unwrap();
    let (plain, address) = rig.pod("plain", &[]);
    assert_eq!(seen_as(&plain.enter(listen), &address, 80), GATEWAY);
    assert_eq!(rig.localnet(), "0\n");
}

#[test]
fn many_pods_and_ports_at_once_leave_nothing_and_reset_spares_another_node() {
    let rig = Rig::new();
    let other_dirs = Dirs::locate(Some(rig.dirs.state.join("other"))).unwrap();
    let (other, kept) = (PodNetwork::new(&other_dirs, "10.99.0.0/24".parse().unwrap()), Namespace::new());
    other.attach("kept", &kept.path(), &[]).unwrap();
    let before = (link_names(), ruleset());
    assert_eq!(before.1.len(), 3, "a table, a chain and a rule");

    let rig = &rig;
    let pods = std::thread::scope(|scope| {
        let start = |n: u16| {
            let ports: Vec<_> = (0..100).map(|at| port(Protocol::Tcp, "", 10_000 + n * 100 + at)).collect();
            scope.spawn(move || rig.pod(&format!("p{n}"), &ports).0)
        };
        (0..8).map(start).collect::<Vec<_>>().into_iter().map(|thread| thread.join().unwrap()).collect::<Vec<_>>()
    });
    for (n, pod) in (0..).zip(&pods) {
        assert_eq!(seen_as(&pod.enter(listen), NODE, 10_099 + n * 100), NODE);
    }
    for _ in 0..2 {
        reset(&rig.dirs).unwrap();
        assert_eq!((link_names(), ruleset()), before);
    }
    assert!(!rig.network.names.records.exists());
}
