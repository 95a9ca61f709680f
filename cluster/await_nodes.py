#!/usr/bin/env python
"""Wait until the cluster at RAY_ADDRESS has COUNT nodes: a sweep sizes itself when it starts."""

import os
import sys
import time
from collections.abc import Callable

from surg.errors import UserError
from surg.execution.cluster import check_reachable, connected

PATIENCE_SECONDS = 300


def wait_until(done: Callable[[], bool], complaint: str) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not done():
        if time.monotonic() > deadline:
            sys.exit(f"Error: {complaint} in {PATIENCE_SECONDS} s. Check the nodes' firewalls.")
        time.sleep(0.2)


def head_answers() -> bool:
    try:
        check_reachable(os.environ["RAY_ADDRESS"])
    except UserError:
        return False
    return True


if __name__ == "__main__":
    count = int(sys.argv[1])
    wait_until(head_answers, "Ray's head did not answer")
    with connected():
        import ray

        wait_until(
            lambda: sum(node["Alive"] for node in ray.nodes()) >= count,
            f"Fewer than {count} nodes joined",
        )
