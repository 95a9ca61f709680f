"""Connects to the Ray cluster that a sweep runs on."""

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

CONNECT_TIMEOUT_SECONDS = 5


@contextmanager
def connected() -> Iterator[None]:
    """Connect to Ray for the length of the block.

    It uses RAY_ADDRESS if that is set, else the head of `surg cluster up`. Failing both, it starts
    a head that ends with the block.
    """
    os.environ.update(LEAN_TUNE_AND_TRAIN)
    address = os.environ.get("RAY_ADDRESS")
    if not address and (head := running_head()):
        address = head.address
    if not address or address == "local" or address.startswith(("127.", "localhost")):
        os.environ.update(LOOPBACK_ONLY)  # Ray reads these when it is imported
    import ray

    if ray.is_initialized():
        yield
        return
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    if address and address != "local":
        check_reachable(address)
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    else:
        start_local_head(include_dashboard=False)
    # Ray's own handler would exit before the MLflow runs are closed.
    if signal.getsignal(signal.SIGTERM) is not sigterm_handler:
        signal.signal(signal.SIGTERM, sigterm_handler)
    for library in ("ray.tune", "ray.train", "ray.air"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    with redirect_stdout(sys.stderr):  # Ray prints warnings on stdout, which would break --json
        try:
            yield
        finally:
            ray.shutdown()


def check_reachable(address: str) -> None:
    """Raise UserError unless the address accepts connections. Ray would retry for many minutes."""
    if address == "auto":
        return
    if "://" in address:
        raise UserError(
            f"RAY_ADDRESS is {address}, where a sweep's driver cannot run. Use `ray job submit` "
            "with a script from sweeps/, or unset RAY_ADDRESS to run here."
        )
    host, _, port = address.rpartition(":")
    try:
        endpoint = (host.strip("[]"), int(port))
        socket.create_connection(endpoint, CONNECT_TIMEOUT_SECONDS).close()
    except (OSError, ValueError, OverflowError) as error:
        raise UserError(
            f"No Ray cluster answers at RAY_ADDRESS={address}. Start it, or unset RAY_ADDRESS."
        ) from error
