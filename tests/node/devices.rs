//! Declared devices, with real pods. Loop devices stand in for hardware: each holds a word of its own.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, chown};
use std::path::PathBuf;
use std::process::Command;

use rustix::fs::{CWD, FileType, Mode, major, makedev, minor, mknodat};
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};
use serde_json::{Value, json};

use crate::harness::{Process, TestNode, container_status, eventually};
use crate::runtime_cgroups::node_on_v2;

const DIALOUT: u32 = 20;

/// The kernel frees it when this is dropped.
struct Gadget(File);

impl Gadget {
    fn new(node: &TestNode, word: &str) -> Self {
        let backing = node.files().join(word);
        fs::write(&backing, format!("{word:\n<512}")).unwrap();
        let path = Process::spawn(Command::new("losetup").args(["--find", "--show"]).arg(backing)).wait().success();
        let held = File::open(path.trim()).unwrap();
        Process::spawn(Command::new("losetup").args(["--detach", path.trim()])).wait().success();
        Self(held)
    }

    fn number(&self) -> u64 {
        self.0.metadata().unwrap().rdev()
    }

    /// As the kernel and then udev do it.
    fn plug_in(&self, node: &TestNode, name: &str) {
        let path = sockets(node).join(name);
        fs::create_dir_all(sockets(node)).unwrap();
        mknodat(CWD, &path, FileType::BlockDevice, Mode::from_raw_mode(0o600), self.number()).unwrap();
        chown(&path, None, Some(DIALOUT)).unwrap();
        rustix::fs::chmod(&path, Mode::from_raw_mode(0o660)).unwrap();
    }

    /// Root in a container can make a node for any number, so only the cgroup's rule stands in its way.
    fn opens_for(&self, node: &TestNode, pod: &str) -> bool {
        let (high, low) = (major(self.number()), minor(self.number()));
        let said =
            node.exec(pod, "main", &format!("rm -f /dev/own; mknod /dev/own b {high} {low} && head -n1 /dev/own"));
        assert!(said.code == 0 || said.stderr.contains("not permitted") || said.stderr.contains("No such"), "{said:?}");
        said.code == 0
    }
}

fn sockets(node: &TestNode) -> PathBuf {
    node.files().join("sockets")
}

fn restart(node: &mut TestNode, declarations: &[&str]) {
    node.kill();
    let folder = sockets(node).display().to_string();
    node.flags = declarations.iter().map(|text| format!("--device={}", text.replace("DIR", &folder))).collect();
    node.start();
}

fn asking(resource: &str, security: Value) -> Value {
    let resources = json!({"limits": {resource: "1"}});
    json!({"containers": [{"sh": "echo up; exec sleep 1000", "resources": resources, "securityContext": security}]})
}

#[track_caller]
fn await_output(node: &TestNode, pod: &str, script: &str, want: &str) {
    eventually(&format!("{want:?} from {script:?}"), || match node.exec(pod, "main", script) {
        said if said.stdout == want => Ok(()),
        said => Err(said.stdout + &said.stderr),
    });
}

#[track_caller]
fn await_waiting(node: &TestNode, pod: &str, text: &str) {
    let found = node.wait_for_pod(pod, text, |pod| {
        container_status(pod, "main")["state"]["waiting"]["message"].as_str().is_some_and(|said| said.contains(text))
    });
    assert_eq!(container_status(&found, "main")["state"]["waiting"]["reason"], "DeviceUnavailable");
    assert_eq!(found["status"]["phase"], "Pending");
}

#[test]
fn a_pod_uses_its_device_and_no_other_before_and_after_it_is_replaced() {
    for mut node in [TestNode::started(), node_on_v2()] {
        restart(&mut node, &["radio=DIR/radio*", "spare=DIR/spare"]);
        let [first, second, third, other] = ["first", "second", "third", "other"].map(|word| Gadget::new(&node, word));
        node.add_pod("app", asking("coracle/radio", json!({})));
        await_waiting(&node, "app", "waiting for device coracle/radio: nothing matches");
        other.plug_in(&node, "spare");
        first.plug_in(&node, "radio0");
        node.wait_for_log("app", "main", "up");
        let script = "echo $CORACLE_DEVICE_RADIO; head -n1 /dev/radio0; ls /dev/spare";
        assert_eq!(node.exec("app", "main", script).stdout, "/dev/radio0\nfirst\n");
        assert_eq!([&first, &second, &other].map(|gadget| gadget.opens_for(&node, "app")), [true, false, false]);

        fs::remove_file(sockets(&node).join("radio0")).unwrap();
        await_output(&node, "app", "[ -e /dev/radio0 ] || echo gone", "gone\n");
        assert!(!first.opens_for(&node, "app"));
        second.plug_in(&node, "radio1");
        await_output(&node, "app", "head -qn1 /dev/radio0 /dev/radio1", "second\nsecond\n");
        assert_eq!([&first, &second, &other].map(|gadget| gadget.opens_for(&node, "app")), [false, true, false]);

        // The same while the agent is down, and with a rival that must not take the chance.
        node.add_pod("rival", asking("coracle/radio", json!({})));
        await_waiting(&node, "rival", "is in use");
        node.kill();
        fs::remove_file(sockets(&node).join("radio1")).unwrap();
        third.plug_in(&node, "radio2");
        node.start();
        await_output(&node, "app", "head -qn1 /dev/radio*", "third\nthird\n");
        assert_eq!([&second, &third].map(|gadget| gadget.opens_for(&node, "app")), [false, true]);
        assert_eq!(container_status(&node.pod("app").unwrap(), "main")["restartCount"], 0);
        await_waiting(&node, "rival", "is in use");
        node.remove_pod("app");
        await_output(&node, "rival", "head -n1 /dev/radio2", "third\n");
    }
}

#[test]
fn a_user_with_no_capability_gets_the_group_and_may_write_unless_the_device_is_read_only() {
    for mut node in [TestNode::started(), node_on_v2()] {
        let (bus, meter) = (Gadget::new(&node, "bus"), Gadget::new(&node, "meter"));
        bus.plug_in(&node, "bus");
        meter.plug_in(&node, "meter");
        restart(&mut node, &["a.test/bus=DIR/bus,shared=2,as=/dev/i2c/one", "meter=DIR/meter,readOnly"]);
        let nobody = json!({"runAsUser": 1234, "runAsGroup": 1234, "capabilities": {"drop": ["ALL"]}});
        for (pod, resource) in [("a", "a.test/bus"), ("b", "a.test/bus"), ("reader", "coracle/meter")] {
            node.add_pod(pod, asking(resource, nobody.clone()));
            node.wait_for_log(pod, "main", "up");
        }
        let script = "id -G; stat -c '%u:%g %a' /dev/i2c/one; echo hello >/dev/i2c/one";
        assert_eq!(node.exec("a", "main", script).success(), "1234 20\n0:20 660\n");
        assert_eq!(node.exec("b", "main", "head -n1 /dev/i2c/one").success(), "hello\n");
        let said = node.exec("reader", "main", "head -n1 /dev/meter; echo no >/dev/meter");
        assert!(said.stdout == "meter\n" && said.stderr.contains("not permitted"), "{said:?}");
        node.add_pod("typo", asking("coracle/metre", json!({})));
        await_waiting(&node, "typo", "this node declares no such device");
    }
}

/// The node gets a `/dev` and a `/sys/dev` of its own, laid out as the kernel does for a serial adapter. No driver has
/// the numbers, so an open that the cgroup allows fails in other words.
#[test]
fn a_usb_device_is_found_by_its_ids_and_followed_to_another_port() {
    let mut node = TestNode::new();
    let character = |path: &str, high, low| {
        mknodat(CWD, path, FileType::CharacterDevice, Mode::from_raw_mode(0o600), makedev(high, low)).unwrap();
    };
    node.inside(|| {
        ["/dev", "/sys/dev"]
            .into_iter()
            .for_each(|dir| mount("tmpfs", dir, "tmpfs", MountFlags::empty(), None).unwrap());
        ["/sys/dev/char", "/dev/shm"].into_iter().for_each(|dir| fs::create_dir(dir).unwrap());
        character("/dev/null", 1, 3);
    });
    let plug_in = |port: &str, serial: &str, index: u32| {
        let device = PathBuf::from("/sys/dev/usb1").join(port);
        fs::create_dir_all(device.join("tty")).unwrap();
        for (file, text) in [("idVendor", "0403"), ("idProduct", "6001"), ("serial", serial)] {
            fs::write(device.join(file), text).unwrap();
        }
        std::os::unix::fs::symlink(device.join("tty"), format!("/sys/dev/char/60:{index}")).unwrap();
        character(&format!("/dev/ttyUSB{index}"), 60, index);
    };
    node.inside(|| [plug_in("1-1", "THEIRS", 0), plug_in("1-2", "OURS", 1)]);
    node.flags.push("--device=radio=usb:0403:6001:OURS,as=/dev/radio".into());
    node.start();
    node.add_pod("app", asking("coracle/radio", json!({"runAsUser": 1234})));
    let script = "stat -c %T /dev/radio /dev/ttyUSB*; (: </dev/radio) 2>&1 | grep -c 'No such device'";
    await_output(&node, "app", script, "1\n1\n");
    node.inside(|| {
        fs::remove_file("/dev/ttyUSB1").unwrap();
        plug_in("1-3", "OURS", 2);
    });
    await_output(&node, "app", script, "2\n1\n");
    node.inside(|| unmount("/sys/dev", UnmountFlags::DETACH).unwrap());
}
