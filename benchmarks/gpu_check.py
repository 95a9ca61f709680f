"""Check every trainer on CUDA against the CPU, then time the `paper` sizes on random weights.

    python -m benchmarks.gpu_check

It needs no Ray, Optuna, MLflow or download.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from benchmarks import training_speed
from surg.engine.entry import VIEWS
from surg.engine.stage import BaseJob
from surg.pipeline.runner import Runner
from surg.pipeline.workspace import Workspace
from surg.recipes.features import FEATURES
from tests.support import make_tiny
from tests.training.cases import CASES, disable_dropout, plan_for_case

UPDATES = 8  # past the eager warm-up, so that replayed CUDA graphs are compared too
LOSS_TOLERANCE = 0.02  # relative; rounding grows with each update
SCORE_TOLERANCE = 0.05  # in points, as at promotion


def largest_errors(case, device):
    """Return the largest relative loss error and the largest score error, against the CPU.

    Each stage starts from the CPU's results for its parents, so that errors do not add up.
    """
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    register_module_forward_pre_hook(disable_dropout)
    cpu_runner = Runner(workspace=Workspace(torch.device("cpu")))
    on_cpu = cpu_runner.run(plan_for_case(case, UPDATES)).entries
    runner = Runner(workspace=Workspace(torch.device(device)))
    loss_error = score_error = 0.0
    for precision in ("float32", "bfloat16"):
        for node in plan_for_case(case, UPDATES, precision)[1:]:
            if node.name == FEATURES:  # it can write its files only within the stage cache
                continue
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, VIEWS).mkdir()
                job = BaseJob(
                    name=node.name,
                    parents=node.parent_entries(on_cpu),
                    folder=Path(folder),
                    checkpoint=Path(folder, "checkpoint"),
                    report=runner.report,
                )
                runner.run_stage(node, job)  # raises if a loss is not finite
            expected = on_cpu[node.name].manifest
            if precision == "float32" and "loss" in job.curves:
                losses = np.array(job.curves["loss"])[:, 1]
                cpu_losses = np.array(expected.curves["loss"])[:, 1]
                loss_error = max(loss_error, np.abs(losses / cpu_losses - 1).max())
            if node.name == "evaluate":
                errors = [
                    abs(job.metrics[name] - value) for name, value in expected.metrics.items()
                ]
                score_error = max(score_error, *errors)
    return loss_error, score_error


def check_all(device):
    """Print each case's errors, and return whether all are within the tolerances."""
    passed = True
    spawn = multiprocessing.get_context("spawn")
    make_tiny()
    with ProcessPoolExecutor(os.cpu_count(), spawn, max_tasks_per_child=1) as pool:
        futures = {case: pool.submit(largest_errors, case, device) for case in CASES}
        for case, future in futures.items():
            try:
                loss, score = future.result()
                agrees = loss <= LOSS_TOLERANCE and score <= SCORE_TOLERANCE
                print(
                    f"{case:10} loss {loss:.1e}  score {score:.1e}  {'ok' if agrees else 'DIFFERS'}"
                )
            except Exception as error:
                agrees = False
                print(f"{case:10} FAILED\n{''.join(traceback.format_exception(error))[-1500:]}")
            passed &= agrees
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--no-timing", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        os.environ["SURG_HOME"] = home
        passed = check_all(options.device)
    if not options.no_timing:
        training_speed.main(["--preset", "paper"])
    sys.exit(not passed)


if __name__ == "__main__":
    main()
