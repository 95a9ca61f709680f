"""How one driver scales, with stages that only take time.

    python -m benchmarks.sweep_scale trials    # cost per trial and memory, from 200 to 2,000
    python -m benchmarks.sweep_scale workers   # utilisation of 32 logical workers

Tune, the broker, Optuna and MLflow are real in both, and `trials` has a real Train worker too.
Thirty-two trainers do not fit a small machine, so in `workers` threads take their place.
"""

import argparse
import json
import os
import sys
import tempfile
import threading
import time
from pathlib import Path
from unittest.mock import patch

import psutil

from surg.execution.local import start_local_head
from surg.search.define import define_sweep
from surg.search.driver import Budget, run_sweep
from surg.search.space import Space
from tests import standin
from tests.execution.watching import start, trials_of
from tests.support import make_tiny

SPACE = {
    "recipe": "standin",
    "objective": {"metric": "val/score"},
    "params": {"evaluate.x": {"low": 0, "high": 1}},
}
WINDOW = 100


def many_trials(folder, count):
    (folder / "space.yaml").write_text(json.dumps(SPACE))
    words = [
        "sweep",
        folder / "space.yaml",
        "--data",
        "tiny",
        "--name",
        "s",
        "--trials",
        count + 50,
    ]
    samples = []
    with start("surg", *words) as driver:
        process = psutil.Process(driver.pid)
        while driver.poll() is None:
            samples.append((time.time(), process.memory_info().rss, sum(process.cpu_times()[:2])))
            time.sleep(0.1)
    ends = [trial.ended.timestamp() for trial in trials_of("s")]

    def at(number):
        return next(sample for sample in samples if sample[0] >= ends[number])

    return {
        mark: {
            "ms_per_trial": 1000 * (ends[mark] - ends[mark - WINDOW]) / WINDOW,
            "driver_cpu_ms_per_trial": 1000 * (at(mark)[2] - at(mark - WINDOW)[2]) / WINDOW,
            "driver_mb": at(mark)[1] / 1e6,
        }
        for mark in (200, count)
    }


def many_workers(workers, seconds, rounds):
    start_local_head(num_cpus=workers, include_dashboard=False)
    import ray

    from surg.execution.task import Outcome

    busy, lock = [], threading.Lock()

    def stand_in(broker, worker, *_):
        outcome = None
        while task := ray.get(broker.exchange.remote(worker, "float32", outcome)):
            began = time.time()
            time.sleep(seconds)
            outcome = Outcome(metrics={"val/score": standin.score(0, task.values["evaluate.x"])})
            with lock:
                busy.append((began, time.time(), worker))

    definition = define_sweep(Space(**SPACE), "tiny", None, {})
    with (
        patch("surg.execution.pool.run_trainer", stand_in),
        patch("surg.execution.pool.IDLE_SECONDS", 5),
    ):
        run_sweep("s", definition, Budget(trials=workers * rounds, concurrency=workers))
    ray.shutdown()
    # From when all are first at work at once, until the last trial is handed out.
    starts = sorted(began for began, _, _ in busy)
    first = next(t for t in starts if sum(a <= t < b for a, b, _ in busy) == workers)
    worked = sum(max(0, min(b, starts[-1]) - max(a, first)) for a, b, _ in busy)
    return {
        "utilisation": worked / (workers * (starts[-1] - first)),
        "seconds_measured": starts[-1] - first,
        "seconds_to_fill": first - starts[0],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["trials", "workers"])
    parser.add_argument("--trials", type=int, default=2000)
    parser.add_argument("--workers", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=5.0)
    parser.add_argument("--rounds", type=int, default=16)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"SURG_HOME": folder, "PYTHONPATH": standin.install(folder)}
        sys.path.append(folder)
        make_tiny()
        if options.what == "trials":
            print(json.dumps(many_trials(Path(folder), options.trials)))
        else:
            print(json.dumps(many_workers(options.workers, options.seconds, options.rounds)))


if __name__ == "__main__":
    main()
