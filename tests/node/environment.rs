//! What a static pod finds around it: variables, names, probes of it, and the node's verdict on its fields.

use std::fs;

use serde_json::json;

use crate::harness::image::Image;
use crate::harness::{TestNode, container_status, wait_until};

#[test]
fn a_container_gets_exactly_its_own_variables() {
    let node = TestNode::started();
    let image = Image::base().config("Env", json!(["KEPT=image", "WORD=image"])).config("Entrypoint", json!(["env"]));
    node.import("shop.test/env:1", &image);
    let secret =
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "vault"}, "stringData": {"WORD": "sesame"}});
    let container = json!({
        "image": "shop.test/env:1",
        "args": ["ARGUMENT=$(WORD) $(KEPT)"],
        "envFrom": [{"secretRef": {"name": "vault"}}],
        "env": [{"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}],
    });
    node.add_pod("app", json!({"restartPolicy": "Never", "containers": [container]}));
    node.wait_for_event("Failed", "secret \"vault\" not found");
    node.write_manifest("vault.json", secret.to_string());
    node.wait_for_phase("app", "Succeeded");
    let log = node.logs("app", "main").success();
    let mut lines: Vec<_> = log.lines().collect();
    lines.sort_unstable();
    let path = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
    let want =
        ["ARGUMENT=sesame $(KEPT)", "HOME=/root", "HOSTNAME=app-test", "KEPT=image", "NODE=test", path, "WORD=sesame"];
    assert_eq!(lines, want);
}

#[test]
fn the_nodes_configuration_shapes_names_sysctls_and_seccomp() {
    let mut node = TestNode::new();
    let (config, resolver) = (node.files().join("kubelet.json"), node.files().join("resolv.conf"));
    fs::write(&resolver, "search lan\nnameserver 192.0.2.53\n").unwrap();
    let settings = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
        "resolvConf": resolver, "clusterDNS": ["192.0.2.10"], "clusterDomain": "c.test",
        "allowedUnsafeSysctls": ["kernel.msg*"], "seccompDefault": true,
    });
    fs::write(&config, settings.to_string()).unwrap();
    node.flags.push(format!("--config={}", config.display()));
    node.start();
    let spec = json!({
        "hostname": "web", "subdomain": "crew", "setHostnameAsFQDN": true,
        "securityContext": {"sysctls": [{"name": "kernel.msgmax", "value": "4321"}]},
        "containers": [{"sh": "uname -n; cat /etc/resolv.conf /proc/sys/kernel/msgmax; grep Seccomp: /proc/self/status"}],
    });
    let want = "web.crew.default.svc.c.test\nsearch default.svc.c.test svc.c.test c.test lan\nnameserver 192.0.2.10\n\
        options ndots:5\n4321\nSeccomp:\t2\n";
    assert_eq!(node.run_pod("app", spec), want);
}

#[test]
fn a_field_that_cannot_be_honoured_is_refused_or_warned_of() {
    let node = TestNode::started();
    node.add_pod("refused", json!({"hostUsers": false, "containers": [{"sh": "true"}]}));
    let status = &node.wait_for_phase("refused", "Failed")["status"];
    assert_eq!(status["reason"], "UnsupportedField");
    assert!(status["message"].as_str().unwrap().contains("spec.hostUsers"), "{status}");

    let resize = json!([{"resourceName": "cpu", "restartPolicy": "NotRequired"}]);
    assert_eq!(node.run_pod("warned", json!({"containers": [{"sh": "echo ran", "resizePolicy": resize}]})), "ran\n");
    assert_eq!(node.wait_for_event("UnsupportedField", "spec.containers[0].resizePolicy")["type"], "Warning");
}

#[test]
fn an_exec_probe_is_bounded_whatever_its_command_does() {
    let node = TestNode::started();
    let probed = |name: &str, script: &str, seconds: u32| {
        let probe = json!({"exec": {"command": ["sh", "-c", script]}, "periodSeconds": 2, "timeoutSeconds": seconds});
        json!({"name": name, "sh": "exec sleep 1000", "env": [{"name": "WORD", "value": "ahoy"}], "readinessProbe": probe})
    };
    let containers = [
        probed("says", "echo second >&2; echo '$(WORD)'; exit 1", 100),
        probed("floods", "exec yes", 1),
        probed("forks", "sleep 1000 &", 1000),
    ];
    node.add_pod("app", json!({"containers": containers}));
    node.wait_for_event("Unhealthy", "Readiness probe failed: ahoy\nsecond");
    node.wait_for_event("Unhealthy", "timed out after 1s");
    node.wait_for_pod("app", "a probe that leaves a child passes", |pod| {
        container_status(pod, "forks")["ready"] == true
    });
}

#[test]
fn name_servers_that_come_late_reach_the_pods_that_have_not_set_their_own() {
    let mut node = TestNode::new();
    let (config, resolver) = (node.files().join("kubelet.json"), node.files().join("resolv.conf"));
    let settings =
        json!({"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration", "resolvConf": resolver});
    fs::write(&config, settings.to_string()).unwrap();
    node.flags.push(format!("--config={}", config.display()));
    node.start();
    let own = "echo nameserver 192.0.2.99 > /etc/resolv.conf; echo 192.0.2.99 tunnel > /etc/hosts;";
    for (name, first) in [("vpn", own), ("plain", "")] {
        node.add_pod(
            name,
            json!({"dnsPolicy": "Default", "containers": [{"sh": format!("{first} echo up; exec sleep 1000")}]}),
        );
        node.wait_for_log(name, "main", "up");
    }
    node.kill();
    node.start();
    fs::write(&resolver, "nameserver 192.0.2.53\n").unwrap();
    wait_until("the server to arrive", || {
        node.exec("plain", "main", "cat /etc/resolv.conf").stdout == "nameserver 192.0.2.53\n"
    });
    let kept = node.exec("vpn", "main", "cat /etc/resolv.conf /etc/hosts").success();
    assert_eq!(kept, "nameserver 192.0.2.99\n192.0.2.99 tunnel\n");
}

#[test]
fn a_strict_policy_leaves_out_the_groups_of_the_image() {
    let node = TestNode::started();
    node.import("shop.test/base:1", &Image::base());
    for (name, policy, want) in [("merge", "Merge", "2345 3456 7000 8000"), ("strict", "Strict", "2345 7000 8000")] {
        let spec = json!({
            "securityContext":
                {"runAsUser": 1234, "fsGroup": 8000, "supplementalGroups": [7000], "supplementalGroupsPolicy": policy},
            "containers": [{"image": "shop.test/base:1", "sh": "id -G; exec sleep 1000"}],
        });
        node.add_pod(name, spec);
        assert_eq!(node.wait_for_log(name, "main", "\n").trim(), want);
        let pod = node.wait_for_phase(name, "Running");
        assert_eq!(node.exec(name, "main", "id -G").success().trim(), want);
        let reported = container_status(&pod, "main")["user"]["linux"]["supplementalGroups"].as_array().unwrap();
        assert_eq!(reported.contains(&3456.into()), policy == "Merge", "{reported:?}");
    }
}
