"""Exclusive leases on shared storage, which has no locks.

Each contender writes a file and then looks for others: two can both withdraw, but never both go
ahead. The holder renews its file by copying a hidden token over it. Whoever takes an expired lease
removes that token, so the old holder can tell. Ages come from the storage's own clock.
"""

import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from surg.engine.storage import Storage
from surg.errors import BusyError

LEASE_SECONDS = 20.0
RENEWALS_PER_LEASE = 5


class LeaseLostError(TimeoutError):
    """A lease expired, and another process took it. Trying again is safe."""


class Lease:
    """One attempt to hold the lease of this name."""

    def __init__(self, storage: Storage, name: str) -> None:
        self._storage = storage
        self._name = name
        self._folder = f"leases/{name}"
        self._id = uuid.uuid4().hex

    def _file(self, holder: str) -> str:
        return f"{self._folder}/{holder}"

    def _token(self, holder: str) -> str:
        return f"{self._folder}/.{holder}"

    @contextmanager
    def hold(self) -> Iterator[None]:
        """Hold the lease, which a thread renews. Raise BusyError if it is taken."""
        self._storage.write(self._token(self._id), b"")
        released = threading.Event()
        renewer = threading.Thread(target=self._renew_until, args=[released], daemon=True)
        renewer.start()
        try:
            self._renew()
            self._remove_expired_holders()
            yield
        finally:
            released.set()
            renewer.join()
            self._storage.remove(self._file(self._id))
            self._storage.remove(self._token(self._id))

    def confirm(self) -> None:
        """Renew the lease now. Raise LeaseLostError if another process has taken it meanwhile."""
        try:
            self._renew()
        except OSError:
            self._check_token()
            raise
        self._check_token()

    def _check_token(self) -> None:
        if not self._storage.exists(self._token(self._id)):
            raise LeaseLostError(
                f"The lease on the stage {self._name} was not renewed for {LEASE_SECONDS:.0f} s, "
                "and another process took it."
            )

    def _renew(self) -> None:
        # A write would queue behind large transfers, on pyarrow's I/O threads. A copy does not.
        self._storage.copy(self._token(self._id), self._file(self._id))

    def _renew_until(self, released: threading.Event) -> None:
        while not released.wait(LEASE_SECONDS / RENEWALS_PER_LEASE):
            with suppress(OSError):  # the next renewal may get through
                self._renew()

    def _remove_expired_holders(self) -> None:
        expired = self._expired_holders()
        if not expired:
            return
        for holder in expired:
            self._storage.remove(self._token(holder))
        self._expired_holders()  # one may have confirmed its lease just before it lost its token
        for holder in expired:
            self._storage.remove(self._file(holder))

    def _expired_holders(self) -> list[str]:
        """Return the ids of all other holders. Raise BusyError unless they have all expired."""
        renewed_at = {info.base_name: info.mtime for info in self._storage.list(self._folder)}
        now = renewed_at.pop(self._id, None)
        if now is None:  # this process stalled, and another has removed its file
            raise BusyError(self._name)
        expiry = now - timedelta(seconds=LEASE_SECONDS)
        if any(time > expiry for time in renewed_at.values()):
            raise BusyError(self._name)
        return list(renewed_at)
