"""Tests of stores that another version of MLflow wrote. See `make_old_store.py`."""

import lzma
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress

import pytest

from surg.errors import UserError
from surg.registry.versions import Registry
from surg.tracking.store import connect
from tests.services import kill_process_tree
from tests.support import environment
from tests.tracking.make_old_store import OLD_STORE

pytestmark = pytest.mark.slow

CONNECT = [sys.executable, "-c", "from surg.tracking.store import connect; connect()"]


@pytest.fixture
def store(home):
    database = home / "mlflow" / "mlflow.db"
    database.parent.mkdir(parents=True)
    database.write_bytes(lzma.decompress(OLD_STORE.read_bytes()))
    return database


def execute(database, statement):
    with closing(sqlite3.connect(database, timeout=0, isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


def dump(database):
    with closing(sqlite3.connect(database)) as connection:
        return list(connection.iterdump())


def is_migrating(folder):
    """Return whether a migration has begun to change its copy of the store."""
    for original in folder.glob("scratch-*/original.db"):
        with suppress(FileNotFoundError):
            return original.with_name("draft.db").stat().st_size > original.stat().st_size
    return False


def start_connecting():
    return subprocess.Popen(CONNECT, env=environment(), stderr=subprocess.PIPE, text=True)


def test_an_older_store_is_migrated_once_with_a_backup_even_after_a_kill(store, monkeypatch):
    before = dump(store)

    with start_connecting() as killed:
        while not is_migrating(store.parent):
            assert killed.poll() is None
            time.sleep(0.005)
        with pytest.raises(sqlite3.OperationalError, match="locked"):
            execute(store, "UPDATE metrics SET value = 0")  # the migrated copy would undo it
        kill_process_tree(killed.pid)
    assert dump(store) == before

    with start_connecting() as one, start_connecting() as other:
        messages = one.stderr.read() + other.stderr.read()
    assert (one.returncode, other.returncode) == (0, 0), messages
    (backup,) = store.parent.glob("*.backup")
    assert messages.count(f"Its backup is {backup}") == 1
    assert dump(backup) == before
    assert not list(store.parent.glob("scratch-*"))

    monkeypatch.setattr(sys, "executable", "false")  # so that another migration would fail
    registry = Registry()
    assert registry.resolve("earlier").number == 1
    (run,) = registry.client.search_runs(["1"])
    assert run.data.metrics == {"val/miou": 61.5}
    assert registry.client.create_run("1").info.experiment_id == "1"


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("UPDATE alembic_version SET version_num = 'f00000000000'", "newer MLflow.*--upgrade"),
        ("DROP TABLE trace_info", "cannot migrate.*migration.log"),
    ],
    ids=["newer", "damaged"],
)
def test_a_store_that_cannot_be_migrated_is_refused_and_unchanged(store, statement, message):
    execute(store, statement)
    before = store.read_bytes()
    with pytest.raises(UserError, match=message):
        Registry()
    assert store.read_bytes() == before


def test_a_database_of_the_users_own_is_never_migrated(store, tmp_path, monkeypatch):
    theirs = store.rename(tmp_path / "theirs.db")
    before = theirs.read_bytes()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{theirs}")
    with pytest.raises(UserError, match="back it up and run `mlflow db upgrade`"):
        connect()
    assert theirs.read_bytes() == before

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/new/new.db")
    experiment_id = connect().create_experiment("new")
    assert connect().get_experiment(experiment_id).name == "new"
