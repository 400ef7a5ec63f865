//! The harness itself: the other tests prove little unless it isolates them and notices what they leave.

use std::net::{TcpListener, TcpStream};

use serde_json::json;

use crate::harness::image::{Image, Layer};
use crate::harness::{NEIGHBOUR_IP, NODE_IP, Process, TestNode, wait_until};

#[test]
fn each_node_has_a_network_of_its_own() {
    let (node, other) = (TestNode::new(), TestNode::new());
    let listener = node.inside(|| TcpListener::bind((NODE_IP, 80))).unwrap();
    let _client = node.on_neighbour(|| TcpStream::connect((NODE_IP, 80))).unwrap();
    assert_eq!(listener.accept().unwrap().1.ip(), NEIGHBOUR_IP);
    assert!(other.on_neighbour(|| TcpStream::connect((NODE_IP, 80))).is_err());
}

#[test]
fn a_stray_process_and_mount_are_noticed() {
    let node = TestNode::new();
    let place = node.manifests();
    node.inside(|| rustix::mount::mount_bind(&place, &place)).unwrap();
    let process = Process::spawn(node.program("sleep").arg("1000"));
    let expected = [format!("process {}: sleep 1000 ", process.pid()), format!("mount {}", place.display())];
    wait_until("both to be listed", || node.leftovers() == expected);
    node.inside(|| rustix::mount::unmount(&place, rustix::mount::UnmountFlags::empty())).unwrap();
}

#[test]
fn the_base_image_runs_a_shell() {
    let node = TestNode::started();
    let layer =
        Layer::new().dir("srv", 0o755).owner(1234, 2345).file("srv/note", 0o600, "ahoy\n").symlink("n", "srv/note");
    node.import("example.test/base:1", &Image::base().layer(layer).config("User", json!("app")));
    let log = node.run_pod("app", json!({"containers": [{"image": "example.test/base:1", "sh": "id -u; cat /n"}]}));
    assert_eq!(log, "1234\nahoy\n");
}
