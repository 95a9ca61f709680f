"""Connects to the Ray cluster that a sweep runs on."""

import logging
import os
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, redirect_stdout

from surg.errors import UserError
from surg.execution.head import running_head
from surg.execution.local import LOCAL_HEAD, LOOPBACK_ONLY, NO_DASHBOARD, LocalHead

CONNECT_TIMEOUT_SECONDS = 5

# The study and MLflow are the record, so turn off the logs and output of Tune and Train.
LEAN_TUNE_AND_TRAIN = {
    # A thread's call after the shutdown would otherwise start a Ray that is not quiet.
    "RAY_ENABLE_AUTO_CONNECT": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",
    "RAY_AIR_NEW_OUTPUT": "0",  # it prints on standard output even when told to be silent
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_CONTROLLER_STRUCTURED_LOGGING": "0",
    "RAY_TRAIN_ENABLE_WORKER_STRUCTURED_LOGGING": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",  # how soon a worker's end is noticed
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "15",  # the pool has just seen room for it
}


@contextmanager
def connected() -> Iterator[None]:
    """Connect to Ray for the length of the block.

    It uses RAY_ADDRESS if that is set, else the head of `surg cluster up`. Failing both, it starts
    a head that ends with the block.
    """
    os.environ.update(LEAN_TUNE_AND_TRAIN)  # Ray reads its variables when it is imported
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield
        return

    with ExitStack() as cleanup:
        address = os.environ.get("RAY_ADDRESS")
        if not address and (head := running_head()):
            os.environ.update(LOCAL_HEAD)
            address = head.address
        if address and address != "local":
            check_reachable(address)
            if address.startswith(("127.", "localhost")):
                os.environ.update(LOOPBACK_ONLY)
            _connect(address)
        else:
            own_head = cleanup.enter_context(
                closing(LocalHead(NO_DASHBOARD, "--include-log-monitor=false"))
            )
            import ray.train.torch  # these take as long as the head's start
            import ray.tune

            own_head.wait_until_started()
            _connect(own_head.address)
        import ray

        cleanup.callback(ray.shutdown)
        # Ray prints warnings on standard output, which would break --json.
        cleanup.enter_context(redirect_stdout(sys.stderr))
        yield


def _connect(address: str) -> None:
    import ray

    sigterm_handler = signal.getsignal(signal.SIGTERM)
    ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    # Ray's own handler would exit before the MLflow runs are closed.
    if signal.getsignal(signal.SIGTERM) is not sigterm_handler:
        signal.signal(signal.SIGTERM, sigterm_handler)
    for library in ("ray.tune", "ray.train", "ray.air"):
        logging.getLogger(library).setLevel(logging.CRITICAL)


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
