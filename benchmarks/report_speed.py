"""Times `surg report` and `surg status` on a sweep of 2,000 trials.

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
from surg.search.mlflow_sync import MlflowSync
from surg.search.record import Record, open_as_driver, sweep_names
from surg.search.space_loading import define_sweep, read_space, space_file
from surg.search.trial import Rerun, Trial


def run_and_record(record: Record, trial: Trial, runner: Runner) -> Trial:
    """Run a started trial in this process, as a worker would, and record its outcome."""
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


def create_sweep(name: str, trial_count: int, real_count: int) -> None:
    """Run `real_count` trials, and fill the sweep's record with copies of their outcomes."""
    definition = define_sweep(read_space(space_file("dwf")), "phantom", None, {})
    rng = np.random.default_rng(0)
    runner = Runner()
    sampled_params = [
        {"fuse.mode": "weighted", "fuse.top_k": top_k, "fuse.lambda": weight}
        for top_k, weight in (10 ** rng.uniform(-3, 0, (real_count - 1, 2))).tolist()
    ]
    with open_as_driver(name, definition) as record:
        real_trials = [
            run_and_record(record, record.begin(params), runner)
            for params in [definition.space.baseline, *sampled_params]
        ]
        for number in range(real_count, trial_count):
            original = real_trials[number % real_count]
            own_stages = {stage: f"{stage}-{number}" for stage in ("fuse", "evaluate")}
            changes = {
                "stages": original.outcome.stages | own_stages,
                "seconds": real_trials[-1].outcome.seconds,
            }
            top_k = original.params["fuse.top_k"] * rng.uniform(0.9, 1)
            record.begin(original.params | {"fuse.top_k": top_k})
            record.end(number, original.outcome.model_copy(update=changes))
        MlflowSync(record).write_sweep("FINISHED", record.trials())


def time_command(*arguments: object) -> tuple[float, float]:
    """Run a `surg` command, and return its wall-clock and CPU seconds."""

    def now() -> np.ndarray:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return np.array([time.perf_counter(), usage.ru_utime + usage.ru_stime])

    started = now()
    program = Path(sys.executable).with_name("surg")
    subprocess.run([program, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    return tuple(now() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--trials", type=int, default=2000)
    parser.add_argument("--real", type=int, default=30, help="trials that really run")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    name = f"speed-{options.trials}"
    if name not in sweep_names():
        create_sweep(name, options.trials, options.real)
    with TemporaryDirectory() as folder:
        commands = {"status": ["status", name]} | {
            f"report, {kind}": ["report", name, "--out", Path(folder, f"report.{kind}")]
            for kind in ("html", "csv", "parquet", "tex")
        }
        print("| Command | Seconds, median | Slowest | CPU seconds |\n|---|---|---|---|")
        for label, arguments in commands.items():
            timings = [time_command(*arguments) for _ in range(options.repeats)]
            wall, cpu = zip(*timings, strict=True)
            cells = statistics.median(wall), max(wall), statistics.median(cpu)
            print(f"| {label} | {' | '.join(f'{cell:.1f}' for cell in cells)} |", flush=True)
        print(f"The page has {Path(folder, 'report.html').stat().st_size / 1e6:.1f} MB.")


if __name__ == "__main__":
    main()
