"""Tests of a sweep's record, and of its sync to MLflow. They need no Ray."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import timm

from surg.errors import UserError
from surg.execution.task import Outcome, Task
from surg.execution.worker import run_task
from surg.models.weights import save_weights
from surg.pipeline.runner import Runner
from surg.search.mlflow_sync import MlflowSync, sync_to_mlflow
from surg.search.record import open_as_driver, open_sweep
from surg.search.space_loading import define_sweep, read_space, space_file
from surg.search.summary import summarise
from surg.tracking.store import connect
from tests.execution.watching import mlflow_differences
from tests.support import TINY, make_tiny


def define_dwf(data="tiny", values=(), **changes):
    make_tiny(data)
    space = read_space(space_file("dwf")).model_copy(update=changes)
    return define_sweep(space, data, "demo", TINY | dict(values))


def add_trials(record, count, **outcome):
    for _ in range(count):
        trial = record.begin({"fuse.top_k": 1 / (len(record.trials()) + 1)})
        record.end(trial.number, Outcome(metrics={"val/miou": 1.0 + trial.number}, **outcome))


def test_weights_that_change_during_a_sweep_stop_it(tmp_path):
    path = tmp_path / "w.safetensors"
    save_weights(path, timm.create_model(TINY["model.backbone"]).state_dict())
    definition = define_dwf(values={"model.weights": str(path)})
    save_weights(path, timm.create_model(TINY["model.backbone"]).state_dict())
    fields = {
        name: getattr(definition, name) for name in ("pipeline", "values", "dataset_id", "inputs")
    }
    outcome = run_task(Runner(), Task(number=0, metric="val/miou", precision="float32", **fields))
    assert outcome.fatal and "w.safetensors" in outcome.error


def test_only_a_sweep_without_a_result_restarts_with_other_settings():
    with open_as_driver("s", define_dwf()) as record:
        add_trials(record, 2, error="no weights")
    changed = define_dwf(values={"seed": 1})
    with open_as_driver("s", changed) as record:
        assert record.trials() == []
        add_trials(record, 1)
    with pytest.raises(UserError, match="seed: was 1, now 0"), open_as_driver("s", define_dwf()):
        pass


def test_a_half_written_journal_line_loses_no_trial():
    with open_as_driver("s", define_dwf()) as record:
        add_trials(record, 2)
    with (record.folder / "study.journal").open("a") as journal:
        journal.write('{"op_code": 4, "worker')
    with open_as_driver("s", define_dwf()) as record:
        add_trials(record, 1)
    assert [trial.value for trial in open_sweep("s").trials()] == [1, 2, 3]


@pytest.mark.slow
def test_concurrent_syncs_duplicate_no_run_even_after_the_data_is_renamed():
    for data in ("tiny", "renamed"):
        with open_as_driver("s", define_dwf(data)) as record:
            add_trials(record, 4)
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(sync_to_mlflow, [open_sweep("s"), open_sweep("s")]))
        assert mlflow_differences("s") == []


def test_a_sync_that_runs_out_of_time_leaves_no_run_running():
    with open_as_driver("s", define_dwf()) as record:
        add_trials(record, 5)
        running = record.begin({"fuse.top_k": 0.9})
        mlflow_sync = MlflowSync(record)
        mlflow_sync.write_all([running], "RUNNING")
    time_for_one = iter([True, False])
    assert not mlflow_sync.write_all(record.trials(), "KILLED", lambda: next(time_for_one))
    (missing,) = mlflow_differences("s")
    assert missing.startswith("MLflow has [(5, 'KILLED', None)], not")


def test_a_trial_that_is_interrupted_and_then_pruned_is_written_again():
    with open_as_driver("s", define_dwf()) as record:
        record.begin({"fuse.top_k": 0.9})
    sync_to_mlflow(record)
    with open_as_driver("s", define_dwf()) as record:
        record.end(0, Outcome(pruned=True, seconds=7))
    sync_to_mlflow(record)
    run = connect().get_run(record.note("mlflow/0")).data
    assert (run.tags["state"], run.metrics["seconds"]) == ("PRUNED", 7)
    assert mlflow_differences("s") == []


def test_credentials_reach_neither_mlflow_nor_a_summary(home):
    secret = "s3://me:hunter2@store/w"
    plain = define_dwf()
    with open_as_driver("s", plain) as record:
        record.begin({"model.weights": secret})
        record.end(0, Outcome(error=f"No {secret}.", traceback=secret))
        add_trials(record, 1)
    sync_to_mlflow(record)
    with pytest.raises(UserError, match="@store/w") as refusal:
        record.check_continues(plain.model_copy(update={"values": {"model.weights": secret}}))
    logged = b"".join(path.read_bytes() for path in (home / "mlflow").rglob("*") if path.is_file())
    assert b"@store/w" in logged and b"hunter2" not in logged
    assert "hunter2" not in f"{summarise(record)} {refusal.value}"
