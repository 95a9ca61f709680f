"""Creates the embedded MLflow store, and migrates it when MLflow has been upgraded.

MLflow itself migrates most older databases as it opens them: in place, without a backup, and so
that a kill leaves them unusable. So the schema is checked here, before MLflow sees a database.

The caller keeps other processes of this SURG_HOME from calling these functions at the same time.
"""

import shutil
import sqlite3
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from surg.errors import UserError
from surg.home import state_folder, write_atomically
from surg.progress import console
from surg.redact import without_credentials

LOCK_TIMEOUT_SECONDS = 60.0
UNKNOWN_REVISION = "Can't locate revision"  # in the output of `mlflow db upgrade`


def sqlite_uri(file: Path) -> str:
    needs_quoting = "%" in str(file) or "?" in str(file)
    if not needs_quoting:  # SQLAlchemy is slow to import
        return f"sqlite:///{file}"
    from sqlalchemy import URL

    return URL.create("sqlite", database=str(file)).render_as_string()


def prepare_embedded_store(database: Path) -> None:
    """Create the store if it is missing. Back it up and migrate it if an older MLflow wrote it.

    Raises:
        UserError: A newer MLflow wrote it, or the migration failed. The store is unchanged.
    """
    if not database.exists():
        with _empty_store() as draft:
            draft.replace(database)
        return
    revision = _schema_revision(sqlite_uri(database))
    if revision is None or revision == _installed_revision():
        return
    backup = database.with_name(f"{database.name}.{revision}.backup")
    try:
        _migrate(database, backup)
    except (sqlite3.Error, OSError) as error:
        raise UserError(
            f"Cannot migrate {database} to MLflow {_mlflow_version()} ({error}). It is unchanged. "
            "Stop whatever is writing to it, make room for two copies of it, and try again."
        ) from error
    console.print(f"Migrated the store to MLflow {_mlflow_version()}. Its backup is {backup}")


def check_own_database(uri: str) -> None:
    """Raise UserError if a database of the user's has the schema of another MLflow version.

    It is never migrated, since a server or other people may still use it with that version.
    """
    revision = _schema_revision(uri)
    if revision is not None and revision != _installed_revision():
        shown_uri = without_credentials(uri)
        raise UserError(
            f"The database {shown_uri} does not have the schema of MLflow {_mlflow_version()}, "
            "and surg migrates only its own store. If an older MLflow wrote it, back it up and run "
            "`mlflow db upgrade` on it. If a newer one did, run: pip install --upgrade mlflow"
        )


def _migrate(database: Path, backup: Path) -> None:
    """Migrate a copy of the store. Then keep a backup, and write the copy back in a transaction."""
    connection = sqlite3.connect(database, timeout=LOCK_TIMEOUT_SECONDS, isolation_level=None)
    with closing(connection) as store, _scratch_folder() as scratch:
        # Locked until it is closed, since a write by a running process would be overwritten.
        store.execute("BEGIN EXCLUSIVE")
        store.execute("PRAGMA locking_mode = EXCLUSIVE")
        store.execute("COMMIT")

        original = scratch / "original.db"
        with closing(sqlite3.connect(original)) as copy:
            store.backup(copy)
        draft = scratch / "draft.db"
        shutil.copyfile(original, draft)
        _upgrade_draft(draft, database)

        shutil.copymode(database, original)
        original.replace(backup)
        with closing(sqlite3.connect(draft)) as migrated:
            migrated.backup(store)


def _upgrade_draft(draft: Path, database: Path) -> None:
    """Run `mlflow db upgrade` on a copy of `database`. Raise UserError if it fails."""
    command = [sys.executable, "-m", "mlflow", "db", "upgrade", sqlite_uri(draft)]
    result = subprocess.run(command, cwd=draft.parent, capture_output=True, text=True)
    if result.returncode == 0:
        return
    if UNKNOWN_REVISION in result.stderr:
        raise UserError(
            f"{database} was written by a newer MLflow than {_mlflow_version()}, which is "
            "installed. To open it, run: pip install --upgrade mlflow"
        )
    log = database.with_name("migration.log")
    log.write_text(result.stderr, "utf-8")
    raise UserError(
        f"MLflow {_mlflow_version()} cannot migrate {database}, which is unchanged. The cause is "
        f"in {log}. Fix that and try again, or install the MLflow that wrote the store."
    )


def _schema_revision(uri: str) -> str | None:
    """Return a database's Alembic revision, or None if it has none yet."""
    import sqlalchemy

    url = sqlalchemy.make_url(uri)
    is_sqlite = url.get_backend_name() == "sqlite"
    if is_sqlite and not Path(url.database or "").is_file():
        return None
    options = {"timeout": LOCK_TIMEOUT_SECONDS} if is_sqlite else {}
    engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool, connect_args=options)
    with engine.connect() as connection:
        if not sqlalchemy.inspect(connection).has_table("alembic_version"):
            return None
        query = sqlalchemy.text("SELECT version_num FROM alembic_version")
        return connection.execute(query).scalar()


@cache
def _installed_revision() -> str:
    """Return the schema revision that the installed MLflow uses.

    MLflow has no public function for it, so it is read from an empty store, once per version.
    """
    if not _revision_file().exists():
        with _empty_store():
            pass
    return _revision_file().read_text("utf-8")


@contextmanager
def _empty_store() -> Iterator[Path]:
    """Yield a new store in a scratch folder, and record its revision as the installed one."""
    from mlflow import MlflowClient

    with _scratch_folder() as scratch:
        draft = scratch / "draft.db"
        MlflowClient(sqlite_uri(draft)).search_experiments()
        write_atomically(_revision_file(), str(_schema_revision(sqlite_uri(draft))))
        yield draft


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    """Yield a temporary folder beside the store. First remove any that a killed process left."""
    folder = state_folder("mlflow")
    for leftover in folder.glob("scratch-*"):
        shutil.rmtree(leftover, ignore_errors=True)
    with TemporaryDirectory(prefix="scratch-", dir=folder) as scratch:
        yield Path(scratch)


def _revision_file() -> Path:
    return state_folder("mlflow") / f"schema-of-{_mlflow_version()}"


def _mlflow_version() -> str:
    import mlflow

    return str(mlflow.__version__)
