"""Measures the driver's own time per trial and its memory, at 200 trials and at 2,000.

    python -m benchmarks.driver_scale dwf
    python -m benchmarks.driver_scale joint

The proposer, the record and the driver are real. Scores are made up, and Ray and MLflow are absent.
"""

import argparse
import os
import time
from statistics import fmean
from tempfile import TemporaryDirectory
from unittest.mock import Mock

import psutil

from surg.data.phantom import make_phantom
from surg.digests import derive_seed
from surg.execution.task import Outcome
from surg.progress import console, ignore_progress
from surg.search.driver import Budget, Driver
from surg.search.record import open_as_driver
from surg.search.space_loading import define_sweep, read_space, space_file

REPORT_AT = (200, 2000)  # trials
TRIALS_AVERAGED = 100
STAGE_SECONDS = {"incremental-1": 15.0, "blend": 1.0, "rebalance": 5.0, "evaluate": 0.1}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("space")
    space = read_space(space_file(parser.parse_args().space))
    make_phantom("few", {"train": 1, "val": 1})
    definition = define_sweep(space, "few", "demo", {})
    console.quiet = True
    seconds = []  # of each trial
    with open_as_driver("scale", definition) as record:
        no_mlflow = Mock(queue_trial=lambda trial: None)
        driver = Driver(record, Budget(trials=REPORT_AT[-1]), no_mlflow, ignore_progress)
        started = time.process_time()
        while task := driver.next_task():
            noise = (derive_seed(key, task.values[key]) / 2**63 for key in space.params)
            metrics = {f"val/other{n}": 0.0 for n in range(30)} | {task.metric: 50 + sum(noise)}
            driver.finish(task.number, Outcome(metrics=metrics, stage_seconds=STAGE_SECONDS))
            now = time.process_time()
            seconds.append(now - started)
            started = now
            if len(seconds) in REPORT_AT:
                milliseconds = 1000 * fmean(seconds[-TRIALS_AVERAGED:])
                megabytes = psutil.Process().memory_info().rss / 1e6
                print(f"{len(seconds)} trials: {milliseconds:.1f} ms each, {megabytes:.0f} MB")


if __name__ == "__main__":
    with TemporaryDirectory() as home:
        os.environ["SURG_HOME"] = home
        main()
