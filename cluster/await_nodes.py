#!/usr/bin/env python
"""Wait until the cluster at RAY_ADDRESS has COUNT nodes: `await_nodes.py COUNT`.

A sweep chooses the size of its workers when it starts, so all nodes must have joined by then.
"""

import os
import sys
import time
from collections.abc import Callable

from surg.errors import UserError
from surg.execution.cluster import check_reachable, connected

TIMEOUT_SECONDS = 300


def wait_until(condition: Callable[[], bool], failure: str) -> None:
    """Poll the condition until it holds, or exit with the failure's message."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"Error: {failure} in {TIMEOUT_SECONDS} s. Check the nodes' firewalls.")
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
        from surg.execution.nodes import live_nodes

        wait_until(lambda: len(live_nodes()) >= count, f"Fewer than {count} nodes joined")
