"""Sweeps for the report's tests: real ones, run in this process, and invented contents."""

from benchmarks.report_speed import finish
from surg.pipeline.runner import Runner
from surg.report.contents import TrialRow, TrialTable
from surg.search.define import define_sweep, read_space, space_file
from surg.search.record import drive_sweep, open_sweep
from surg.search.strategy.confirm import plan_confirmation
from surg.search.verdicts.comparison import Comparison
from tests.support import TINY

# What would be markup, mathematics, a formula or a command, were it not kept as text.
HOSTILE = [
    "<img src=x onerror=alert(1)>",
    "</script></svg><script>alert(2)</script>",
    r"$\frac{$ & 100% #1 ~^_",
    '=HYPERLINK("x")',
    "it's `id` $(id) {{ 7*7 }}",
    "钳 --- [α]",
]
# Long enough that the model predicts instruments, and that fusion changes its score.
LEARNING = TINY | {"base.max_updates": 80, "rebalance.max_updates": 30}
FUSIONS = [
    {"fuse.mode": "weighted", "fuse.top_k": top_k, "fuse.lambda": weight}
    for top_k in (0.1, 0.02, 0.4, 1.0)
    for weight in (0.01, 0.3, 1.0)
]


def definition_of(space="dwf", values=LEARNING, **changes):
    written = read_space(space_file(space))
    changed = type(written).model_validate(written.model_dump() | changes)
    return define_sweep(changed, "odd", "demo", values)


def run_trials(name, trials, definition=None, confirm=None):
    runner = Runner()
    with drive_sweep(name, definition or definition_of()) as record:
        for params in trials:
            trial = finish(record, record.begin(params), runner)
            assert trial.state == "COMPLETE", trial.outcome.traceback
        for trial, change in plan_confirmation(record, confirm) if confirm else ():
            finish(record, record.begin_rerun(trial, change), runner)
    return open_sweep(name)


def invented(trials, metric="val/miou", sign=1, **more):
    """`trials` holds pairs of parameters and a score."""
    rows = [
        TrialRow(number=at, state="COMPLETE", params=params, metrics={metric: score}, seconds=1.0)
        for at, (params, score) in enumerate(trials)
    ]
    winner = max(rows, key=lambda row: sign * row.metrics[metric]).number
    usual = {"sweep": "a_sweep", "objectives": {metric: sign}, "rows": rows, "winner": winner}
    usual["dataset"] = "some_data"
    usual["judgements"] = [Comparison(metric=metric, obstacle=f"Nothing gives {metric}.")]
    return TrialTable(**usual | more)
