"""Measures how one driver scales, with stages that only sleep.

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
from typing import NamedTuple
from unittest.mock import patch

import psutil

from surg.execution.cluster import LEAN_TUNE_AND_TRAIN
from surg.execution.local import NO_DASHBOARD, LocalHead
from surg.search.driver import Budget, run_sweep
from surg.search.space import Space
from surg.search.space_loading import define_sweep
from tests import standin
from tests.execution.watching import start, trials_of
from tests.support import make_tiny

SPACE = {
    "recipe": "standin",
    "objective": {"metric": "val/score"},
    "params": {"evaluate.x": {"low": 0, "high": 1}},
}
TRIALS_AVERAGED = 100


class Sample(NamedTuple):
    time: float
    memory_bytes: int
    cpu_seconds: float


def many_trials(folder, count):
    """Return the driver's time per trial and its memory, at trial 200 and at trial `count`."""
    space_path = folder / "space.yaml"
    space_path.write_text(json.dumps(SPACE))
    options = ["--data", "tiny", "--name", "s", "--trials", count + 50]
    samples = []
    with start("surg", "sweep", space_path, *options) as driver:
        process = psutil.Process(driver.pid)
        while driver.poll() is None:
            cpu = process.cpu_times()
            samples.append(Sample(time.time(), process.memory_info().rss, cpu.user + cpu.system))
            time.sleep(0.1)
    end_times = [trial.ended.timestamp() for trial in trials_of("s")]

    def sample_after(number):
        return next(sample for sample in samples if sample.time >= end_times[number])

    def figures_at(last):
        first = last - TRIALS_AVERAGED
        seconds = end_times[last] - end_times[first]
        cpu_seconds = sample_after(last).cpu_seconds - sample_after(first).cpu_seconds
        return {
            "ms_per_trial": 1000 * seconds / TRIALS_AVERAGED,
            "driver_cpu_ms_per_trial": 1000 * cpu_seconds / TRIALS_AVERAGED,
            "driver_mb": sample_after(last).memory_bytes / 1e6,
        }

    return {number: figures_at(number) for number in (200, count)}


def many_workers(workers, seconds, rounds):
    """Return the utilisation of fake workers that each run `rounds` trials of `seconds`."""
    head = LocalHead(NO_DASHBOARD, f"--num-cpus={workers}")
    head.wait_until_started()
    os.environ["RAY_ADDRESS"] = head.address
    os.environ.update(LEAN_TUNE_AND_TRAIN)
    import ray

    from surg.execution.task import Outcome

    busy = []  # the start and end of each trial
    lock = threading.Lock()

    def fake_trainer(loop, config, *_):
        outcome = None
        while task := ray.get(config.broker.exchange.remote(config.worker_id, "float32", outcome)):
            began = time.time()
            time.sleep(seconds)
            outcome = Outcome(metrics={"val/score": standin.score(0, task.values["evaluate.x"])})
            with lock:
                busy.append((began, time.time()))

    definition = define_sweep(Space(**SPACE), "tiny", None, {})
    with (
        patch("surg.execution.pool.run_trainer", fake_trainer),
        patch("surg.execution.pool.IDLE_SECONDS", 5),
    ):
        run_sweep("s", definition, Budget(trials=workers * rounds, concurrency=workers))
    head.close()
    return utilisation(busy, workers)


def utilisation(busy, workers):
    """Return how busy the workers were, from when all first work until the last trial starts."""

    def busy_count(moment):
        return sum(began <= moment < ended for began, ended in busy)

    starts = sorted(began for began, _ in busy)
    first = next(moment for moment in starts if busy_count(moment) == workers)
    last = starts[-1]
    worked = sum(max(0, min(ended, last) - max(began, first)) for began, ended in busy)
    return {
        "utilisation": worked / (workers * (last - first)),
        "seconds_measured": last - first,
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
