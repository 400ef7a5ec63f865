//! Pod addresses, the way out and host ports, with real pods. The details are tested beside `src/net`.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use serde_json::{Value, json};

use crate::harness::{DEADLINE, NEIGHBOUR_IP, NODE_IP, TestNode, eventually, pod_manifest};

/// Tells each client on port 80 its word, and whom it takes the client for.
fn server(word: &str, ports: Value) -> Value {
    let script = r#"$s = IO::Socket::INET->new(LocalPort => 80, Listen => 9) or die; print STDERR "listening\n";
        while ($c = $s->accept) { print $c "$ARGV[0] ", $c->peerhost; close $c }"#;
    json!({"containers": [{"command": ["perl", "-MIO::Socket::INET", "-e", script, word], "ports": ports}]})
}

fn client(host: &str, port: u16) -> Value {
    json!({"containers": [{"command": ["bash", "-c", format!("cat </dev/tcp/{host}/{port}; echo")]}]})
}

fn ask(host: &str, port: u16) -> Result<String, String> {
    let (mut stream, mut text) = (TcpStream::connect((host, port)).map_err(|error| error.to_string())?, String::new());
    stream.set_read_timeout(Some(DEADLINE)).unwrap();
    stream.read_to_string(&mut text).map(|_| text).map_err(|error| error.to_string())
}

#[track_caller]
fn address(node: &TestNode, pod: &str) -> String {
    node.wait_for_log(pod, "main", "listening");
    node.wait_for_phase(pod, "Running")["status"]["podIP"].as_str().unwrap().into()
}

#[test]
fn pods_reach_each_other_and_the_lan_and_keep_their_addresses_when_the_agent_restarts() {
    let mut node = TestNode::new();
    node.flags.push("--pod-cidr=10.9.8.0/24".into());
    node.start();
    node.add_pod("web", server("web", json!([])));
    assert_eq!(address(&node, "web"), "10.9.8.2");
    assert_eq!(node.run_pod("first", client("10.9.8.2", 80)), "web 10.9.8.3\n");

    node.kill();
    node.start();
    assert_eq!(address(&node, "web"), "10.9.8.2");
    assert_eq!(node.run_pod("second", client("10.9.8.2", 80)), "web 10.9.8.4\n");

    let lan = node.on_neighbour(|| TcpListener::bind("0.0.0.0:80").unwrap());
    std::thread::spawn(move || lan.accept().and_then(|(mut stream, peer)| write!(stream, "{}", peer.ip())));
    assert_eq!(node.run_pod("outward", client(&NEIGHBOUR_IP.to_string(), 80)), format!("{NODE_IP}\n"));
}

#[test]
fn a_host_port_follows_its_pod_through_a_restart_an_edit_and_its_removal() {
    let (mut node, host) = (TestNode::started(), NODE_IP.to_string());
    let ports = json!([{"containerPort": 80, "hostPort": 8080}]);
    node.add_pod("web", server("old", ports.clone()));
    address(&node, "web");
    node.kill();
    assert_eq!(node.on_neighbour(|| ask(&host, 8080)), Ok(format!("old {NEIGHBOUR_IP}")));
    node.start();
    assert_eq!(node.inside(|| ask("127.0.0.1", 8080)), Ok("old 10.244.0.1".into()));
    assert_eq!(node.run_pod("client", client(&host, 8080)), "old 10.244.0.1\n");

    node.add_pod("web", server("new", ports));
    eventually("the new pod to answer", || match node.on_neighbour(|| ask(&host, 8080))? {
        text if text.starts_with("new ") => Ok(()),
        text => Err(text),
    });
    node.remove_pod("web");
    eventually("the port to close", || node.on_neighbour(|| ask(&host, 8080)).err().ok_or("an answer".into()));
    assert!(!node.agent_log().contains("held by another pod"));
}

#[test]
fn a_full_subnet_holds_a_pod_back_until_an_address_is_free() {
    let mut node = TestNode::new();
    node.flags.push("--pod-cidr=10.9.8.0/30".into());
    node.start();
    node.add_pod("first", server("first", json!([])));
    address(&node, "first");
    node.add_pod("second", server("second", json!([])));
    node.wait_for_event("FailedCreatePodSandBox", "the pod subnet 10.9.8.0/30 has no free address");
    node.remove_pod("first");
    let pod_ip = address(&node, "second");
    assert_eq!(node.inside(|| ask(&pod_ip, 80)), Ok("second 10.9.8.1".into()));
}

#[test]
fn a_program_of_the_machine_keeps_its_port_whether_it_comes_before_the_rules_or_after() {
    let (node, host) = (TestNode::started(), NODE_IP.to_string());
    let daemon = |address: (&'static str, u16)| {
        let listener = node.inside(|| TcpListener::bind(address).unwrap());
        std::thread::spawn(move || listener.incoming().flatten().for_each(|mut client| _ = write!(client, "daemon")));
    };
    let answers = |port, word: &str| {
        eventually(&format!("{word} at port {port}"), || match node.on_neighbour(|| ask(&host, port))? {
            text if text.starts_with(word) => Ok(()),
            text => Err(text),
        });
    };
    [("0.0.0.0", 22), ("0.0.0.0", 23), ("0.0.0.0", 30023), ("127.0.0.53", 53)].into_iter().for_each(daemon);
    let host_ports = [22, 53, 81].map(|port| json!({"containerPort": 80, "hostPort": port}));
    let mut pod = pod_manifest("web", server("web", json!(host_ports)));
    pod["metadata"]["labels"] = json!({"app": "web"});
    node.write_manifest("web.json", pod.to_string());
    let ports = [23, 82]
        .map(|port| json!({"name": format!("p{port}"), "port": port, "nodePort": 30000 + port, "targetPort": 80}));
    let spec = json!({"type": "LoadBalancer", "selector": {"app": "web"}, "ports": ports});
    let service = json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "web"}, "spec": spec});
    node.write_manifest("service.json", service.to_string());
    [53, 81, 82, 30082].into_iter().for_each(|port| answers(port, "web"));
    for port in [22, 23, 30023] {
        assert_eq!(node.on_neighbour(|| ask(&host, port)), Ok("daemon".into()), "{port}");
        node.wait_for_event("PortInUse", &format!("TCP port {port}"));
    }
    assert_eq!(node.inside(|| ask("127.0.0.53", 53)), Ok("daemon".into()));

    [("0.0.0.0", 81), ("0.0.0.0", 82)].into_iter().for_each(daemon);
    [81, 82].into_iter().for_each(|port| answers(port, "daemon"));
}
