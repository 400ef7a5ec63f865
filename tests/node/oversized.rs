//! Input that is too large, too deep or endless, at each way in, with coracle under a cap of 64 MiB.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde_json::{Value, json};

use crate::harness::admin::Admin;
use crate::harness::cap::Capped;
use crate::harness::flood::{Flood, OK, Server};
use crate::harness::{DEADLINE, Process, TestNode};

const TOO_MANY: &str = "limit of 250000";
const TOO_DEEP: &str = "deeper than the limit of 100";
const POD: &str = r#""apiVersion":"v1","kind":"Pod","metadata":{"name":"a","resourceVersion":"1"}"#;

fn alias_bomb() -> String {
    let level = |n: u32| format!("a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(9));
    format!("a0: &a0 lol\n{}", (1..30).map(level).collect::<String>())
}

fn deep_json() -> String {
    format!("{}0{}", r#"{"a":"#.repeat(100_000), "}".repeat(100_000))
}

fn list_of(item: &str, count: usize) -> String {
    format!("[{}{item}]", format!("{item},").repeat(count - 1))
}

/// Parsed, these 2.4 MB would take 200.
fn tiny_maps() -> String {
    list_of(r#"{"a":0}"#, 300_000)
}

fn pod_with(containers: &str) -> String {
    format!(r#"{{{POD},"spec":{{"containers":{containers}}}}}"#)
}

/// Those that every reader of manifests is tried with.
fn manifests() -> Vec<(&'static str, String, &'static str)> {
    vec![
        ("an alias bomb", alias_bomb(), TOO_MANY),
        ("deep YAML", "- ".repeat(100_000), TOO_DEEP),
        ("deep JSON", deep_json(), TOO_DEEP),
        ("tiny maps", pod_with(&tiny_maps()), TOO_MANY),
        ("nulls for containers", pod_with(&list_of("null", 200_000)), TOO_MANY),
    ]
}

/// Within the limits, and wrong.
fn empty_containers() -> (&'static str, String, &'static str) {
    ("14,990 empty containers", pod_with(&list_of("{}", 14_990)), "Required value")
}

/// What every HTTP client is tried with.
fn endless_heads() -> Vec<(&'static str, Flood, &'static str)> {
    vec![
        ("an endless header", Flood::endless("HTTP/1.1 200 OK\r\nA: ", "a"), "header"),
        ("endless headers", Flood::endless("HTTP/1.1 200 OK\r\n", "A: b\r\n"), "header"),
        ("endless interim answers", Flood::endless("", "HTTP/1.1 103 Hints\r\n\r\n"), "header"),
        (
            "an endless chunk size",
            Flood::endless("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n", "0"),
            "stalled",
        ),
    ]
}

fn events(node: &TestNode) -> String {
    Value::from(node.events()).to_string()
}

#[test]
fn check_refuses_them() {
    let merges: String = (1..40).map(|n| format!("a{n}: &a{n} {{<<: [*a{0}, *a{0}], b{n}: *a{0}}}\n", n - 1)).collect();
    let mut cases = manifests();
    cases.extend([
        empty_containers(),
        ("35,000 empty containers", pod_with(&list_of("{}", 35_000)), "limit of 15000 maps"),
        ("a bomb of merge keys", format!("a0: &a0 {{a: b}}\n{merges}"), TOO_MANY),
        ("copies of long text", format!("- &a {}\n{}", "x".repeat(1 << 20), "- *a\n".repeat(1000)), TOO_MANY),
        ("open brackets", "[".repeat(1 << 20), "limit"),
        ("a long list in brackets", format!("[{}", "a,".repeat(1 << 20)), "limit of 100000 words"),
        ("many documents", "---\na: b\n".repeat(100_000), TOO_MANY),
        ("faults that are mended one by one", "- [-]\n".repeat(10_000), "invalid YAML"),
        ("faults after many values", "- a\n".repeat(25_000) + &"- [-]\n".repeat(1000), "invalid YAML"),
        ("11 MiB", " ".repeat(11 << 20), "limit of 10485760 bytes"),
    ]);
    let mut capped = Capped::new();
    let path = capped.node.files().join("bad.yaml");
    for (what, text, want) in cases {
        fs::write(&path, text).unwrap();
        capped.promptly(&format!("check: {what}"), |capped| {
            let said = capped.coracle(&["check", path.to_str().unwrap()]).failure();
            assert!(said.contains(want), "{what}: {said:.500}");
        });
    }
    capped.promptly("check: endless input", |capped| {
        let mut command = capped.around(&capped.node.command(&["check", "-"]));
        let said = Process::spawn(command.stdin(File::open("/dev/zero").unwrap())).wait().failure();
        assert!(said.contains("limit of 10485760 bytes"), "{said}");
    });
}

#[test]
fn the_folder_refuses_them_and_its_pod_runs_on() {
    let mut capped = Capped::new();
    capped.start();
    capped.node.add_pod("web", json!({"containers": [{"sh": "exec sleep 1000"}]}));
    let container = |node: &TestNode| node.wait_for_phase("web", "Running")["status"]["containerStatuses"][0].clone();
    let before = container(&capped.node)["containerID"].clone();
    let huge = ("11 MiB", " ".repeat(11 << 20), "limit of 10 MiB");
    for (number, (what, text, want)) in manifests().into_iter().chain([empty_containers(), huge]).enumerate() {
        let file = format!("bad-{number}.yaml");
        capped.promptly(&format!("folder: {what}"), |capped| {
            capped.node.write_manifest(&file, text);
            let about_it = |node: &TestNode| node.agent_log().lines().filter(|line| line.contains(&file)).collect();
            capped.wait_to_hear(want, about_it);
        });
    }
    assert_eq!(container(&capped.node)["containerID"], before);
}

#[test]
fn the_url_source_refuses_them() {
    let bodies = manifests().into_iter().map(|(what, text, want)| (what, Flood::body(&text), want));
    let endless = ("an endless body", Flood::endless(OK, "# a comment\n"), "limit of 10 MiB");
    let mut capped = Capped::new();
    for (what, flood, want) in bodies.chain(endless_heads()).chain([endless]) {
        let server = Server::start(&capped.node, vec![("/pods", flood)]);
        capped.node.flags = vec![format!("--manifest-url=http://{}/pods", server.address)];
        capped.promptly(&format!("URL: {what}"), |capped| {
            capped.start();
            capped.wait_to_hear(want, events);
        });
        capped.node.kill();
    }
}

#[test]
fn the_registry_client_refuses_them() {
    let digest = format!("sha256:{}", "0".repeat(64));
    let image = |size: u64| json!({"config": {"digest": digest, "size": size}, "layers": []}).to_string();
    let login =
        "HTTP/1.1 401 No\r\nConnection: close\r\nWWW-Authenticate: Bearer realm=/token\r\nContent-Length: 0\r\n\r\n";
    let mut cases = endless_heads();
    cases.extend([
        ("an endless manifest", Flood::endless(OK, " "), "limit"),
        ("a manifest of tiny maps", Flood::body(&tiny_maps()), "limit of 30000 JSON values"),
        ("a deep manifest", Flood::body(&"[".repeat(20_000)), "recursion limit"),
        ("a huge configuration", Flood::body(&image(1 << 40)), "limit of 4 MiB"),
        ("an endless configuration", Flood::body(&image(100)), "configuration"),
        ("an endless token", Flood::just(login), "limit"),
        ("an endless refusal", Flood::endless("HTTP/1.1 403 No\r\n\r\n", "no "), "403"),
    ]);
    let mut capped = Capped::new();
    for (what, flood, want) in cases {
        let endless = || Flood::endless(OK, " ");
        let routes = vec![("/manifests/", flood), ("/blobs/", endless()), ("/token", endless())];
        let server = Server::start(&capped.node, routes);
        // Left in doubt, the client would take a broken answer for a TLS server's.
        let (registries, address) = (capped.node.files().join("registries.yaml"), server.address);
        fs::write(&registries, format!("mirrors: {{'{address}': {{endpoint: ['http://{address}']}}}}")).unwrap();
        capped.promptly(&format!("registry: {what}"), |capped| {
            let name = format!("{address}/app:1");
            let said =
                capped.coracle(&["image", "pull", "--registries", registries.to_str().unwrap(), &name]).failure();
            assert!(said.contains(want), "{what}: {said}");
        });
    }
}

fn kubeconfig(node: &TestNode, server: &Server) -> String {
    let path = node.files().join("kubeconfig");
    let text = format!(
        "current-context: a\ncontexts: [{{name: a, context: {{cluster: a, user: a}}}}]\n\
         clusters: [{{name: a, cluster: {{server: 'http://{}'}}}}]\nusers: [{{name: a, user: {{token: t}}}}]",
        server.address
    );
    fs::write(&path, text).unwrap();
    format!("--kubeconfig={}", path.display())
}

#[test]
fn the_api_client_refuses_them() {
    const LIST: &str = r#"{"kind":"ServiceList","metadata":{"resourceVersion":"1","continue":"NEXT"},"items":"#;
    let page = |next: &str, items: &str| Flood::body(&format!("{}{items}}}", LIST.replace("NEXT", next)));
    let items = |start: &str, repeated: &str| Flood::endless(format!("{OK}{LIST}[{start}"), repeated);
    let (heavy, large) = (pod_with(&tiny_maps()), format!(r#"{{"a":"{}"}}"#, "a".repeat(100_000)));
    let mut lists = endless_heads();
    lists.extend([
        ("an endless object", items("{\"a\":\"", "a"), "limit of 8388608 bytes"),
        ("endless nesting", items("", "["), "limit of 8388608 bytes"),
        ("endless tiny objects", items("", "{},"), "more memory than the limit"),
        ("endless pages", page("more", &list_of(&large, 30)), "more memory than the limit"),
        ("an object of tiny maps", page("", &format!("[{heavy}]")), TOO_MANY),
        ("a refusal of tiny maps", Flood::answer("500 No", &tiny_maps()), "status 500"),
    ]);
    let watches = [
        ("an endless event", Flood::endless(OK, "a"), "limit of 8388608 bytes"),
        ("an event of tiny maps", Flood::body(&format!("{{\"type\":\"ADDED\",\"object\":{heavy}}}\n")), TOO_MANY),
    ];
    let lists = lists.into_iter().map(|(what, flood, want)| (what, vec![("GET /api/v1/services?", flood)], want));
    let watches = watches.map(|(what, flood, want)| {
        (what, vec![("GET /api/v1/services?watch", flood), ("GET /api/v1/services?", page("", "[]"))], want)
    });
    let mut capped = Capped::new();
    for (what, routes, want) in lists.chain(watches) {
        let (server, known) = (Server::start(&capped.node, routes), capped.node.agent_log().len());
        capped.node.flags = vec![kubeconfig(&capped.node, &server)];
        capped.promptly(&format!("API client: {what}"), |capped| {
            capped.start();
            capped.wait_to_hear(want, |node| node.agent_log().split_off(known));
        });
        capped.node.kill();
    }
}

#[test]
fn the_mesos_executor_refuses_them() {
    let event = |json: &str| Flood::body(&format!("{}\n{json}", json.len()));
    let mut cases = endless_heads();
    cases.extend([
        ("an endless count", Flood::endless(OK, "0"), "not RecordIO"),
        ("a huge event", Flood::endless(format!("{OK}99999999999\n"), "a"), "limit of 33554432 bytes"),
        ("the largest event", Flood::endless(format!("{OK}33554432\n"), "["), TOO_MANY),
        ("a deep event", event(&"[".repeat(20_000)), "recursion limit"),
        ("an event of tiny maps", event(&tiny_maps()), TOO_MANY),
    ]);
    let mut capped = Capped::new();
    for (what, flood, want) in cases {
        let server = Server::start(&capped.node, vec![("/api/v1/executor", flood)]);
        let mut command = capped.node.command(&["mesos", "executor", &kubeconfig(&capped.node, &server)]);
        command.args(["--cgroup-parent", capped.node.cgroup_parent()]);
        command.env("MESOS_AGENT_ENDPOINT", server.address.to_string());
        command.envs([("MESOS_FRAMEWORK_ID", "f"), ("MESOS_EXECUTOR_ID", "e")]);
        capped.promptly(&format!("Mesos: {what}"), |capped| {
            let executor = Process::spawn(&mut capped.around(&command));
            capped.wait_to_hear(want, |_| executor.stderr());
        });
    }
}

fn ask_api(node: &TestNode, admin: &Admin, request: &Flood) -> String {
    let mut stream = admin.connect(node);
    let socket = stream.sock.try_clone().unwrap();
    let _ = request.pour(&mut stream, &|| has_hung_up(socket.as_fd()));
    // Reading through the stream would first try to send the rest, and fail.
    let mut said = Vec::new();
    while stream.conn.read_tls(&mut stream.sock).is_ok_and(|count| count > 0) {
        stream.conn.process_new_packets().unwrap();
        let _ = stream.conn.reader().read_to_end(&mut said);
    }
    String::from_utf8_lossy(&said).into()
}

fn has_hung_up(socket: BorrowedFd) -> bool {
    poll(&mut [PollFd::new(&socket, PollFlags::RDHUP)], Some(&Timespec::default())).unwrap() > 0
}

/// A length-delimited protobuf field.
fn field(number: usize, bytes: &[u8]) -> Vec<u8> {
    [&varint(number << 3 | 2), &varint(bytes.len()), bytes].concat()
}

fn varint(number: usize) -> Vec<u8> {
    let low = number.to_le_bytes()[0];
    if number < 0x80 { vec![low] } else { [vec![low | 0x80], varint(number >> 7)].concat() }
}

fn protobuf_pod(pod: &[u8]) -> Vec<u8> {
    [b"k8s\0".to_vec(), field(1, &[field(1, b"v1"), field(2, b"Pod")].concat()), field(2, pod)].concat()
}

/// What both servers are tried with.
fn endless_requests() -> Vec<(&'static str, Flood, &'static str)> {
    vec![
        ("an endless URL", Flood::endless("GET /", "a"), "HTTP/1.1 431"),
        ("endless empty lines", Flood::endless("", "\r\n"), "HTTP/1.1 431"),
        ("an endless header", Flood::endless("GET / HTTP/1.1\r\nA: ", "a"), "HTTP/1.1 431"),
        ("endless headers", Flood::endless("GET / HTTP/1.1\r\n", "A: b\r\n"), "HTTP/1.1 431"),
        ("a huge body", Flood::endless(post_head("Content-Length: 99999999999"), "a"), "HTTP/1.1 413"),
    ]
}

fn post_head(framing: &str) -> String {
    format!("POST /api/v1/namespaces/default/pods HTTP/1.1\r\n{framing}\r\n\r\n")
}

/// Only the standalone API takes chunks.
fn endless_chunks() -> Vec<(&'static str, Flood, &'static str)> {
    let chunked = post_head("Transfer-Encoding: chunked");
    vec![
        ("endless chunks", Flood::endless(&chunked, "10\r\n0123456789abcdef\r\n"), "HTTP/1.1 413"),
        ("an endless chunk extension", Flood::endless(format!("{chunked}1;"), "a"), "HTTP/1.1 400"),
        ("endless trailers", Flood::endless(format!("{chunked}0\r\n"), "A: b\r\n"), "HTTP/1.1 400"),
    ]
}

#[test]
fn the_standalone_api_refuses_them() {
    let request = |line: &str, media: &str, body: &[u8]| {
        let headers =
            format!("Connection: close\r\nContent-Type: application/{media}\r\nContent-Length: {}", body.len());
        Flood::just([format!("{line} HTTP/1.1\r\n{headers}\r\n\r\n").as_bytes(), body].concat())
    };
    let post = |media, body: &[u8]| request("POST /api/v1/namespaces/default/pods", media, body);
    let patch = |media, body: String| request("PATCH /api/v1/namespaces/default", media, body.as_bytes());
    let protobuf = |pod: Vec<u8>| post("vnd.kubernetes.protobuf", &protobuf_pod(&pod));
    let operations = |then: &str, count| {
        let start = r#"{"op":"add","path":"/a","value":{"a":{}}}"#;
        patch("json-patch+json", format!("[{start},{}", &list_of(then, count)[1..]))
    };
    let mut cases = [endless_requests(), endless_chunks()].concat();
    cases.extend(manifests().into_iter().map(|(what, text, want)| (what, post("yaml", text.as_bytes()), want)));
    cases.extend([
        ("35,000 empty containers", post("json", pod_with(&list_of("{}", 35_000)).as_bytes()), "HTTP/1.1 413"),
        ("protobuf of empty containers", protobuf(field(2, &field(2, b"").repeat(1_000_000))), "250,000 values"),
        ("protobuf that holds deep JSON", protobuf(managed_fields(&deep_json())), "64 levels"),
        ("protobuf that holds tiny maps", protobuf(managed_fields(&tiny_maps())), "250,000 values"),
        ("a deep merge patch", patch("merge-patch+json", deep_json()), TOO_DEEP),
        ("a deep strategic patch", patch("strategic-merge-patch+json", deep_json()), TOO_DEEP),
        (
            "a patch that doubles",
            operations(r#"{"op":"copy","from":"/metadata","path":"/metadata/a"}"#, 9000),
            "HTTP/1.1 422",
        ),
        ("a patch that nests", operations(r#"{"op":"copy","from":"/a","path":"/a/a"}"#, 9000), "HTTP/1.1 422"),
        (
            "a patch of 10,001 operations",
            operations(r#"{"op":"test","path":"/a/a","value":{}}"#, 10_000),
            "HTTP/1.1 413",
        ),
        (
            "a long selector",
            request(&format!("GET /api/v1/pods?labelSelector={}a", "a,".repeat(20_000)), "json", b""),
            "HTTP/1.1 400",
        ),
    ]);
    let mut capped = Capped::new();
    capped.start();
    let admin = Admin::of(&capped.node);
    for (what, flood, want) in cases {
        capped.promptly(&format!("API: {what}"), |capped| {
            let said = ask_api(&capped.node, &admin, &flood);
            assert!(said.starts_with("HTTP/1.1 4") && said.contains(want), "{what}: {said:.500}");
        });
    }
    let said = ask_api(&capped.node, &admin, &request("GET /api/v1/namespaces/default", "json", b""));
    assert!(said.starts_with("HTTP/1.1 200"), "{said}");
}

/// A pod whose `metadata.managedFields[0].fieldsV1` is this text.
fn managed_fields(json: &str) -> Vec<u8> {
    field(1, &field(17, &field(7, &field(1, json.as_bytes()))))
}

fn connect(node: &TestNode) -> UnixStream {
    let socket = node.inside(|| UnixStream::connect(node.state_dir().join("run/agent.sock")).unwrap());
    socket.set_read_timeout(Some(DEADLINE)).unwrap();
    socket
}

/// An exec of `command`, once its connection has been upgraded.
fn upgraded(node: &TestNode, command: &str, headers: &str) -> UnixStream {
    let mut socket = connect(node);
    let target = format!("/exec/default/web-test/main?input=1&output=1&command=sh&command=-c&command={command}");
    write!(socket, "GET {target} HTTP/1.1\r\nConnection: Upgrade\r\n{headers}\r\n\r\n").unwrap();
    let lines = BufReader::with_capacity(1, &socket).lines().map(Result::unwrap);
    let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    assert!(head[0].starts_with("HTTP/1.1 101"), "{head:?}");
    socket
}

#[test]
fn the_nodes_server_refuses_them_and_streams_a_frame_of_any_length() {
    const SPDY: &str = "Upgrade: SPDY/3.1\r\nX-Stream-Protocol-Version: v4.channel.k8s.io";
    const WEBSOCKET: &str = "Upgrade: websocket\r\nSec-WebSocket-Key: k\r\nSec-WebSocket-Version: 13\r\n\
        Sec-WebSocket-Protocol: v5.channel.k8s.io";
    let mut capped = Capped::new();
    capped.start();
    capped.node.add_pod("web", json!({"containers": [{"sh": "exec sleep 1000"}]}));
    capped.node.wait_for_phase("web", "Running");
    let chunks = endless_chunks().into_iter().map(|(what, flood, _)| (what, flood, "HTTP/1.1 411"));
    for (what, flood, want) in endless_requests().into_iter().chain(chunks) {
        capped.promptly(&format!("node: {what}"), |capped| {
            let socket = connect(&capped.node);
            let _ = flood.pour(&mut &socket, &|| has_hung_up(socket.as_fd()));
            let mut said = String::new();
            let _ = (&socket).read_to_string(&mut said);
            assert!(said.starts_with(want), "{what}: {said}");
        });
    }

    let mut zlib = flate2::write::ZlibEncoder::new(vec![0, 0, 0, 1, 0, 0, 0, 0, 0, 0], flate2::Compression::best());
    zlib.write_all(&vec![0; 7 << 20]).unwrap();
    let block = zlib.finish().unwrap();
    let header_bomb = [&[0x80, 3, 0, 1][..], &u32::try_from(block.len()).unwrap().to_be_bytes(), &block].concat();
    let huge = |first: u8| [first, 0xff, 0x7f, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    for (what, upgrade, flood, want) in [
        (
            "a huge SPDY control frame",
            SPDY,
            Flood::endless([0x80, 3, 0, 1, 0, 255, 255, 255], "a"),
            "frame is too long",
        ),
        ("a bomb of SPDY headers", SPDY, Flood::just(header_bomb), "headers is damaged or too long"),
        ("a huge WebSocket ping", WEBSOCKET, Flood::endless(huge(0x89), "a"), "frame is out of place"),
    ] {
        capped.promptly(&format!("node: {what}"), |capped| {
            let socket = upgraded(&capped.node, "cat", upgrade);
            let _ = flood.pour(&mut &socket, &|| capped.node.agent_log().contains(want));
            capped.wait_to_hear(want, TestNode::agent_log);
        });
    }
    capped.measure("node: 80 MiB of one WebSocket frame", |capped| {
        let socket = upgraded(&capped.node, "head+-c+83886080+|+wc+-c", WEBSOCKET);
        let mut said = Vec::new();
        std::thread::scope(|scope| {
            scope.spawn(|| Flood::endless(huge(0x82), "\0").pour(&mut &socket, &|| false));
            let mut bytes = BufReader::new(&socket).bytes().map_while(Result::ok);
            while !said.ends_with(b"83886080\n")
                && let Some(byte) = bytes.next()
            {
                said.push(byte);
            }
            socket.shutdown(std::net::Shutdown::Both).unwrap();
        });
        assert!(said.ends_with(b"83886080\n"), "{}", said.escape_ascii());
    });
}
