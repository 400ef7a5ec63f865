//! What real plugins cannot show: exactly what they are told, and faults on demand. The peer tests run real ones.

use std::os::unix::fs::PermissionsExt;

use serde_json::json;

use super::*;
use crate::net::testing::Namespace;

const PLUGIN: &str = r#"#!/bin/sh
cd "${0%/*}"; name=${0##*/}
echo "$name $CNI_COMMAND ${CNI_NETNS:+netns}" >> calls
cat > "$name.$CNI_COMMAND"; echo "$CNI_ARGS" > args
[ -e "$name.$CNI_COMMAND.fails" ] && { echo '{"msg": "on strike"}'; exit 1; }
[ $CNI_COMMAND = DEL ] || echo '{"ips": [{"address": "fd00::2/64"}, {"address": "10.1.0.2/24"}]}'
"#;

struct Rig {
    dir: tempfile::TempDir,
    attachments: Attachments,
    netns: Namespace,
}

impl Rig {
    fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        // By another process, since a file that this one has open for writing as it forks cannot be run.
        let mut write = std::process::Command::new("sh");
        assert!(write.args(["-c", "printf %s \"$0\" > first", PLUGIN]).current_dir(&dir).status().unwrap().success());
        fs::set_permissions(dir.path().join("first"), fs::Permissions::from_mode(0o755)).unwrap();
        fs::hard_link(dir.path().join("first"), dir.path().join("second")).unwrap();
        let attachments = Attachments::new(&Dirs::locate(Some(dir.path().join("state"))).unwrap());
        Self { dir, attachments, netns: Namespace::new() }
    }

    fn add(&self, name: &str) -> Result<Vec<IpAddr>> {
        let plugins = json!([{"type": "first"}, {"type": "second", "capabilities": {"portMappings": true}}]);
        let config =
            json!({"name": name, "cniVersion": "0.3.1", "cniVersions": ["1.0.0", "9.0.0"], "plugins": plugins});
        let network = Network::read(&config, &format!("/nowhere:{}", self.dir.path().display())).unwrap();
        let capabilities = json!({"portMappings": [{"hostPort": 80}], "dns": {}});
        let pod = Applicant { namespace: "shop".into(), name: "a;b".into(), uid: "u".into(), capabilities };
        self.attachments.add("pod", &network, &self.netns.path(), &pod)
    }

    fn text(&self, file: &str) -> String {
        fs::read_to_string(self.dir.path().join(file)).unwrap()
    }

    fn input(&self, file: &str) -> Value {
        serde_json::from_str(&self.text(file)).unwrap()
    }

    /// Since the last time.
    fn calls(&self) -> String {
        let calls = self.text("calls").lines().map(str::trim).collect::<Vec<_>>().join(", ");
        fs::write(self.dir.path().join("calls"), "").unwrap();
        calls
    }

    fn strike(&self, call: &str, on: bool) {
        let file = self.dir.path().join(format!("{call}.fails"));
        if on { fs::write(file, "") } else { fs::remove_file(file) }.unwrap();
    }
}

#[test]
fn plugins_run_in_order_and_are_undone_in_reverse_with_what_they_were_told() {
    let rig = Rig::new();
    let given = rig.add("net").unwrap();
    assert_eq!(given, ["10.1.0.2", "fd00::2"].map(|ip| ip.parse::<IpAddr>().unwrap()));
    assert_eq!(rig.attachments.addresses("pod"), Some(given));
    assert_eq!(rig.input("first.ADD"), json!({"type": "first", "name": "net", "cniVersion": "1.0.0"}));
    let second = rig.input("second.ADD");
    assert_eq!(second["runtimeConfig"], json!({"portMappings": [{"hostPort": 80}]}));
    assert_eq!(second["prevResult"]["ips"][1]["address"], "10.1.0.2/24");
    assert!(rig.text("args").starts_with("IgnoreUnknown=1;K8S_POD_NAMESPACE=shop;K8S_POD_NAME=a_b;K8S_POD_UID=u;"));

    rig.attachments.remove("pod", &rig.netns.path()).unwrap();
    assert_eq!(rig.calls(), "first ADD netns, second ADD netns, second DEL netns, first DEL netns");
    assert_eq!(rig.input("second.DEL"), second);
    assert_eq!(files::list(&rig.attachments.records).unwrap().len(), 0);
}

#[test]
fn a_failed_add_is_undone_and_a_failed_del_is_tried_again_with_its_own_configuration() {
    let rig = Rig::new();
    rig.strike("second.ADD", true);
    assert_eq!(rig.add("old").unwrap_err().to_string(), "CNI plugin \"second\" failed to ADD: on strike");
    assert_eq!(rig.calls(), "first ADD netns, second ADD netns, second DEL netns, first DEL netns");
    assert!(!rig.attachments.any());
    let first_try = rig.text("args");
    rig.strike("second.ADD", false);
    rig.add("old").unwrap();
    assert_eq!(rig.text("args"), first_try);
    rig.calls();

    // After a reboot the namespace is gone.
    rig.strike("second.DEL", true);
    rig.attachments.clear("pod", "/nowhere".as_ref()).unwrap_err();
    assert_eq!(rig.calls(), "second DEL, first DEL");
    rig.add("new").unwrap();
    assert_ne!(rig.text("args"), first_try);
    rig.attachments.retry().unwrap_err();
    rig.strike("second.DEL", false);
    rig.attachments.retry().unwrap();
    assert_eq!((rig.text("args"), &rig.input("first.DEL")["name"]), (first_try, &json!("old")));
    assert!(rig.input("first.DEL")["prevResult"].is_object());
    assert!(rig.attachments.any() && !rig.attachments.has_abandoned());
}

#[test]
fn the_first_file_by_name_is_the_network() {
    let dir = tempfile::tempdir().unwrap();
    let found =
        || Network::find(dir.path(), "").map_or_else(|error| error.to_string(), |it| it.unwrap_or_default().name);
    for (file, text, want) in [
        ("87-podman-bridge.conflist", r#"{"name": "podman", "plugins": [{"type": "bridge"}]}"#, ""),
        ("00.conf.tmp", "{", ""),
        ("90.json", r#"{"name": "single", "type": "ptp"}"#, "single"),
        ("80.conflist", r#"{"name": "list", "cniVersion": "1.1.0", "plugins": [{"type": "ptp"}]}"#, "list"),
        ("70.conf", r#"{"name": "n", "type": "../../bin/sh"}"#, "each with a `type`"),
        ("60.conf", r#"{"name": "n", "cniVersion": "2.0.0", "type": "ptp"}"#, "from 0.1.0 to 1.1.0"),
        ("50.conf", "[]", "50.conf: it has no valid `name`"),
    ] {
        fs::write(dir.path().join(file), text).unwrap();
        assert!(found().ends_with(want) && found().is_empty() == want.is_empty(), "{file}: {}", found());
    }
}

#[test]
fn addresses_are_read_from_every_version() {
    let links = json!([{"name": "cni0"}, {"name": "eth0"}]);
    let ips = json!([{"interface": 0, "address": "10.0.0.1/8"}, {"interface": 1, "address": "10.0.0.2/8"}]);
    for (result, want) in [
        (json!({"ip6": {"ip": "fd00::2/64"}, "ip4": {"ip": "10.0.0.2/8"}}), "[10.0.0.2, fd00::2]"),
        (json!({"interfaces": links, "ips": ips}), "[10.0.0.2]"),
        (json!({"interfaces": 7, "ips": [{"interface": -1, "address": 5}, 3]}), "[]"),
    ] {
        assert_eq!(format!("{:?}", addresses(&result)), want);
    }
}

#[test]
fn a_damaged_record_is_set_aside_and_the_pod_attaches_again() {
    let rig = Rig::new();
    rig.add("net").unwrap();
    let harms: [fn(&Path) -> std::io::Result<()>; 3] =
        [|file| fs::write(file, ""), |file| fs::write(file, "{\"id\":"), |file| fs::create_dir(file)];
    for (count, (ending, harm)) in ["json", "result"].iter().flat_map(|it| harms.map(|harm| (it, harm))).enumerate() {
        let file = rig.attachments.file("pod", ending);
        fs::remove_file(&file).and_then(|()| harm(&file)).unwrap();
        rig.attachments.clear("pod", "/nowhere".as_ref()).unwrap();
        assert_eq!(files::list(&rig.dir.path().join("state/damaged")).unwrap().len(), count + 1);
        assert_eq!(rig.add("net").ok(), rig.attachments.addresses("pod"));
    }
}
