"""How long `surg report` and `surg status` take on a sweep of 2,000 trials.

    SURG_HOME=/tmp/report-speed python -m benchmarks.report_speed

A few DWF trials really run on the phantom, so that the winner has a model to show frames with. The
rest of the record repeats their outcomes under stage keys of their own. Each command is timed in a
fresh process, imports included.
"""

import argparse
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from surg.execution.task import Task
from surg.execution.worker import run_task
from surg.pipeline.runner import Runner
from surg.search.define import define_sweep, read_space, space_file
from surg.search.mlflow_sync import MlflowSync
from surg.search.record import Record, drive_sweep, sweep_names
from surg.search.trial import Rerun, Trial


def finish(record: Record, trial: Trial, runner: Runner) -> Trial:
    """Run a trial that has begun in this process, as a worker would."""
    definition = record.definition
    task = Task(
        number=trial.number,
        pipeline=definition.pipeline,
        values=definition.trial_values(trial.params),
        dataset_id=definition.dataset_id,
        metric=definition.space.objective.metric,
        precision="float32",
    )
    return record.end(trial.number, run_task(runner, task), rerun=isinstance(trial, Rerun))


def fill(name: str, count: int, real: int) -> None:
    definition = define_sweep(read_space(space_file("dwf")), "phantom", None, {})
    rng, runner = np.random.default_rng(0), Runner()
    drawn = [
        {"fuse.mode": "weighted", "fuse.top_k": top_k, "fuse.lambda": weight}
        for top_k, weight in (10 ** rng.uniform(-3, 0, (real - 1, 2))).tolist()
    ]
    with drive_sweep(name, definition) as record:
        done = [
            finish(record, record.begin(p), runner) for p in [definition.space.baseline, *drawn]
        ]
        for number in range(real, count):
            model = done[number % real]
            own = {stage: f"{stage}-{number}" for stage in ("fuse", "evaluate")}
            outcome = model.outcome.model_copy(update={"stages": model.outcome.stages | own})
            top_k = model.params["fuse.top_k"] * rng.uniform(0.9, 1)
            record.begin(model.params | {"fuse.top_k": top_k})
            record.end(number, outcome.model_copy(update={"seconds": done[-1].outcome.seconds}))
        MlflowSync(record).write_sweep("FINISHED", record.trials())


def timed(*words: object) -> tuple[float, float]:
    """Seconds on the clock, and of the processor."""

    def now() -> np.ndarray:
        return np.array(
            [time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])]
        )

    started = now()
    program = Path(sys.executable).with_name("surg")
    subprocess.run([program, *map(str, words)], check=True, stdout=subprocess.DEVNULL)
    return tuple(now() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--trials", type=int, default=2000)
    parser.add_argument("--real", type=int, default=30, help="trials that really run")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if (name := f"speed-{options.trials}") not in sweep_names():
        fill(name, options.trials, options.real)
    with TemporaryDirectory() as folder:
        commands = {"status": ["status", name]} | {
            f"report, {kind}": ["report", name, "--out", Path(folder, f"report.{kind}")]
            for kind in ("html", "csv", "parquet", "tex")
        }
        print("| Command | Seconds, median | Slowest | Processor seconds |\n|---|---|---|---|")
        for label, words in commands.items():
            clock, processor = zip(*(timed(*words) for _ in range(options.repeats)), strict=True)
            cells = statistics.median(clock), max(clock), statistics.median(processor)
            print(f"| {label} | {' | '.join(f'{cell:.1f}' for cell in cells)} |", flush=True)
        print(f"The page has {Path(folder, 'report.html').stat().st_size / 1e6:.1f} MB.")


if __name__ == "__main__":
    main()
