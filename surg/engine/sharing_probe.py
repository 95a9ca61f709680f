"""Checks from a worker that its node shares the driver's files, and shares them safely."""

import os
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from surg.engine.storage import VARIABLE, Storage, shared_storage
from surg.errors import UserError
from surg.home import state_folder, surg_home
from surg.home.claims import rely_on_drivers_claim
from surg.home.file_locks import HOW_TO_SHARE_SAFELY, create_locked, is_locked, mount_id

FOLDER = "probes"
OUTAGE_SECONDS = 60.0  # a worker that starts while the storage is down waits this long


@dataclass(frozen=True)
class SharingProbe:
    """Names a file that the driver has locked in its home, and written to any shared storage."""

    name: str  # relative to either
    driver_home: Path
    driver_mount: str

    def check(self) -> None:
        """Check this node. Call it in a worker that has adopted the driver's environment.

        Raises:
            UserError: The node does not see the shared storage or, without one, the driver's home.
                Or it uses the driver's home, and does not see the driver's file locks there.
        """
        node = f"The node {socket.gethostname()}"
        home = surg_home()
        probe_in_home = home / self.name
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

        if not shares_home:
            state_folder(FOLDER)  # claims the home, which this node may share with other workers
        elif mount_id(home) == self.driver_mount or is_locked(probe_in_home):
            rely_on_drivers_claim(home)
        else:
            raise UserError(
                f"{node} shares {self.driver_home} with the driver, but file locks there do not "
                f"work across machines. {HOW_TO_SHARE_SAFELY}"
            )

    def _is_in_storage(self) -> bool:
        deadline = time.monotonic() + OUTAGE_SECONDS
        while time.monotonic() < deadline:
            try:
                storage = shared_storage()
                return storage is not None and storage.exists(self.name)
            except (OSError, UserError):
                time.sleep(1)
        return False


@contextmanager
def sharing_probe() -> Iterator[SharingProbe]:
    """Yield a probe for the workers to check. The driver holds it for the whole sweep."""
    path = state_folder(FOLDER) / uuid.uuid4().hex
    probe = SharingProbe(f"{FOLDER}/{path.name}", surg_home(), mount_id(surg_home()))
    with ExitStack() as cleanup:
        cleanup.enter_context(create_locked(path))
        cleanup.callback(path.unlink, missing_ok=True)
        if storage := shared_storage():
            with storage.checking_settings():
                storage.write(probe.name, b"")
            cleanup.callback(_try_to_remove, storage, probe.name)
        yield probe


def _try_to_remove(storage: Storage, name: str) -> None:
    with suppress(OSError):  # if the storage has failed, the sweep's own error says more
        storage.remove(name)
