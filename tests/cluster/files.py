"""What the tests of cluster/ share."""

import yaml

from surg.execution.local import LOOPBACK_ONLY
from surg.quiet import QUIET_ENVIRONMENT
from tests.support import ROOT

CLUSTER = ROOT / "cluster"
QUIET = QUIET_ENVIRONMENT | {"AWS_EC2_METADATA_DISABLED": "true"}


def documents(name):
    return list(yaml.safe_load_all((CLUSTER / name).read_text()))


def assert_quiet(variables):
    assert {name: variables.get(name) for name in QUIET} == QUIET
    assert not LOOPBACK_ONLY.keys() & variables.keys(), "these would cut the nodes apart"


def stand_in(folder, name, script):
    (path := folder / name).write_text(f"#!/usr/bin/env bash\n{script}\n")
    path.chmod(0o755)


def read_environment(path):
    """What `env -0` wrote."""
    return dict(line.split("=", 1) for line in path.read_text().split("\0") if line)
