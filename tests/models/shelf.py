"""Real sweeps and promotions, made in this process."""

import numpy as np

from surg.pipeline.runner import Runner
from surg.search.define import define_sweep
from surg.search.mirror import catch_up
from surg.search.outcome import Task
from surg.search.record import drive_sweep, open_sweep
from surg.search.space import Space
from surg.search.worker import perform
from tests.support import TINY

# Long enough that the model predicts instruments, and that fusion changes its score.
LEARNING = TINY | {"base.max_updates": 80, "rebalance.max_updates": 40, "precision": "float32"}
FUSIONS = [{"fuse.mode": "replace", "fuse.top_k": share} for share in (0.01, 0.5, 0.95)]
ROSIS = {"data.size": [32, 64], "train.max_updates": 3, "precision": "float32"}


def fill_sweep(
    name, trials=FUSIONS, *, data="tiny", recipe="surgcss", values=LEARNING, objective="val/miou"
):
    space = Space(recipe=recipe, objective={"metric": objective}, configurations=trials)
    return run_trials(name, define_sweep(space, data, "demo", values), trials)


def run_trials(name, definition, trials, tamper=lambda outcome: None):
    with drive_sweep(name, definition) as record:
        for params in trials:
            trial = record.begin(params)
            task = Task(
                number=trial.number,
                pipeline=definition.pipeline,
                values=definition.trial_values(params),
                dataset_id=definition.dataset_id,
                metric=definition.space.objective.metric,
                precision="float32",
            )
            outcome = perform(Runner(), task)
            assert not outcome.error, outcome.traceback
            tamper(outcome)
            record.end(trial.number, outcome)
    catch_up(record := open_sweep(name))
    return record


def ranked(sweep):
    """Trial numbers, best first."""
    trials = sorted(open_sweep(sweep).trials(), key=lambda trial: -trial.value)
    assert len({trial.value for trial in trials}) == len(trials)
    return [trial.number for trial in trials]


def frames_of(dataset, split):
    rows = [row for row, name in enumerate(dataset.splits()) if name == split]
    return np.stack([np.asarray(dataset.image(row)) for row in rows])
