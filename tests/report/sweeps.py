"""Sweeps for the report's tests: real ones that run in this process, and made-up tables."""

from benchmarks.report_speed import run_and_record
from surg.pipeline.runner import Runner
from surg.report.contents import TrialRow, TrialTable
from surg.search.record import open_as_driver, open_sweep
from surg.search.space_loading import define_sweep, read_space, space_file
from surg.search.strategy.confirm import plan_confirmation
from surg.search.verdicts.comparison import Comparison
from tests.support import TINY

# Unless escaped, these would be read as markup, mathematics, a formula or a command.
HOSTILE_NAMES = [
    "<img src=x onerror=alert(1)>",
    "</script></svg><script>alert(2)</script>",
    r"$\frac{$ & 100% #1 ~^_",
    '=HYPERLINK("x")',
    "it's `id` $(id) {{ 7*7 }}",
    "钳 --- [α]",
]
# Trains long enough that the model predicts instruments, and that fusion changes its score.
SHORT_TRAINING = TINY | {"base.max_updates": 80, "rebalance.max_updates": 30}
FUSION_PARAMS = [
    {"fuse.mode": "weighted", "fuse.top_k": top_k, "fuse.lambda": weight}
    for top_k in (0.1, 0.02, 0.4, 1.0)
    for weight in (0.01, 0.3, 1.0)
]


def make_definition(space="dwf", values=SHORT_TRAINING, **changes):
    """Define a sweep on the dataset `odd`, with `changes` to one of the shipped spaces."""
    original = read_space(space_file(space))
    changed = type(original).model_validate(original.model_dump() | changes)
    return define_sweep(changed, "odd", "demo", values)


def run_trials(name, trials, definition=None, confirm=None):
    """Run a trial for each set of parameters, without Ray, and return the sweep's record."""
    runner = Runner()
    with open_as_driver(name, definition or make_definition()) as record:
        for params in trials:
            trial = run_and_record(record, record.begin(params), runner)
            assert trial.state == "COMPLETE", trial.outcome.traceback
        if confirm:
            for trial, change in plan_confirmation(record, confirm):
                run_and_record(record, record.begin_rerun(trial, change), runner)
    return open_sweep(name)


def fake_table(trials, metric="val/miou", sign=1, **fields):
    """Return a TrialTable with a complete trial for each pair of parameters and score."""
    rows = [
        TrialRow(
            number=number, state="COMPLETE", params=params, metrics={metric: score}, seconds=1.0
        )
        for number, (params, score) in enumerate(trials)
    ]
    defaults = {
        "sweep": "a_sweep",
        "dataset": "some_data",
        "objectives": {metric: sign},
        "rows": rows,
        "winner": max(rows, key=lambda row: sign * row.metrics[metric]).number,
        "comparisons": [Comparison(metric=metric, obstacle=f"Nothing gives {metric}.")],
    }
    return TrialTable(**defaults | fields)
