"""Helpers for tests of commands: a recipe that runs in seconds, and the real CLI."""

import json
import os
import subprocess
import sys
from pathlib import Path

from surg.data.phantom import make_phantom

ROOT = Path(__file__).parents[1]
TOOLS = Path(sys.executable).parent

TINY = {
    "data.size": [32, 64],
    "data.task": "5-1",
    "model.backbone": "test_resnet",
    "model.weights": "random",
    "model.channels": 8,
    "base.max_updates": 30,
    "incremental.max_updates": 4,
    "inpaint.count": 4,
    "blend.samples": 16,
    "rebalance.max_updates": 10,
}
TINY_OPTIONS = ["--data", "tiny", "--preset", "demo"] + [
    part for key, value in TINY.items() for part in ("--set", f"{key}={value}")
]


def make_tiny(name="tiny", seed=0):
    return make_phantom(name, {"train": 6, "val": 6, "test": 2}, seed)


def write_entry_points(site, package, entry_points):
    """Write the metadata by which a package in the folder `site` counts as installed."""
    metadata = Path(site, f"{package}-1.dist-info")
    metadata.mkdir(parents=True, exist_ok=True)
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(entry_points)
    (metadata / "RECORD").write_text(f"{package}.py,,\n")


def environment(**changes):
    path = f"{TOOLS}{os.pathsep}{os.environ['PATH']}"
    return os.environ | {"PATH": path} | {name: str(value) for name, value in changes.items()}


def command(*words, status=0, cwd=ROOT, **changes):
    """Run a program as a user would, and check its exit status."""
    done = subprocess.run(
        list(map(str, words)), capture_output=True, text=True, cwd=cwd, env=environment(**changes)
    )
    assert done.returncode == status, f"{done.stdout}\n{done.stderr}"
    return done


def surg(*words, **options):
    return command("surg", *words, **options)


def surg_json(*words, **options):
    return json.loads(surg(*words, "--json", **options).stdout)
