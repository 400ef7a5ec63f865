//! The filters that `src/runtime/seccomp` generates, under the real kernel.

use serde_json::{Value, json};

use crate::harness::TestNode;
use crate::runtime::observe;

fn confined(profile: Value, add: &[&str], script: &str) -> Value {
    json!({"containers": [{"sh": script, "securityContext": {"seccompProfile": profile, "capabilities": {"add": add}}}]})
}

#[test]
fn the_default_profile_follows_capabilities() {
    let (node, script) = (TestNode::started(), "unshare -U true 2>/dev/null && echo allowed || echo denied");
    for (name, add, want) in [("plain", &[][..], "denied\n"), ("admin", &["SYS_ADMIN"], "allowed\n")] {
        assert_eq!(node.run_pod(name, confined(json!({"type": "RuntimeDefault"}), add, script)), want);
    }
}

#[test]
fn the_default_profile_denies_keyctl_and_sends_clone3_back_to_libc() {
    let node = TestNode::started();
    // With these arguments neither call does anything: unfiltered, both fail with an error of their own.
    let errno_of = |call| format!("perl -e 'syscall({call}, 9999, 0); print 0 + $!, qq(\\n)'");
    let script = [libc::SYS_keyctl, libc::SYS_clone3].map(errno_of).join("; ");
    let pod = |kind: &str| confined(json!({"type": kind}), &[], "");
    let filtered = observe(&node, "filtered", pod("RuntimeDefault"), &script);
    assert_eq!(filtered, format!("{}\n{}\n", libc::EPERM, libc::ENOSYS));
    assert!(observe(&node, "free", pod("Unconfined"), &script).ends_with(&format!("\n{}\n", libc::EINVAL)));
}

#[test]
fn a_localhost_profile_compares_arguments_and_a_bad_one_starts_nothing() {
    let node = TestNode::started();
    let rule = json!({"names": ["kill"], "action": "SCMP_ACT_ERRNO", "errnoRet": libc::EROFS, "args": [
        {"index": 1, "op": "SCMP_CMP_EQ", "value": libc::SIGCONT},
    ]});
    let folder = node.state_dir().join("seccomp");
    std::fs::create_dir_all(&folder).unwrap();
    for (name, field) in [("good", "syscalls"), ("bad", "syscals")] {
        std::fs::write(folder.join(name), json!({"defaultAction": "SCMP_ACT_ALLOW", field: [rule]}).to_string())
            .unwrap();
    }
    let script = "kill -0 1 && echo allowed; kill -CONT 1 2>&1; true";
    let pod = |name: &str| confined(json!({"type": "Localhost", "localhostProfile": name}), &[], script);
    let log = node.run_pod("good", pod("good"));
    assert!(log.starts_with("allowed\n") && log.contains("Read-only file system"), "{log}");
    node.add_pod("bad", pod("bad"));
    node.wait_for_event("Failed", "unknown field \"syscals\"");
    assert!(!node.logs("bad", "main").stdout.contains("allowed"));
}
