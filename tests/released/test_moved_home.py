"""A moved or copied home keeps working, and never writes to where it was."""

import shutil
import sqlite3
import subprocess
from contextlib import closing

import pytest

import surg
from surg.errors import UserError
from tests.released.archive import (
    ANSWERS,
    assert_same_labels,
    continue_sweep,
    read_frame,
    snapshot,
    unpack_home,
)
from tests.support import environment, surg_json
from tests.support import surg as run_surg

pytestmark = pytest.mark.slow

MADE_AT = "file:///srv/surg/home"


@pytest.fixture
def use(monkeypatch):
    def set_home(home):
        monkeypatch.setenv("SURG_HOME", str(home))
        return home

    return set_home


def store_of(home):
    return closing(sqlite3.connect(home / "mlflow" / "mlflow.db", isolation_level=None))


def dump(home):
    with store_of(home) as store:
        return "\n".join(store.iterdump())


def unpack_as_if_made_there(home):
    """Unpack the home as the release would have left it at this path."""
    unpack_home(home)
    columns = [
        ("experiments", "artifact_location"),
        ("runs", "artifact_uri"),
        ("model_versions", "source"),
        ("model_versions", "storage_location"),
    ]
    with store_of(home) as store:
        for table, column in columns:
            statement = f"UPDATE {table} SET {column} = replace({column}, ?, ?)"
            store.execute(statement, [MADE_AT, home.as_uri()])
    assert MADE_AT not in dump(home)
    return home


def assert_model_works(model="finished"):
    (labels,) = surg.load_model(model, "cpu").segment([read_frame()])
    assert_same_labels(labels, ANSWERS["labels"]["finished"])


def test_a_home_is_moved_again_and_again(tmp_path, use):
    home = unpack_home(tmp_path / "first")
    names = ["with spaces", "100% of %41 and %2F", "hôpital 病院", "it's #1?", "first"]
    for number, name in enumerate(names):
        earlier, home = home, use(home.rename(tmp_path / name))
        assert_model_works()
        assert_model_works(surg.promote("finished", model=f"model{number}").uri)
        stored = dump(home)
        assert MADE_AT not in stored
        assert f"{earlier.as_uri()}/" not in stored
        assert {path.name for path in tmp_path.iterdir()} == {"unpacked", name}
    assert_model_works("model0")


def test_a_copy_never_writes_to_its_original(tmp_path, use):
    original = unpack_as_if_made_there(tmp_path / "original")
    copy = use(shutil.copytree(original, tmp_path / "a copy, 100% réel"))
    before = snapshot(original)

    stored = ANSWERS["status"]["finished"]["trials"]
    added = continue_sweep("finished", len(stored) + 1)["trials"][-1]
    promoted = surg.promote("finished", trial=added["number"], alias="challenger")
    assert surg.write_report("finished", tmp_path / "report.html").mlflow_run_id

    assert snapshot(original) == before
    assert (copy / "mlflow" / "artifacts" / "finished" / added["mlflow_run_id"]).is_dir()
    shutil.rmtree(original)
    surg.load_model(promoted.uri, "cpu")
    assert_model_works()


def test_a_running_head_is_not_shared_with_a_copy(tmp_path, use):
    original = use(tmp_path / "original")
    head = surg_json("cluster", "up")
    try:
        copy = shutil.copytree(original, tmp_path / "copy")
        assert not surg_json("cluster", "status", SURG_HOME=copy)["running"]
        assert "No head" in run_surg("cluster", "down", SURG_HOME=copy).stdout
        assert surg_json("cluster", "status")["address"] == head["address"]
        use(original.rename(tmp_path / "moved"))
    finally:
        assert "is stopped" in run_surg("cluster", "down").stdout


def test_a_model_that_the_release_wrote_to_the_old_path_is_recovered(tmp_path, use):
    old = unpack_as_if_made_there(tmp_path / "old")
    new = use(shutil.copytree(old, tmp_path / "new", ignore=shutil.ignore_patterns("surg models")))
    assert_model_works()
    shutil.rmtree(old)
    assert_model_works()
    assert old.as_uri() not in dump(new)


def test_uris_in_tags_are_updated_and_those_of_shared_storage_are_not(home):
    unpack_home(home)
    elsewhere = ["file:///shared/mlflow/artifacts/far", "s3://bucket/mlflow/artifacts/finished"]
    with store_of(home) as store:
        note = f"See [this]({MADE_AT}/mlflow/artifacts/finished/page.html)."
        store.execute("INSERT INTO experiment_tags VALUES ('note', ?, 0)", [note])
        for location in elsewhere:
            statement = "INSERT INTO experiments (name, artifact_location) VALUES (?, ?)"
            store.execute(statement, [location[:2], location])
    assert_model_works()
    stored = dump(home)
    assert f"See [this]({home.as_uri()}/mlflow/artifacts/finished/page.html)." in stored
    assert all(f"'{location}'" in stored for location in elsewhere)


def test_a_store_of_the_users_own_is_left_alone(home, tmp_path, monkeypatch):
    theirs = unpack_home(tmp_path / "theirs")
    unpack_home(home)
    before = dump(theirs)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{theirs}/mlflow/mlflow.db")
    with pytest.raises(UserError, match="No model is named"):
        surg.load_model("missing")
    assert dump(theirs) == before


def test_a_failed_update_changes_nothing_and_is_tried_again(home):
    unpack_home(home)
    with store_of(home) as store:  # the default experiment is updated last
        store.execute(
            "CREATE TRIGGER fail BEFORE UPDATE ON experiments WHEN old.experiment_id = 0 "
            "BEGIN SELECT RAISE(ABORT, 'the disk is full'); END"
        )
    before = dump(home)
    with pytest.raises(UserError, match="the disk is full"):
        surg.load_model("finished")
    assert dump(home) == before

    with store_of(home) as store:
        store.execute("DROP TRIGGER fail")
    assert_model_works()


def test_several_commands_open_a_moved_home_at_once_and_later_ones_write_nothing(home):
    unpack_home(home)
    commands = [
        subprocess.Popen(
            ["surg", "models", "show", model], env=environment(), stdout=subprocess.DEVNULL
        )
        for model in ANSWERS["models"]
    ]
    assert [command.wait() for command in commands] == [0] * len(commands)

    before = snapshot(home)
    assert_model_works()
    assert snapshot(home) == before
