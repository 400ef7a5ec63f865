"""The cases in tests/fixtures/verdicts, and how to get the verdict of an API server or of `coracle check`."""

import base64
import difflib
import http.client
import json
import re
import ssl
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import yaml

from support import Doc, Peer

FIXTURES = Path(__file__).parent.parent / "fixtures"
FILES = sorted((FIXTURES / "verdicts").glob("*.txt"))
PLACES = yaml.load((FIXTURES / "verdicts/places.yaml").read_text(), yaml.CSafeLoader)
CLUSTER_WIDE = ("Namespace", "Node", "PersistentVolume")
SUBRESOURCES = {"then": "", "then-debug": "/ephemeralcontainers", "then-status": "/status"}

# The stored object, or the fields at fault, or None if the object cannot even be decoded.
Verdict = Doc | list[str] | None


def merged(whole: Doc, place: str, text: str) -> Doc:
    """The same as `merged` in src/model/validate/tests.rs."""

    def merge(target: Doc, fields: Doc) -> None:
        for key, value in fields.items():
            if isinstance(value, dict) and isinstance(target.get(key), dict):
                merge(target[key], value)
            else:
                target[key] = value

    while repeat := re.search(r"<([^<>]*)\*(\d+)>", text):
        text = text[: repeat.start()] + repeat[1] * int(repeat[2]) + text[repeat.end() :]
    target = result = json.loads(json.dumps(whole))
    for step in PLACES[place][0].split("/")[1:]:
        target = target[int(step) if step.isdigit() else step]
    merge(target, yaml.load(text, yaml.CSafeLoader))
    return dict(result)


def build(case: str) -> Doc:
    place, _, text = case.partition(" ")
    return merged(PLACES[place][1], place, text)


def pruned(value: Any, zeros: Sequence[object] = ()) -> Any:
    """Without the fields that are null, or any of `zeros`."""
    if isinstance(value, dict):
        return {key: pruned(item, zeros) for key, item in value.items() if item is not None and item not in zeros}
    return [pruned(item, zeros) for item in value] if isinstance(value, list) else value


def comparable(stored: Doc, manifest: Doc) -> Doc:
    """Without what a server generates or allocates."""
    uid = stored["metadata"].get("uid", "generated")
    stored, given = pruned(json.loads(json.dumps(stored).replace(uid, "generated"))), manifest.get("spec") or {}
    metadata, spec = stored["metadata"], stored.get("spec", {})
    for field in ("namespace", "uid", "creationTimestamp", "generation", "managedFields", "resourceVersion"):
        metadata.pop(field, None)
    stored.pop("status", None)
    if stored["kind"] in ("DaemonSet", "PersistentVolume", "PersistentVolumeClaim"):
        metadata.pop("annotations", None)
        metadata.pop("finalizers", None)
    if stored["kind"] == "Event":
        return dict(pruned(stored, [""]))
    if stored["kind"] == "Service":
        for field, cause in (("clusterIP",) * 2, ("clusterIPs", "clusterIP"), ("healthCheckNodePort",) * 2):
            if not given.get(cause):
                spec.pop(field, None)
        for port, asked in zip(spec.get("ports", []), given.get("ports") or [], strict=True):
            if not asked.get("nodePort"):
                port.pop("nodePort", None)
    return dict(stored)


class Server:
    """The API server that kubectl talks to. Objects go in the namespace `default`."""

    def __init__(self, peer: Peer) -> None:
        config = json.loads(peer.kubectl("config", "view", "--flatten", "--minify", "--output=json").stdout)
        cluster, user = config["clusters"][0]["cluster"], config["users"][0]["user"]
        tls = ssl.create_default_context(cadata=base64.b64decode(cluster["certificate-authority-data"]).decode())
        chain = peer.tmp / ".client.pem"
        chain.write_bytes(b"".join(base64.b64decode(user[f"client-{part}-data"]) for part in ("certificate", "key")))
        tls.load_cert_chain(chain)
        self.connection = http.client.HTTPSConnection(urlsplit(cluster["server"]).netloc, context=tls)

    def request(self, method: str, path: str, body: Doc | None = None) -> tuple[int, Doc]:
        self.connection.request(method, path, json.dumps(body) if body else None, {"Content-Type": "application/json"})
        reply = self.connection.getresponse()
        return reply.status, json.load(reply)

    def dry_run(self, method: str, path: str, manifest: Doc) -> Verdict:
        status, body = self.request(method, f"{path}?dryRun=All&fieldValidation=Strict", manifest)
        assert status in (200, 201, 400, 422), (manifest, body)
        if status == 422:
            return sorted({cause["field"] for cause in body["details"]["causes"]})
        return None if status == 400 else body

    def judge(self, manifest: Doc) -> Verdict:
        verdict = self.dry_run("POST", collection(manifest), manifest)
        return comparable(verdict, manifest) if isinstance(verdict, dict) else verdict

    def judge_case(self, case: str) -> Verdict:
        first, *update = re.split(r" (then\S*) ", case)
        manifest = build(first)
        if not update:
            return self.judge(manifest)
        path = f"{collection(manifest)}/{manifest['metadata']['name']}"
        status, stored = self.request("POST", collection(manifest), manifest)
        assert status == 201, (case, stored)
        # With no version, a write does not race with a controller's.
        del stored["metadata"]["resourceVersion"]
        if "status" in manifest:
            assert self.request("PUT", f"{path}/status", {**stored, "status": manifest["status"]})[0] == 200, case
        verdict = self.dry_run("PUT", path + SUBRESOURCES[update[0]], merged(stored, case.split()[0], update[1]))
        assert self.request("DELETE", f"{path}?gracePeriodSeconds=0&propagationPolicy=Background")[0] == 200, case
        return [] if isinstance(verdict, dict) else verdict


def collection(manifest: Doc) -> str:
    version, kind = manifest["apiVersion"], manifest["kind"]
    scope = "" if kind in CLUSTER_WIDE else "/namespaces/default"
    return f"/{'api' if version == 'v1' else 'apis'}/{version}{scope}/{kind.lower()}s"


def checked(peer: Peer, manifests: Sequence[Doc]) -> Iterator[Verdict]:
    """The verdicts of one run of `coracle check`."""
    for number, manifest in enumerate(manifests):
        (peer.tmp / f"{number:05}.json").write_text(json.dumps(manifest))
    done = peer.coracle("check", "-o", "json", peer.tmp, check=False)
    stored, errors = iter(json.loads(done.stdout)["items"]), dict[int, set[str]]()
    for number, field in re.findall(r"/(\d+)\.json:1: (?!warning)(?:[A-Z]\w+ .*?: (.*?): )?", done.stderr):
        errors.setdefault(int(number), set()).add(field)
    for number, manifest in enumerate(manifests):
        if number not in errors:
            yield comparable(next(stored), manifest)
        else:
            yield None if errors[number] == {""} else sorted(errors[number])


def recorded(files: Sequence[Path] = FILES) -> Iterator[tuple[str, Verdict]]:
    for path in files:
        lines = [line for line in path.read_text().splitlines() if line and not line.startswith("#")]
        yield from zip(lines[::2], map(json.loads, lines[1::2]), strict=True)


def record(judge: Callable[[str], Verdict]) -> None:
    for path in FILES:
        lines = []
        for line in path.read_text().splitlines():
            lines += [line] * (not line.startswith(" "))
            if line[:1].isalpha():
                verdict = judge(line)
                assert verdict is not None, f"the server cannot decode {line}"
                lines.append("    " + json.dumps(verdict, separators=(",", ":"), sort_keys=True))
        path.write_text("\n".join(lines) + "\n")


def assert_same(rows: Sequence[tuple[str, Verdict, Verdict]]) -> None:
    """Each row is what was tried, the right verdict, and the one under test."""
    report = []
    for what, *verdicts in rows:
        right, got = (json.dumps(one, indent=0, sort_keys=True).replace(",", "").split("\n") for one in verdicts)
        if right != got:
            changes = [line for line in difflib.ndiff(right, got) if line[0] in "+-"]
            report.append(f"{what:.300}\n    {' '.join(changes):.500}")
    assert not report, f"{len(report)} of {len(rows)} differ (- is right):\n" + "\n".join(report)
