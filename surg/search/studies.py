"""Where studies live: a journal under SURG_HOME, or the PostgreSQL database in SURG_STUDY_URL."""

import _thread
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from optuna.storages import BaseStorage
from optuna.storages.journal import JournalFileBackend, JournalStorage

from surg.digests import derive_seed
from surg.errors import BusyError, UserError
from surg.extras import require_extra
from surg.home import state_folder
from surg.redact import cause_of, without_credentials

VARIABLE = "SURG_STUDY_URL"
JOURNAL = "study.journal"
SECONDS_BETWEEN_CHECKS = 0.5
MOST_REFUSALS = 3
# So that the server notices a driver whose machine has vanished, and frees its lock.
KEEPALIVE = "-c tcp_keepalives_idle=30 -c tcp_keepalives_interval=10 -c tcp_keepalives_count=3"


def studies() -> "Journals | Database":
    return _database(url) if (url := os.environ.get(VARIABLE)) else Journals()


class _Journal(JournalFileBackend):
    """Optuna's own lock outlives a killed writer, and a line cut short spoils all later ones."""

    def __init__(self, path: Path) -> None:
        self._path, self._file_lock = path, FileLock(path.with_suffix(".lock"))
        super().__init__(str(path), self._file_lock)  # type: ignore[arg-type]

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        with self._file_lock, self._path.open("rb+") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
            if file.read(1) not in (b"", b"\n"):
                file.truncate(self._path.read_bytes().rfind(b"\n") + 1)
            super().append_logs(logs)


class Journals:
    """A journal writes a trial in a millisecond; SQLite takes longer than a fusion trial."""

    def names(self) -> list[str]:
        return sorted(path.parent.name for path in state_folder("sweeps").glob("*/dataset"))

    def open(self, name: str) -> BaseStorage:
        return JournalStorage(_Journal(state_folder("sweeps") / name / JOURNAL))

    @contextmanager
    def lock(self, name: str, seconds: float) -> Iterator[None]:
        """Held by a sweep's driver, until it ends or dies."""
        lock = FileLock(state_folder("sweeps") / name / "driver.lock")
        try:
            lock.acquire(timeout=seconds)
        except Timeout:
            raise BusyError(name) from None
        try:
            yield
        finally:
            lock.release()


@lru_cache(maxsize=2)
def _database(url: str) -> "Database":
    return Database(url)


class Database:
    def __init__(self, url: str) -> None:
        import sqlalchemy
        from optuna.storages import RDBStorage

        if not url.startswith("postgresql"):
            raise UserError(f"{VARIABLE} must start with postgresql://. Unset it to use SURG_HOME.")
        require_extra("cluster", VARIABLE, "psycopg")
        url = url.replace("postgresql://", "postgresql+psycopg://", 1)
        options = {"connect_args": {"connect_timeout": 10, "options": KEEPALIVE}}
        try:
            self._engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool, **options)
            with self.lock(" tables", seconds=60):  # two first users would race to create them
                self._storage = RDBStorage(url, engine_kwargs=options | {"pool_pre_ping": True})
        except ImportError:  # psycopg is there, but finds no PostgreSQL client library
            raise UserError(f"{VARIABLE} needs libpq. Run: pip install 'psycopg[binary]'") from None
        except (sqlalchemy.exc.SQLAlchemyError, ValueError) as error:
            shown = without_credentials(url)
            raise UserError(f"Cannot use {VARIABLE}={shown}: {cause_of(error)}") from None

    def names(self) -> list[str]:
        found = self._storage.get_all_studies()
        return sorted(study.study_name for study in found if "definitions" in study.user_attrs)

    def open(self, name: str) -> BaseStorage:
        return self._storage

    @contextmanager
    def lock(self, name: str, seconds: float) -> Iterator[None]:
        """An advisory lock, which the server frees when its connection ends."""
        held, deadline = _AdvisoryLock(self._engine, name), time.monotonic() + seconds
        while not held.take():
            if time.monotonic() >= deadline:
                raise BusyError(name)
            time.sleep(0.05)
        released = threading.Event()
        keeper = threading.Thread(target=held.keep, args=[released], daemon=True)
        keeper.start()
        try:
            yield
        finally:
            released.set()
            keeper.join()
            held.drop()


class _AdvisoryLock:
    def __init__(self, engine: Any, name: str) -> None:
        self._engine, self._name = engine, name
        self._connection: Any = None

    def take(self) -> bool:
        """Taking it again on the same connection shows that both are still there."""
        from sqlalchemy import func, select

        if self._connection is None:
            self._connection = self._engine.connect().execution_options(
                isolation_level="AUTOCOMMIT"
            )
        attempt = select(func.pg_try_advisory_lock(derive_seed("surg", self._name)))
        if not (taken := bool(self._connection.scalar(attempt))):
            self.drop()
        return taken

    def drop(self) -> None:
        from sqlalchemy import exc, func, select

        connection, self._connection = self._connection, None
        if connection is not None:
            with suppress(exc.SQLAlchemyError), connection:
                connection.scalar(select(func.pg_advisory_unlock_all()))

    def keep(self, released: threading.Event) -> None:
        """A restart of the server frees the lock. Take it back, or yield to whoever was first."""
        from sqlalchemy.exc import SQLAlchemyError

        refusals = 0  # `surg status` holds it for an instant
        while refusals < MOST_REFUSALS and not released.wait(SECONDS_BETWEEN_CHECKS):
            try:
                refusals = 0 if self.take() else refusals + 1
            except SQLAlchemyError:
                self.drop()
        if refusals >= MOST_REFUSALS:
            print(f"Another driver has taken over the sweep '{self._name}'.", file=sys.stderr)
            _thread.interrupt_main()
