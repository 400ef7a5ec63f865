"""Importing this first lets a program here use the modules of the image builder and of the lab."""

import os
import signal
import sys
from pathlib import Path

sys.path += [str(Path(__file__).resolve().parents[2] / folder) for folder in ("cross", "tests/lab")]
os.environ.setdefault("LAB", f"qemu-{os.getpid()}")
signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that guests and the lab are taken down
