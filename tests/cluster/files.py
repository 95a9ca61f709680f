"""Helpers for the tests of the files in cluster/."""

import yaml

from surg.execution.local import LOOPBACK_ONLY
from surg.quiet import QUIET_ENVIRONMENT
from tests.support import ROOT

CLUSTER = ROOT / "cluster"
QUIET = QUIET_ENVIRONMENT | {"AWS_EC2_METADATA_DISABLED": "true"}


def yaml_documents(name):
    return list(yaml.safe_load_all((CLUSTER / name).read_text()))


def assert_no_telemetry(variables):
    """Check that these variables turn telemetry off, and let nodes reach one another."""
    assert {name: variables.get(name) for name in QUIET} == QUIET
    assert not LOOPBACK_ONLY.keys() & variables.keys(), "these would confine each node to loopback"


def write_fake_program(folder, name, script):
    """Write a shell script that takes the place of the program `name`."""
    path = folder / name
    path.write_text(f"#!/usr/bin/env bash\n{script}\n")
    path.chmod(0o755)


def read_environment(path):
    """Parse the output of `env -0`."""
    return dict(line.split("=", 1) for line in path.read_text().split("\0") if line)
