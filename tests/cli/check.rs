//! `coracle check`.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

const POD: &str =
    "apiVersion: v1\nkind: Pod\nmetadata:\n  name: web\nspec:\n  containers:\n  - name: c\n    image: i:1\n";

/// The exit code, standard output and standard error.
fn check(dir: &Path, args: &[&str], input: &str) -> (i32, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_coracle"));
    command.arg("check").args(args).current_dir(dir);
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().expect("a child");
    child.stdin.take().expect("a pipe").write_all(input.as_bytes()).expect("room for the input");
    let done = child.wait_with_output().expect("an exit");
    let text = |bytes| String::from_utf8(bytes).expect("UTF-8");
    (done.status.code().expect("no signal"), text(done.stdout), text(done.stderr))
}

fn check_text(args: &[&str], input: &str) -> (i32, String, String) {
    check(Path::new("/"), &[args, &["-"]].concat(), input)
}

#[test]
fn prints_a_list_with_defaults() {
    let secret = "apiVersion: v1\nkind: Secret\nmetadata: {name: s}\nstringData: {k: hi}\n";
    let (code, out, errors) =
        check_text(&["-o", "json"], &format!("{POD}    resources: {{limits: {{cpu: 0.5}}}}\n---\n{secret}"));
    assert_eq!((code, errors.as_str()), (0, ""));
    let list: Value = serde_json::from_str(&out).unwrap();
    assert_eq!(list["kind"], "List");
    assert_eq!(list["items"][0]["spec"]["restartPolicy"], "Always");
    assert_eq!(list["items"][0]["spec"]["containers"][0]["resources"]["requests"], json!({"cpu": "500m"}));
    assert_eq!(list["items"][1]["data"], json!({"k": "aGk="}));
}

#[test]
fn reports_every_object_at_fault_with_its_line() {
    let text = format!("{POD}    imagePullPolicy: never\n---\n{POD}    comand: []\n---\n{POD}");
    let (code, out, errors) = check_text(&[], &text);
    assert_eq!((code, out.as_str()), (1, "1 valid object, 2 errors, 0 warnings\n"));
    assert!(errors.contains("<stdin>:9: Pod web: spec.containers[0].imagePullPolicy: Unsupported value"), "{errors}");
    assert!(errors.contains("<stdin>:19: spec.containers[0]: unknown field \"comand\". Did you mean"), "{errors}");
}

#[test]
fn what_only_coracle_lacks_is_a_warning() {
    for (text, want) in [
        (format!("{POD}  hostUsers: false\n"), "<stdin>:9: warning: Pod web: spec.hostUsers: "),
        (format!("{POD}  hostnameOverride: a\n"), ":9: warning: Pod web: spec.hostnameOverride: A cluster drops"),
        (format!("{POD}    restartPolicy: Always\n"), "only on an init container"),
        (format!("{POD}  hostnameOverride: a b\n"), "coracle would refuse this pod"),
        (
            "{apiVersion: rbac.authorization.k8s.io/v1, kind: Role, metadata: {name: r}}".into(),
            "does not apply this kind",
        ),
        ("{apiVersion: example.com/v1, kind: Widget, size: 1}".into(), "has not checked it"),
        ("{apiVersion: example.com/v1, kind: Job, spec: {parallelism: -1}}".into(), "has not checked it"),
        ("# nothing\n".into(), "no objects here"),
    ] {
        let (code, _, errors) = check_text(&[], &text);
        assert!(code == 0 && errors.contains(want), "{text}: {errors}");
    }
}

#[test]
fn other_kinds_have_their_fields_and_versions_checked() {
    for (text, want) in [
        ("{apiVersion: apps/v1, kind: Deployment, spec: {replica: 1}}", "Did you mean \"replicas\"?"),
        ("{apiVersion: batch/v1beta1, kind: CronJob}", "Use apiVersion batch/v1."),
        ("{apiVersion: networking.k8s.io/v1beta1, kind: Ingress}", "Use apiVersion networking.k8s.io/v1."),
    ] {
        let (code, _, errors) = check_text(&[], text);
        assert!(code == 1 && errors.contains(want), "{text}: {errors}");
    }
}

const CRON_JOB: &str = "apiVersion: batch/v1\nkind: CronJob\nmetadata: {name: a}\nspec:\n  schedule: '@daily'\n  \
    jobTemplate:\n    spec:\n      template:\n        spec:\n          restartPolicy: Never\n          \
    containers: [{name: c, image: i}]\n";

fn object(kind: &str, spec: &str) -> String {
    format!("{{apiVersion: v1, kind: {kind}, metadata: {{name: a}}, spec: {{{spec}}}}}")
}

#[test]
fn a_template_is_judged_and_reviewed_at_its_own_lines() {
    let (code, out, errors) = check_text(&["-o", "json"], CRON_JOB);
    assert_eq!((code, errors.as_str()), (0, ""));
    assert_eq!(serde_json::from_str::<Value>(&out).unwrap()["items"][0]["spec"]["concurrencyPolicy"], "Allow");
    for (field, want_code, want) in [
        ("dnsPolicy: Maybe", 1, ":12: CronJob a: spec.jobTemplate.spec.template.spec.dnsPolicy: Unsupported"),
        ("hostUsers: false", 0, ":12: warning: CronJob a: spec.jobTemplate.spec.template.spec.hostUsers: User"),
        ("hostnameOverride: a", 0, ":12: warning: CronJob a: spec.jobTemplate.spec.template.spec.hostnameOverride"),
    ] {
        let (code, _, errors) = check_text(&[], &format!("{CRON_JOB}          {field}\n"));
        assert!(code == want_code && errors.contains(want) && errors.lines().count() == 1, "{field}: {errors}");
    }
}

#[test]
fn what_a_standalone_node_lacks_is_one_warning() {
    let claim = "accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}";
    let volume = "accessModes: [ReadWriteOnce], capacity: {storage: 1Gi}";
    for (kind, spec, field) in [
        ("Service", "ports: [{port: 80}], type: LoadBalancer".into(), ""),
        ("Service", "clusterIP: None".into(), ""),
        ("Service", "ports: [{port: 80}], ipFamilies: [IPv6]".into(), "spec.ipFamilies"),
        ("Service", "ports: [{port: 80}], type: LoadBalancer, loadBalancerClass: a".into(), "spec.loadBalancerClass"),
        ("PersistentVolumeClaim", claim.into(), ""),
        ("PersistentVolumeClaim", format!("{claim}, volumeMode: Block"), "spec.volumeMode"),
        ("PersistentVolumeClaim", format!("{claim}, storageClassName: fast"), "spec.storageClassName"),
        ("PersistentVolume", format!("{volume}, hostPath: {{path: /a}}"), ""),
        ("PersistentVolume", format!("{volume}, nfs: {{server: a, path: /a}}"), "spec"),
    ] {
        let (code, _, errors) = check_text(&[], &object(kind, &spec));
        assert_eq!((code, errors.lines().count()), (0, usize::from(!field.is_empty())), "{spec}: {errors}");
        assert!(field.is_empty() || errors.contains(&format!("warning: {kind} a: {field}: ")), "{spec}: {errors}");
    }
}

#[test]
fn a_node_port_must_be_in_the_range() {
    let service = object("Service", "type: NodePort, ports: [{port: 80, nodePort: 8080}]");
    let (code, _, errors) = check_text(&[], &service);
    assert!(code == 1 && errors.contains("spec.ports[0].nodePort: Invalid value: 8080"), "{errors}");
    assert_eq!(check_text(&["--service-node-port-range", "8000-9000"], &service).0, 0);
}

#[test]
fn reads_a_folder_as_the_node_does() {
    let dir = tempfile::tempdir().unwrap();
    fs::create_dir(dir.path().join("below")).unwrap();
    fs::write(dir.path().join("web"), POD).unwrap();
    for name in [".hidden", "web.yaml~", "web.bak", "below/web.yaml"] {
        fs::write(dir.path().join(name), "[").unwrap();
    }
    assert_eq!(check(dir.path(), &["."], ""), (0, "1 valid object, 0 errors, 0 warnings\n".into(), String::new()));

    let (code, out, errors) = check(dir.path(), &["web.bak", "gone\x1b", "web"], "");
    assert_eq!((code, out.as_str()), (1, "1 valid object, 2 errors, 0 warnings\n"));
    assert!(errors.starts_with("web.bak:") && errors.contains("cannot read gone\\u{1b}"), "{errors}");
}

#[test]
fn misuse_points_to_the_help() {
    for args in [&[][..], &["-o", "yaml", "a"], &["--strict"]] {
        let (code, _, errors) = check(Path::new("/"), args, "");
        assert!(code == 1 && errors.contains("coracle check --help"), "{args:?}: {errors}");
    }
}

#[test]
fn a_repeated_key_is_a_warning() {
    let (code, out, errors) = check_text(&[], &format!("{POD}    image: i:2\n"));
    assert_eq!((code, out.as_str()), (0, "1 valid object, 0 errors, 1 warning\n"));
    assert!(errors.starts_with("<stdin>:9: warning: the key \"image\" is on lines 8 and 9"), "{errors}");
}

#[test]
fn files_that_would_fill_the_memory_are_refused_in_64_mib() {
    let dir = tempfile::tempdir().unwrap();
    for (start, piece, end) in [
        ("[[", "a,", ""),
        ("{a: [", "? ", ""),
        ("a: [", "a,", ""),
        ("", "- a: {b: [c]}\n", ""),
        ("{\"a\": [", "{\"b\":1},", "1]}"),
        ("%A", " a", ""),
    ] {
        let text = [start, &piece.repeat((1 << 20) / piece.len()), end].concat();
        fs::write(dir.path().join("big"), text).unwrap();
        let script = "ulimit -d 65536; exec \"$0\" check big";
        let mut command = Command::new("sh");
        let done = command.args(["-c", script, env!("CARGO_BIN_EXE_coracle")]).current_dir(&dir).output().unwrap();
        let errors = String::from_utf8_lossy(&done.stderr);
        assert!(done.status.code() == Some(1) && errors.contains("the limit of"), "{start}{piece}: {errors}");
    }
}
