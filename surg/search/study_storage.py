"""Stores and locks Optuna studies: in journal files, or in the database at SURG_STUDY_URL."""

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
JOURNAL_FILE = "study.journal"
LOCK_CHECK_SECONDS = 0.5
MAX_LOCK_REFUSALS = 3  # in a row; one is not enough, since `surg status` takes the lock briefly
# So that the server notices a driver whose machine has vanished, and frees its lock.
KEEPALIVE = "-c tcp_keepalives_idle=30 -c tcp_keepalives_interval=10 -c tcp_keepalives_count=3"


def studies() -> "JournalStudies | PostgresStudies":
    """Return the store that holds the studies of all sweeps."""
    url = os.environ.get(VARIABLE)
    return _connect(url) if url else JournalStudies()


class _CrashSafeJournal(JournalFileBackend):
    """An Optuna journal file that survives a killed writer.

    Optuna's own lock would stay held, and a half-written line would corrupt all later ones.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file_lock = FileLock(path.with_suffix(".lock"))
        super().__init__(str(path), self._file_lock)  # type: ignore[arg-type]

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        with self._file_lock, self._path.open("rb+") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - 1, 0))
            if file.read(1) not in (b"", b"\n"):
                end_of_complete_lines = self._path.read_bytes().rfind(b"\n") + 1
                file.truncate(end_of_complete_lines)
            super().append_logs(logs)


class JournalStudies:
    """A journal file for each sweep, under SURG_HOME.

    A journal writes a trial in a millisecond, whereas SQLite takes longer than a fusion trial.
    """

    def names(self) -> list[str]:
        return sorted(path.parent.name for path in state_folder("sweeps").glob("*/dataset"))

    def open(self, name: str) -> BaseStorage:
        return JournalStorage(_CrashSafeJournal(state_folder("sweeps") / name / JOURNAL_FILE))

    @contextmanager
    def lock(self, name: str, seconds: float) -> Iterator[None]:
        """Hold a sweep's driver lock, or raise BusyError after `seconds`. A kill frees it."""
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
def _connect(url: str) -> "PostgresStudies":
    return PostgresStudies(url)


class PostgresStudies:
    """One PostgreSQL database for all sweeps."""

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
        stored = self._storage.get_all_studies()
        return sorted(study.study_name for study in stored if "definitions" in study.user_attrs)

    def open(self, name: str) -> BaseStorage:
        return self._storage

    @contextmanager
    def lock(self, name: str, seconds: float) -> Iterator[None]:
        """Hold a sweep's driver lock, or raise BusyError after `seconds`."""
        lock = _AdvisoryLock(self._engine, name)
        deadline = time.monotonic() + seconds
        while not lock.try_acquire():
            if time.monotonic() >= deadline:
                raise BusyError(name)
            time.sleep(0.05)
        released = threading.Event()
        watcher = threading.Thread(target=lock.hold_until, args=[released], daemon=True)
        watcher.start()
        try:
            yield
        finally:
            released.set()
            watcher.join()
            lock.release()


class _AdvisoryLock:
    """A PostgreSQL advisory lock, which the server frees when its connection ends."""

    def __init__(self, engine: Any, name: str) -> None:
        self._engine = engine
        self._name = name
        self._connection: Any = None

    def try_acquire(self) -> bool:
        """Return whether the lock is ours. A repeated call checks that it still is."""
        from sqlalchemy import func, select

        if self._connection is None:
            connection = self._engine.connect()
            self._connection = connection.execution_options(isolation_level="AUTOCOMMIT")
        lock_id = derive_seed("surg", self._name)
        acquired = bool(self._connection.scalar(select(func.pg_try_advisory_lock(lock_id))))
        if not acquired:
            self.release()
        return acquired

    def release(self) -> None:
        from sqlalchemy import exc, func, select

        connection, self._connection = self._connection, None
        if connection is not None:
            with suppress(exc.SQLAlchemyError), connection:
                connection.scalar(select(func.pg_advisory_unlock_all()))

    def hold_until(self, released: threading.Event) -> None:
        """Acquire the lock again whenever a restart of the server has freed it.

        If another driver got it first, interrupt this process's main thread.
        """
        from sqlalchemy.exc import SQLAlchemyError

        refusals = 0
        while refusals < MAX_LOCK_REFUSALS and not released.wait(LOCK_CHECK_SECONDS):
            try:
                refusals = 0 if self.try_acquire() else refusals + 1
            except SQLAlchemyError:
                self.release()
        if refusals >= MAX_LOCK_REFUSALS:
            print(f"Another driver has taken over the sweep '{self._name}'.", file=sys.stderr)
            _thread.interrupt_main()
