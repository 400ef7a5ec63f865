"""Defaults and validation, against dry runs on the real API server."""

import copy
import os
from collections.abc import Iterator
from typing import Any

import yaml

import verdicts
from support import Doc, Peer
from verdicts import FIXTURES, Server, Verdict, assert_same, checked, pruned

# These add to an object, or refuse it, by what else the cluster holds.
PLUGINS = (
    "ServiceAccount,Priority,DefaultTolerationSeconds,RuntimeClass,PersistentVolumeClaimResize,"
    "StorageObjectInUseProtection,TaintNodesByCondition"
)
# These would change an object between its creation and its update.
CONTROLLERS = (
    "cronjob daemonset deployment endpoints endpointslice job node-ipam node-lifecycle persistentvolume-binder "
    "persistentvolume-protection persistentvolumeclaim-protection pod-garbage-collector replicaset"
)
LAB_ENV = {
    "LAB_APISERVER_FLAGS": f"--disable-admission-plugins={PLUGINS}",
    "LAB_KCM_FLAGS": "--controllers=" + ",".join(f"-{name}-controller" for name in CONTROLLERS.split()),
}
SPOILERS: dict[type, list[Any]] = {
    str: [None, "", "A b", "a.b", "../a", "/a", "a-", "a" * 300],
    int: [None, 0, -1, 70000, 2**31, "a"],
    bool: [None, True, False],
    list: [None, [None]],
    dict: [None, {}],
}


def test_recorded_verdicts(peer: Peer) -> None:
    server = Server(peer)
    if os.environ.get("RECORD_VERDICTS"):
        verdicts.record(server.judge_case)
    else:
        assert_same([(case, server.judge_case(case), verdict) for case, verdict in verdicts.recorded()])


def ungenerated(value: Any) -> Any:
    """Without a Job's generated labels and selector, which need the uid that only a server gives."""
    if not isinstance(value, dict):
        return value
    kept = {key: ungenerated(item) for key, item in value.items() if not key.endswith(("controller-uid", "job-name"))}
    return {key: item for key, item in kept.items() if item or key not in ("labels", "matchLabels", "selector")}


def test_check_gives_the_verdicts(peer: Peer) -> None:
    cases = [(case, verdict) for case, verdict in verdicts.recorded() if " then" not in case]
    ours = checked(peer, [verdicts.build(case) for case, _ in cases])
    pairs = zip(cases, ours, strict=True)
    assert_same([(case, ungenerated(verdict), ungenerated(got)) for (case, verdict), got in pairs])


def spoiled(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Copies of a map or list, each with one value below it replaced, and what was done."""
    for key, child in value.items() if isinstance(value, dict) else enumerate(value):
        here = f"{path}/{key}"
        changes = [(f"{here} = {bad!r:.20}", bad) for bad in SPOILERS[type(child)]]
        changes += [(f"{here} doubled", child * 2)] if isinstance(child, list) else []
        changes += spoiled(child, here) if isinstance(child, (dict, list)) else []
        for what, changed in changes if key not in ("apiVersion", "kind") or "/" in path else []:
            whole = copy.copy(value)
            whole[key] = changed
            yield what, whole


def compare_spoiled(peer: Peer, fixture: str) -> None:
    server, cases = Server(peer), list[tuple[str, Doc]]()
    for valid in yaml.safe_load_all((FIXTURES / fixture).read_text()):
        assert isinstance(server.judge(valid), dict), (valid, server.judge(valid))
        cases += spoiled(valid, valid["metadata"]["name"])
    assert len(cases) > 1500
    rows = list[tuple[str, Verdict, Verdict]]()
    for (what, manifest), ours in zip(cases, checked(peer, [manifest for _, manifest in cases]), strict=True):
        if what == "job/spec/completions = None":
            continue  # API server 1.34 panics on a successPolicy without completions.
        theirs = server.judge(manifest)
        # Go writes out some fields that were never given, with their zero values.
        rows.append((what, ungenerated(pruned(theirs, ("", 0))), ungenerated(pruned(ours, ("", 0)))))
    assert_same(rows)


def test_every_field_spoiled(peer: Peer) -> None:
    compare_spoiled(peer, "every-field.yaml")


def test_every_kind_spoiled(peer: Peer) -> None:
    compare_spoiled(peer, "every-kind.yaml")
