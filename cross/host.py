"""Running this machine's programs, and the cache that the image builder and the guest tests share."""

import fcntl
import hashlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
CACHE = Path(os.environ.get("CORACLE_CACHE") or USER_CACHE / "coracle").resolve()

os.environ["PATH"] += ":/usr/sbin:/sbin"


def run(*argv: object, cwd: Path | None = None, stdin: bytes = b"") -> bytes:
    try:
        done = subprocess.run([str(word) for word in argv], cwd=cwd, input=stdin, capture_output=True)
    except FileNotFoundError:
        sys.exit(f"{argv[0]} is not installed; docs/development.md lists the packages")
    if done.returncode:
        sys.exit(f"{' '.join(done.args)} failed:\n{done.stderr.decode(errors='replace')}")
    return done.stdout


def cached(name: str, recipe: object, fill: Callable[[Path], None]) -> Path:
    """A folder that `fill` has filled to the end, once for each `recipe`."""
    folder = CACHE / f"{name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:8]}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            print(f"making {folder}", file=sys.stderr)
            with tempfile.TemporaryDirectory(dir=CACHE) as work:
                draft = Path(work, "draft")
                draft.mkdir()
                fill(draft)
                draft.rename(folder)
    return folder
