"""Tests of several users on one MLflow server with logins, whose artifacts are in S3.

Two users with one SURG_HOME stand for users who share a study database and storage.
"""

import shutil
from contextlib import contextmanager

import pytest
from mlflow.server.auth.client import AuthServiceClient

import surg
from surg.execution.task import Outcome
from surg.search.mlflow_sync import BackgroundSync
from surg.search.record import open_as_driver, open_sweep
from surg.search.space_loading import define_sweep, read_space, space_file
from surg.tracking.permissions import login_name
from surg.tracking.runs import Experiment, Run
from surg.tracking.store import connect
from tests.execution.watching import wait_for
from tests.registry.sweeps import run_sweep_in_process
from tests.services import SECRET, find_program
from tests.support import TINY, TINY_OPTIONS, make_tiny
from tests.tracking.shared_server import shared_server

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_program("minio"), reason="needs minio"),
]

QUICK = TINY | {"precision": "float32"}


@contextmanager
def logged_in(server, user, password=SECRET):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", server)
        patch.setenv("MLFLOW_TRACKING_USERNAME", user)
        patch.setenv("MLFLOW_TRACKING_PASSWORD", password)
        yield


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Yield a server on which `second` may read everything, and `third` only what is theirs."""
    with shared_server(tmp_path_factory.mktemp("server"), "NO_PERMISSIONS") as address:
        with logged_in(address, "admin"):
            users = AuthServiceClient(address)
            for user in ("first", "second", "third", "guest"):
                users.create_user(user, SECRET)
            readers = users.create_role("default", "readers")
            for kind in ("experiment", "registered_model"):
                users.add_role_permission(readers.id, kind, "*", "READ")
            users.assign_role("second", readers.id)
        yield address


@pytest.fixture(scope="module")
def first_home(server, tmp_path_factory):
    """Return a home in which `first` has run and promoted the sweep `s`, and has made a run."""
    home = tmp_path_factory.mktemp("first")
    with logged_in(server, "first"), pytest.MonkeyPatch.context() as patch:
        patch.setenv("SURG_HOME", str(home))
        make_tiny()
        run_sweep_in_process("s", [{}], values=QUICK)
        surg.promote("s")
        surg.run("surgcss", data="tiny", preset="demo", set=QUICK)
    return home


@pytest.fixture
def shared_home(first_home, home):
    return shutil.copytree(first_home, home)


def experiment_of(run_id):
    client = connect()
    return client.get_experiment(client.get_run(run_id).info.experiment_id).name


def experiment_id(name):
    return connect().get_experiment_by_name(name).experiment_id


def grant(server, user, kind, resource, permission):
    with logged_in(server, "first"):
        resource_id = experiment_id(resource) if kind == "experiment" else resource
        AuthServiceClient(server).grant_user_permission(user, kind, resource_id, permission)


def drive_one_trial(name, wait=lambda: None):
    """Add a trial to a sweep as its driver would, and return the record."""
    definition = define_sweep(read_space(space_file("dwf")), "tiny", "demo", TINY)
    with open_as_driver(name, definition) as record:
        sync = BackgroundSync(record)
        trial = record.begin({"fuse.top_k": 1 / (len(record.trials()) + 1)})
        sync.queue_trial(trial)
        wait()
        sync.queue_trial(record.end(trial.number, Outcome(metrics={"val/miou": 1.0})))
        sync.close()
    return open_sweep(name)


@pytest.mark.parametrize("user", ["second", "third"])
def test_another_user_works_under_the_same_names(server, shared_home, user, cli):
    shutil.rmtree(shared_home / "sweeps")
    shutil.rmtree(shared_home / "logged")
    with logged_in(server, user):
        record = run_sweep_in_process("s", [{}], values=QUICK)
        trial_run = connect().get_run(record.note("mlflow/0"))
        assert experiment_of(trial_run.info.run_id) == f"s ({user})"
        assert experiment_of(trial_run.data.tags["stage.base"]) == f"surg stages ({user})"
        assert f"/experiments/{experiment_id(f's ({user})')}/" in cli("ui").out

        for words in (["promote", "s"], ["run", "surgcss", *TINY_OPTIONS, "--promote", "s"]):
            refusal = cli(*words, status=2).err
            assert f"'{user}' may not change the model 's'" in refusal and "--model" in refusal
        assert connect().get_experiment_by_name(f"surg models ({user})") is None

        surg.run("surgcss", data="tiny", preset="demo", set=QUICK)
        assert len(connect().search_runs([experiment_id(f"surg runs ({user})")])) == 1
        cli("promote", "s", "--model", f"of-{user}")
        assert "# s, trial 0" in cli("models", "show", f"of-{user}").out


def test_a_reader_browses_and_promotes_the_results_of_another(server, shared_home, cli, tmp_path):
    shutil.rmtree(shared_home / "cache")
    with logged_in(server, "second"):
        assert surg.status("s")["best"]["number"] == 0
        assert f"/experiments/{experiment_id('s')}/" in cli("ui").out
        assert "# s, trial 0" in cli("models", "show", "s").out

        assert "computed again" not in cli("promote", "s", "--model", "borrowed").err
        refusal = cli("report", "s", "--out", tmp_path / "s.html").err
        assert "'second' may not add it" in refusal and (tmp_path / "s.html").exists()

    with logged_in(server, "first"):
        cli("promote", "s", "--model", "twice")
        version = connect().get_model_version("twice", "1")
        connect().create_model_version("twice", version.source, version.run_id)
    with logged_in(server, "second"):
        refusal = cli("models", "rollback", "twice", "--to", 2, status=2).err
        assert "may not change this model" in refusal and "EDIT" in refusal
        grant(server, "second", "registered_model", "twice", "EDIT")
        cli("models", "rollback", "twice", "--to", 2)
        assert surg.promote("s", model="twice", force=True).replaced == 2


def test_a_user_without_permissions_is_told_which_to_ask_for(server, shared_home, cli, tmp_path):
    shutil.rmtree(shared_home / "cache")
    with logged_in(server, "guest"):
        assert "best first" not in cli("ui").out
        assert "champion" not in cli("models", "list").out
        assert "READ permission on it" in cli("models", "show", "s", status=2).err
        assert "'guest' may not" in cli("report", "s", "--out", tmp_path / "s.html").err

        grant(server, "guest", "registered_model", "s", "EDIT")
        for words in (["models", "show", "s"], ["promote", "s"]):
            assert "experiment 'surg models'" in cli(*words, status=2).err
        assert cli("promote", "s", "--model", "retrained").err.count("'surg stages'") == 1

        grant(server, "guest", "experiment", "surg models", "READ")
        assert "# s, trial 0" in cli("models", "show", "s").out


@pytest.mark.parametrize("user", ["second", "third"])
def test_continuing_the_sweep_of_another_says_once_what_is_missing(
    server, shared_home, user, cli, capsys
):
    name = f"continued-by-{user}"
    with logged_in(server, "first"):
        drive_one_trial(name)

    with logged_in(server, user):
        refusals = []

        def is_refused():
            refusals.append(capsys.readouterr().err)
            return any(refusals)

        record = drive_one_trial(name, lambda: wait_for(is_refused))
        (message,) = "".join([*refusals, capsys.readouterr().err]).splitlines()
        assert f"'{user}' may not write" in message and "Ask 'first' to run `surg ui`" in message
        assert [trial.state for trial in record.trials()] == ["COMPLETE", "COMPLETE"]
        assert "Ask 'first'" in cli("ui").err

    with logged_in(server, "first"):
        assert not cli("ui").err
        assert experiment_of(open_sweep(name).note("mlflow/1")) == name

    grant(server, user, "experiment", name, "EDIT")
    with logged_in(server, user):
        assert experiment_of(drive_one_trial(name).note("mlflow/2")) == name


def test_a_refused_login_stops_no_sweep_and_leaves_it_to_its_owner(
    server, shared_home, cli, capsys
):
    with logged_in(server, "first", "mistyped"):
        drive_one_trial("late")
        (message,) = capsys.readouterr().err.splitlines()
        assert "MLFLOW_TRACKING_PASSWORD" in message
        for words in (["ui"], ["models", "list"], ["promote", "late"]):
            assert "MLFLOW_TRACKING_PASSWORD" in cli(*words, status=2).err
    with logged_in(server, "second"):
        assert "Ask 'first'" in cli("ui").err
    with logged_in(server, "first"):
        cli("ui")
        assert experiment_of(open_sweep("late").note("mlflow/0")) == "late"


def test_a_sweep_from_the_embedded_store_is_synced_to_the_server(server, shared_home, cli):
    with logged_in(server, "first"):
        Experiment.named("local")
    drive_one_trial("local")
    with logged_in(server, "third"):
        cli("ui")
        assert experiment_of(open_sweep("local").note("mlflow/0")) == "local (third)"


def test_an_experiment_stays_with_its_creator(server):
    def written_to(user, name):
        with logged_in(server, user):
            return experiment_of(Experiment.named(name).write(Run(identity=user, name=user)))

    with logged_in(server, "first"):
        untagged_id = connect().create_experiment("untagged")  # as release 0.1.0 made them
    assert written_to("second", "untagged") == "untagged (second)"
    with logged_in(server, "first"):
        connect().delete_experiment(untagged_id)
    assert written_to("second", "untagged") == "untagged (second)"
    assert written_to("first", "untagged") == "untagged"

    assert written_to("first", "tagged") == "tagged"
    assert written_to("admin", "tagged") == "tagged (admin)"


def test_the_login_name_is_the_one_that_the_server_sees(server, tmp_path, monkeypatch):
    def check_logged_in_as(user):
        assert login_name() == user
        assert AuthServiceClient(connect().tracking_uri).get_user(user).username == user

    (tmp_path / ".mlflow").mkdir()
    (tmp_path / ".mlflow" / "credentials").write_text(
        f"[mlflow]\nmlflow_tracking_username = first\nmlflow_tracking_password = {SECRET}\n"
    )
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("MLFLOW_TRACKING_PASSWORD", raising=False)
    monkeypatch.delenv("MLFLOW_TRACKING_USERNAME", raising=False)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server)
    check_logged_in_as("first")
    monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "second")
    check_logged_in_as("second")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.replace("://", f"://third:{SECRET}@"))
    check_logged_in_as("third")
