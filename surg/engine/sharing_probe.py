"""Checks from a worker that its node shares the driver's files, and shares them safely."""

import os
import socket
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from surg.engine.storage import VARIABLE, Storage, shared_storage
from surg.errors import UserError
from surg.home import state_folder, surg_home

FOLDER = "probes"


@dataclass(frozen=True)
class SharingProbe:
    """Names a file that the driver has locked in its home, and written to any shared storage."""

    name: str  # relative to either
    driver_home: Path

    def check(self) -> None:
        """Check this node. Call it in a worker that has adopted the driver's environment.

        Raises:
            UserError: The node does not see the shared storage or, without one, the driver's home.
                Or it uses the driver's home, and does not see the driver's file locks there.
        """
        node = f"The node {socket.gethostname()}"
        probe_in_home = surg_home() / self.name
        shares_home = probe_in_home.exists()
        if os.environ.get(VARIABLE):
            if not self._is_in_storage():
                raise UserError(
                    f"{node} cannot read {VARIABLE}. Check its mount or credentials there."
                )
        elif not shares_home:
            raise UserError(
                f"{node} does not see {self.driver_home}. "
                f"Set {VARIABLE} to a folder or bucket that all share."
            )
        if shares_home and not _is_locked(probe_in_home):
            raise UserError(
                f"{node} shares {self.driver_home} with the driver, but file locks there do not "
                f"work across machines. Set {VARIABLE} to a folder or bucket that all share, and "
                "give each node its own SURG_HOME."
            )

    def _is_in_storage(self) -> bool:
        with suppress(OSError, UserError):
            storage = shared_storage()
            return storage is not None and storage.exists(self.name)
        return False


def _is_locked(path: Path) -> bool:
    try:
        with FileLock(path, blocking=False):
            return False
    except Timeout:
        return True


@contextmanager
def sharing_probe() -> Iterator[SharingProbe]:
    """Yield a probe for the workers to check. The driver holds it for the whole sweep."""
    path = state_folder(FOLDER) / uuid.uuid4().hex
    probe = SharingProbe(f"{FOLDER}/{path.name}", surg_home())
    with ExitStack() as cleanup:
        cleanup.enter_context(FileLock(path))
        cleanup.callback(path.unlink, missing_ok=True)
        if storage := shared_storage():
            with storage.checking_settings():
                storage.write(probe.name, b"")
            cleanup.callback(_try_to_remove, storage, probe.name)
        yield probe


def _try_to_remove(storage: Storage, name: str) -> None:
    with suppress(OSError):  # if the storage has failed, the sweep's own error says more
        storage.remove(name)
