//! The limits. tests/peer/test_store.py compares what patches make with Kubernetes.

use serde_json::json;

use super::*;

#[test]
fn a_json_patch_can_neither_explode_nor_nest_without_end() {
    let apply = |operation: Value, times| {
        PatchType::Json.apply(&mut json!({"a": {"b": ["text"]}}), &vec![operation; times].into()).unwrap_err()
    };
    assert!(apply(json!({"op": "copy", "from": "/a/b", "path": "/a/b/-"}), 90).message.contains("4 MiB"));
    assert!(apply(json!({"op": "copy", "from": "/a", "path": "/a/b"}), 200).message.contains("nested"));
    assert_eq!(apply(json!({"op": "test", "path": "/c"}), 10_001).code, 413);
}

#[test]
fn a_short_patch_cannot_ask_for_endless_work() {
    let rotations = vec![json!({"op": "move", "from": "/a/0", "path": "/a/-"}); 10_000].into();
    let failure = PatchType::Json.apply(&mut json!({"a": vec![0; 20_000]}), &rotations).unwrap_err();
    assert!(failure.message.contains("4 MiB"), "{failure}");

    let mut pod = json!({"apiVersion": "v1", "kind": "Pod", "spec": {"containers": [{"name": "c", "args": ["a"]}]}});
    let reorder =
        |times| json!({"spec": {"containers": vec![json!({"name": "c", "$setElementOrder/args": []}); times]}});
    assert_eq!(strategic(&mut pod, &reorder(16)), Ok(()));
    assert!(strategic(&mut pod, &reorder(17)).unwrap_err().message.contains("more than 16 times"));
}

#[test]
fn a_merge_patch_has_a_depth_limit() {
    let deep = (0..=MAX_DEPTH).fold(json!(1), |inner, _| json!({ "a": inner }));
    for kind in [PatchType::Merge, PatchType::Strategic] {
        assert_eq!(kind.apply(&mut json!({}), &deep).unwrap_err().code, 400);
        assert_eq!(kind.apply(&mut json!({}), &deep["a"]), Ok(()));
    }
}

#[test]
fn server_side_apply_is_refused_with_the_remedy() {
    let failure = PatchType::from_content_type("application/apply-patch+yaml").unwrap_err();
    assert!(failure.code == 415 && failure.message.contains("without --server-side"));
    assert_eq!(PatchType::from_content_type("application/merge-patch+json; charset=utf-8"), Ok(PatchType::Merge));
}
