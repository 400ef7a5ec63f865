"""Defaults and validation, against dry runs on the real API server."""

import copy
import difflib
import http.client
import json
import os
import re
import ssl
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from support import PKI, Doc, Peer

# These add to a pod, or refuse it, by what else the cluster holds.
LAB_ENV = {
    "LAB_APISERVER_FLAGS": "--disable-admission-plugins=ServiceAccount,Priority,DefaultTolerationSeconds,RuntimeClass"
}
FIXTURES = Path(__file__).parent.parent / "fixtures"
SPOILERS: dict[type, list[Any]] = {
    str: [None, "", "A b", "a.b", "../a", "/a", "a-", "a" * 300],
    int: [None, 0, -1, 70000, 2**31, "a"],
    bool: [None, True, False],
    list: [None, [None]],
    dict: [None, {}],
}


class Server:
    def __init__(self, namespace: str) -> None:
        tls = ssl.create_default_context(cafile=PKI / "ca.crt")
        tls.load_cert_chain(PKI / "admin.crt", PKI / "admin.key")
        self.connection = http.client.HTTPSConnection("127.0.0.1", 6443, context=tls)
        self.namespace = namespace

    def judge(self, manifest: Doc) -> Doc | list[str] | None:
        """The stored object, or the fields at fault, or None if it cannot even be decoded."""
        plural = manifest["kind"].lower() + "s"
        path = f"/api/v1/namespaces/{self.namespace}/{plural}?dryRun=All&fieldValidation=Strict"
        self.connection.request("POST", path, json.dumps(manifest), {"Content-Type": "application/json"})
        reply = self.connection.getresponse()
        body = json.load(reply)
        assert reply.status in (201, 400, 422), (manifest, body)
        if reply.status != 201:
            return sorted({cause["field"] for cause in body["details"]["causes"]}) if reply.status == 422 else None
        for field in ("namespace", "uid", "creationTimestamp", "generation", "managedFields"):
            body["metadata"].pop(field, None)
        body.pop("status", None)
        return dict(body)


def build(case: str) -> Doc:
    """The same as `build` in src/model/validate/tests.rs."""
    while repeat := re.search(r"<([^<>]*)\*(\d+)>", case):
        case = case[: repeat.start()] + repeat[1] * int(repeat[2]) + case[repeat.end() :]
    place, _, text = case.partition(" ")
    fields = yaml.load(text, yaml.CSafeLoader)
    if place in ("ConfigMap", "Secret"):
        return {"apiVersion": "v1", "kind": place, "metadata": {"name": "p"}, **fields}
    container: Doc = {"name": "c", "image": "i"}
    spec: Doc = {"containers": [container]}
    pod: Doc = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, "spec": spec}
    if place == "init":
        spec["initContainers"] = [{"name": "d", "image": "i", **fields}]
    elif place == "volume":
        spec["volumes"] = [{"name": "v", **fields}]
    elif place == "mount":
        spec["volumes"], container["volumeMounts"] = [{"name": "v"}], [{"name": "v", "mountPath": "/a", **fields}]
    else:
        {"pod": pod, "metadata": pod["metadata"], "spec": spec, "container": container}[place].update(fields)
    return pod


def test_recorded_verdicts(peer: Peer) -> None:
    server, path = Server(peer.namespace), FIXTURES / "validation.txt"
    recorded, lines = path.read_text().splitlines(), []
    for line in recorded:
        if not line.startswith(" "):
            lines.append(line)
        if line[:1].isalpha():
            verdict = server.judge(build(line))
            assert verdict is not None, f"the server cannot decode {line}"
            lines.append("    " + json.dumps(verdict, separators=(",", ":"), sort_keys=True))
    if os.environ.get("RECORD_VERDICTS"):
        path.write_text("\n".join(lines) + "\n")
    else:
        assert lines == recorded, "\n".join(difflib.unified_diff(recorded, lines, "recorded", "server", n=1))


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


def without_zeros(value: Any) -> Any:
    """Go writes out some fields that were never given, with their zero values."""
    if isinstance(value, dict):
        return {key: without_zeros(item) for key, item in value.items() if item is not None and item not in ("", 0)}
    return [without_zeros(item) for item in value] if isinstance(value, list) else value


def test_every_field_spoiled(peer: Peer) -> None:
    server, cases, differences = Server(peer.namespace), list[tuple[str, Doc]](), list[str]()
    for pod in yaml.safe_load_all((FIXTURES / "every-field.yaml").read_text()):
        assert isinstance(server.judge(pod), dict), server.judge(pod)
        cases += spoiled(pod, pod["metadata"]["name"])
    for number, (_, pod) in enumerate(cases):
        (peer.tmp / f"{number:05}.json").write_text(json.dumps(pod))
    done = peer.coracle("check", "-o", "json", peer.tmp, check=False)
    stored, errors = iter(json.loads(done.stdout)["items"]), dict[int, set[str]]()
    for number, field in re.findall(r"/(\d+)\.json:1: (?!warning)(?:Pod .*?: (.*?): )?", done.stderr):
        errors.setdefault(int(number), set()).add(field)
    for number, (what, pod) in enumerate(cases):
        ours = None if errors.get(number) == {""} else sorted(errors[number]) if number in errors else next(stored)
        theirs = server.judge(pod)
        if without_zeros(ours) != without_zeros(theirs):
            differences.append(f"{what}\n  coracle: {ours}\n  server:  {theirs}")
    assert len(cases) > 2000 and not differences, f"{len(differences)} of {len(cases)}:\n" + "\n".join(differences)
