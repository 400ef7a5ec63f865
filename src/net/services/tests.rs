use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::time::Duration;

use super::*;
use crate::net::pods::tests::{GATEWAY, NEIGHBOUR, NODE, Rig, connect, is_refused, listen, receive, seen_as, udp};
use crate::net::testing::{add_route, ruleset};

const VIP: &str = "10.96.0.7";

fn ip(text: &str) -> Ipv4Addr {
    text.parse().unwrap()
}

/// Port 8000 and node port 30080 lead to port 80.
fn service(protocol: Protocol, endpoints: &[&str]) -> Service {
    let endpoint = |host: &&str| Endpoint { address: SocketAddrV4::new(ip(host), 80), local: *host != NEIGHBOUR };
    Service {
        name: "shop/web".into(),
        cluster_ip: ip(VIP),
        external_ips: Vec::new(),
        balancer_ips: Vec::new(),
        balancer_clients: None,
        internal_local: false,
        external_local: false,
        affinity_seconds: None,
        ports: vec![Port {
            protocol,
            number: 8000,
            node_port: 30080,
            endpoints: endpoints.iter().map(endpoint).collect(),
        }],
    }
}

fn plan(services: Vec<Service>) -> Plan {
    Plan { services, pods: Some(Cidr::default()), loopback: true, ..Plan::default() }
}

fn rig() -> (Rig, ServiceRules) {
    let rig = Rig::new();
    files::create_dir(&rig.dirs.run).unwrap();
    let rules = ServiceRules::new(&rig.dirs);
    (rig, rules)
}

/// The cases that this kernel has.
fn with_and_without_bridge_netfilter(test: impl Fn(bool)) {
    for on in [true, false] {
        if set_sysctl("bridge/bridge-nf-call-iptables", on).is_ok() || !on {
            test(on);
        }
    }
}

/// A dropped packet can only be waited for. A slow machine makes this pass wrongly, and never fail wrongly.
fn is_dropped(host: &str, port: u16) -> bool {
    let attempt = TcpStream::connect_timeout(&SocketAddr::new(ip(host).into(), port), Duration::from_millis(300));
    attempt.is_err_and(|error| error.kind() == ErrorKind::TimedOut)
}

/// Which of the servers a connection to the cluster IP reaches.
fn chosen(servers: &[TcpListener]) -> usize {
    let _client = connect(VIP, 8000).unwrap();
    servers.iter().for_each(|server| server.set_nonblocking(true).unwrap());
    std::iter::repeat_with(|| servers.iter().position(|server| server.accept().is_ok())).flatten().next().unwrap()
}

#[test]
fn every_door_answers_every_client_with_no_default_route() {
    let (rig, mut rules) = rig();
    let ((web, web_ip), (other, other_ip)) = (rig.pod("web", &[]), rig.pod("other", &[]));
    let (server, external) = (web.enter(listen), "198.51.100.1");
    let doors = Service {
        external_ips: vec![ip(external)],
        balancer_ips: vec![ip(NODE)],
        ..service(Protocol::Tcp, &[&web_ip])
    };
    rules.apply(plan(vec![doors])).unwrap();
    rig.network.mend(true).unwrap();
    rig.neighbour.enter(|| add_route(None, NODE, None, 0));
    with_and_without_bridge_netfilter(|on| {
        assert_eq!(other.enter(|| seen_as(&server, VIP, 8000)), if on { &other_ip } else { GATEWAY });
        assert_eq!(web.enter(|| seen_as(&server, VIP, 8000)), GATEWAY, "hairpin");
        assert_eq!(seen_as(&server, "127.0.0.1", 30080), GATEWAY);
        for (host, port) in [(VIP, 8000), (NODE, 30080), (NODE, 8000)] {
            assert_eq!(seen_as(&server, host, port), GATEWAY);
        }
        for client in [&rig.neighbour, &web, &other] {
            for (host, port) in [(NODE, 30080), (NODE, 8000), (external, 8000)] {
                assert_eq!(client.enter(|| seen_as(&server, host, port)), GATEWAY);
            }
        }
        assert!(other.enter(|| is_refused(VIP, 8001) && is_refused(NEIGHBOUR, 30080)));
    });
}

#[test]
fn an_endpoint_may_be_the_node_or_another_machine() {
    let (rig, mut rules) = rig();
    let (on_node, on_lan) = (listen(), rig.neighbour.enter(listen));
    rules.apply(plan(vec![service(Protocol::Tcp, &[NODE])])).unwrap();
    assert_eq!(seen_as(&on_node, VIP, 8000), NODE, "with no bridge");
    rules.apply(plan(vec![service(Protocol::Tcp, &[NEIGHBOUR])])).unwrap();
    assert_eq!(rig.neighbour.enter(|| seen_as(&on_lan, NODE, 30080)), NODE);
    let (pod, pod_ip) = rig.pod("pod", &[]);
    assert_eq!(pod.enter(|| seen_as(&on_lan, VIP, 8000)), NODE);
    rules.apply(plan(vec![service(Protocol::Tcp, &[NODE])])).unwrap();
    assert_eq!(pod.enter(|| seen_as(&on_node, VIP, 8000)), pod_ip);
}

#[test]
fn no_endpoint_means_refusal_and_a_neighbours_address_keeps_its_other_ports() {
    let (rig, mut rules) = rig();
    let ((pod, _), on_lan) = (rig.pod("pod", &[]), rig.neighbour.enter(listen));
    let squatter = TcpListener::bind("0.0.0.0:30080").unwrap();
    let clash = Service { name: "shop/clash".into(), cluster_ip: ip(NEIGHBOUR), ..service(Protocol::Udp, &[]) };
    rules.apply(plan(vec![service(Protocol::Tcp, &[]), clash])).unwrap();
    with_and_without_bridge_netfilter(|_| {
        assert!(is_refused(VIP, 8000) && pod.enter(|| is_refused(VIP, 8000)));
        assert!(is_refused("127.0.0.1", 30080) && rig.neighbour.enter(|| is_refused(NODE, 30080)));
        let client = pod.enter(|| udp("0.0.0.0:0"));
        client.connect((VIP, 8000)).and_then(|()| client.send(b"anyone?")).unwrap();
        assert_eq!(client.recv(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionRefused);
    });
    assert_eq!(seen_as(&on_lan, NEIGHBOUR, 80), NODE);
    drop(squatter);
}

#[test]
fn local_policies_and_source_ranges_narrow_who_is_served() {
    let (rig, mut rules) = rig();
    let (web, web_ip) = rig.pod("web", &[]);
    let (in_web, on_lan) = (web.enter(listen), rig.neighbour.enter(listen));
    let local = |endpoints: &[&str], clients: &str| {
        let (balancer_ips, balancer_clients) = (vec![ip(NODE)], Some(vec![clients.parse().unwrap()]));
        let base = service(Protocol::Tcp, endpoints);
        plan(vec![Service { internal_local: true, external_local: true, balancer_ips, balancer_clients, ..base }])
    };
    rules.apply(local(&[NEIGHBOUR, &web_ip], "192.168.7.0/24")).unwrap();
    for _ in 0..10 {
        assert_eq!(rig.neighbour.enter(|| seen_as(&in_web, NODE, 8000)), NEIGHBOUR);
        assert_eq!(seen_as(&in_web, VIP, 8000), GATEWAY);
    }
    rules.apply(local(&[&web_ip], "192.168.8.0/24")).unwrap();
    assert!(rig.neighbour.enter(|| is_dropped(NODE, 8000) && seen_as(&in_web, NODE, 30080) == NEIGHBOUR));
    rules.apply(local(&[NEIGHBOUR], "0.0.0.0/0")).unwrap();
    assert!(rig.neighbour.enter(|| is_dropped(NODE, 30080)) && web.enter(|| is_dropped(VIP, 8000)));
    assert_eq!([seen_as(&on_lan, NODE, 30080), web.enter(|| seen_as(&on_lan, NODE, 30080))], [NODE; 2]);
}

#[test]
fn connections_are_spread_unless_affinity_holds_them_even_through_a_restart() {
    let (rig, mut rules) = rig();
    let pods = ["a", "b", "c"].map(|key| rig.pod(key, &[]));
    let (servers, ips) = (pods.each_ref().map(|pod| pod.0.enter(listen)), pods.each_ref().map(|pod| pod.1.as_str()));
    rules.apply(plan(vec![service(Protocol::Tcp, &ips)])).unwrap();
    let mut counts = [0; 3];
    (0..900).for_each(|_| counts[chosen(&servers)] += 1);
    assert!(counts.iter().all(|count| (200..400).contains(count)), "{counts:?}");

    let sticky = |ips: &[&str]| plan(vec![Service { affinity_seconds: Some(3600), ..service(Protocol::Tcp, ips) }]);
    rules.apply(sticky(&ips)).unwrap();
    let first = chosen(&servers);
    for _ in 0..15 {
        rules = ServiceRules::new(&rig.dirs);
        rules.apply(sticky(&ips)).unwrap();
        assert_eq!(chosen(&servers), first);
    }
    let second = (first + 1) % 3;
    for endpoints in [&ips[second..=second], &ips] {
        rules.apply(sticky(endpoints)).unwrap();
        assert!((0..15).all(|_| chosen(&servers) == second));
    }
}

#[test]
fn a_steady_udp_sender_follows_the_endpoints() {
    let (rig, mut rules) = rig();
    let ((pod, pod_ip), (client, _)) = (rig.pod("pod", &[]), rig.pod("client", &[]));
    let senders =
        [(client.enter(|| udp("0.0.0.0:0")), (VIP, 8000)), (rig.neighbour.enter(|| udp("0.0.0.0:0")), (NODE, 30080))];
    let reach = |server: &UdpSocket, senders: &[(UdpSocket, _)]| {
        for (sender, door) in senders {
            sender.send_to(b"reading", door).unwrap();
            assert_eq!(receive(server), "reading");
        }
    };
    let on_node = udp("0.0.0.0:30080");
    reach(&on_node, &senders[1..]);
    for port in [80, 81] {
        let mut service = service(Protocol::Udp, &[&pod_ip]);
        service.ports[0].endpoints[0].address.set_port(port);
        rules.apply(plan(vec![service])).unwrap();
        reach(&pod.enter(|| udp(&format!("0.0.0.0:{port}"))), &senders);
    }
    rules.apply(Plan::default()).unwrap();
    reach(&on_node, &senders[1..]);
}

#[test]
fn an_sctp_port_is_redirected() {
    let (rig, mut rules) = rig();
    let (pod, pod_ip) = rig.pod("pod", &[]);
    rules.apply(plan(vec![service(Protocol::Sctp, &[&pod_ip])])).unwrap();
    assert_eq!(rig.sctp_arrives_at(&pod, 30080), 80);
}

#[test]
fn a_thousand_services_fit_are_written_once_come_back_and_leave_nothing() {
    let (rig, mut rules) = rig();
    rules.apply(Plan::default()).unwrap();
    assert!(!rules.exist() && ruleset().is_empty());
    let (web, web_ip) = rig.pod("web", &[]);
    let numbered = |n: u16| {
        let mut service = service(Protocol::Tcp, &[&web_ip]);
        (service.name, service.ports[0].node_port) = (format!("shop/s{n}"), 30_000 + n);
        Service { cluster_ip: Ipv4Addr::from_bits(ip(VIP).to_bits() + u32::from(n)), ..service }
    };
    let (many, server) = (plan((0..1000).map(numbered).collect()), web.enter(listen));
    rules.apply(many.clone()).unwrap();
    let written = ruleset();
    rules.apply(many.clone()).unwrap();
    assert!(ruleset() == written, "each rule has its handle still");
    nftables::replace(&Socket::netfilter().unwrap(), &rules.names.table, &[]).unwrap();
    rules.apply(many).unwrap();
    assert_eq!([seen_as(&server, "10.96.3.238", 8000), seen_as(&server, NODE, 30_999)], [GATEWAY; 2]);
    crate::net::reset(&rig.dirs).unwrap();
    assert!(ruleset().is_empty());
    assert_eq!(connect(VIP, 8000).unwrap_err().kind(), ErrorKind::NetworkUnreachable);
}

#[test]
fn a_kernel_without_nftables_is_told_what_it_lacks() {
    let (_rig, mut rules) = rig();
    // The routing family refuses these messages just as such a kernel does.
    rules.netfilter = Socket::route().ok();
    let error = rules.apply(plan(vec![service(Protocol::Tcp, &[])])).unwrap_err();
    assert!(error.to_string().contains("nf_tables"), "{error}");
}
