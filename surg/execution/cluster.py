"""Reaching the Ray cluster that a sweep runs on."""

import logging
import os
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

from surg.errors import UserError
from surg.execution.head import running_head
from surg.execution.local import LEAN_TUNE_AND_TRAIN, LOOPBACK_ONLY, start_local_head

CONNECT_SECONDS = 5


@contextmanager
def connected() -> Iterator[None]:
    """Use RAY_ADDRESS; else the head of `surg cluster up`; else a head that ends with us."""
    os.environ.update(LEAN_TUNE_AND_TRAIN)
    address = os.environ.get("RAY_ADDRESS")
    if not address and (head := running_head()):
        address = head.address
    if not address or address == "local" or address.startswith(("127.", "localhost")):
        os.environ.update(LOOPBACK_ONLY)  # Ray reads them when it is imported
    import ray

    if ray.is_initialized():
        yield
        return
    handler = signal.getsignal(signal.SIGTERM)
    if address and address != "local":
        check_reachable(address)
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    else:
        start_local_head(include_dashboard=False)
    if signal.getsignal(signal.SIGTERM) is not handler:
        signal.signal(signal.SIGTERM, handler)  # Ray's own would exit before we close the runs
    for library in ("ray.tune", "ray.train", "ray.air"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    with redirect_stdout(sys.stderr):  # where Ray prints its warnings, which would spoil --json
        try:
            yield
        finally:
            ray.shutdown()


def check_reachable(address: str) -> None:
    """Ray itself would retry for many minutes."""
    if address == "auto":
        return
    if "://" in address:
        raise UserError(
            f"RAY_ADDRESS is {address}, where a sweep's driver cannot run. Use `ray job submit` "
            "with a script from sweeps/, or unset RAY_ADDRESS to run here."
        )
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
    except (OSError, ValueError, OverflowError) as error:
        raise UserError(
            f"No Ray cluster answers at RAY_ADDRESS={address}. Start it, or unset RAY_ADDRESS."
        ) from error
