//! `coracle mesos`: what is refused before anything is contacted.

use std::process::Command;

fn complaint(arguments: &str) -> String {
    let mut command = Command::new(env!("CARGO_BIN_EXE_coracle"));
    let done = command.arg("mesos").args(arguments.split(' ')).env_clear().output().expect("an exit");
    assert_eq!(done.status.code(), Some(1), "{arguments}");
    String::from_utf8(done.stderr).expect("UTF-8")
}

#[test]
fn a_wrong_command_line_is_named() {
    let scheduler = "scheduler --master http://127.0.0.1:1 --kubeconfig /missing --executor-kubeconfig /k";
    for (arguments, want) in [
        ("agent".into(), "neither scheduler nor executor"),
        ("scheduler".into(), "--master is needed. See `coracle mesos scheduler --help`."),
        (scheduler.into(), "there is no kubeconfig at /missing"),
        (format!("{scheduler} --master zk://z/mesos"), "--master: the URL is not of the form"),
        (format!("{scheduler} --executor-path coracle"), "must be absolute"),
        (format!("{scheduler} --executor-arg --max-pods=many"), "--executor-arg: --max-pods \"many\""),
        (format!("{scheduler} --executor-arg --manifest-url-header=Token:x"), "would see the header"),
        (format!("{scheduler} --executor-arg --config=/on/the/agents"), "there is no kubeconfig"),
        (format!("{scheduler} --idle-timeout 5"), "--idle-timeout: \"5\" is not a number followed by"),
        (format!("{scheduler} --default-cpu 0"), "above zero"),
        (format!("{scheduler} --secret-file /s"), "--principal is needed"),
        (format!("{scheduler} --static-pods /missing"), "cannot list /missing"),
        ("executor".into(), "--kubeconfig is needed"),
        ("executor --kubeconfig /k --once".into(), "an executor cannot take --once"),
        ("executor --kubeconfig /k".into(), "MESOS_FRAMEWORK_ID is not set"),
    ] {
        let said = complaint(&arguments);
        assert!(said.contains(want), "{arguments}: {said}");
    }
}
