"""Runs a sweep with Ray Tune as Ray's guides show, for comparison with surg's.

It uses `OptunaSearch`, a `TorchTrainer` per trial, and `MLflowLoggerCallback`. Each trial does the
same work as in `benchmarks.by_hand`.

    python -m benchmarks.stock JOB_FILE
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measure import ROOT
from surg.execution.local import LOCAL_HEAD, LocalHead, free_port


def train_func(config):
    import ray.train
    import torch

    from benchmarks.by_hand import bench_for

    torch.set_num_threads(os.cpu_count())
    job = config["job"]
    value = bench_for(job).score(job["configurations"][config["number"]])
    ray.train.report({"miou": value, "number": config["number"], "end": time.time()})


def main(job_file):
    os.environ.update(LOCAL_HEAD | {"PYTHONPATH": str(ROOT)})
    import ray
    from ray import train, tune
    from ray.air.integrations.mlflow import MLflowLoggerCallback
    from ray.train.torch import TorchTrainer
    from ray.tune.integration.ray_train import TuneReportCallback
    from ray.tune.search.optuna import OptunaSearch

    job = json.loads(Path(job_file).read_text())
    scratch = tempfile.mkdtemp(dir=Path(job_file).parent)
    count = len(job["configurations"])

    def train_driver(config):
        TorchTrainer(
            train_func,
            train_loop_config=config | {"job": job},
            scaling_config=train.ScalingConfig(num_workers=1),
            run_config=train.RunConfig(
                name=f"train-{tune.get_context().get_trial_id()}",
                storage_path=scratch,
                callbacks=[TuneReportCallback()],
            ),
        ).fit()

    os.chdir(scratch)  # MLflow puts artifacts in the working folder
    head = LocalHead("--include-dashboard=true", f"--dashboard-port={free_port(0)}")
    head.wait_until_started()
    ray.init(head.address)
    results = tune.Tuner(
        train_driver,
        param_space={"number": tune.randint(0, count)},
        tune_config=tune.TuneConfig(
            metric="miou",
            mode="max",
            num_samples=count,
            max_concurrent_trials=1,  # more would deadlock two cores
            search_alg=OptunaSearch(points_to_evaluate=[{"number": n} for n in range(count)]),
        ),
        run_config=tune.RunConfig(
            storage_path=scratch,
            callbacks=[
                MLflowLoggerCallback(f"sqlite:///{scratch}/mlflow.db", experiment_name="stock")
            ],
        ),
    ).fit()
    rows = sorted((result.metrics for result in results), key=lambda row: row["number"])
    ray.shutdown()
    values = [row["miou"] for row in rows]
    ends = [row["end"] for row in rows]
    print(json.dumps({"values": values, "ends": ends}))


if __name__ == "__main__":
    main(sys.argv[1])
