"""A pipeline whose stages only take time, or fail on request, for tests of sweeps and workers.

`install` makes it known to other processes, the way a package's entry point would.
"""

import errno
import math
import os
import signal
import time
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from safetensors.numpy import save_file

from surg.metrics.counts import COUNTS_FILE
from surg.pipeline.recipe import Recipe
from surg.pipeline.stage import Node, Stage
from surg.settings import Settings
from tests.support import write_entry_points

LOG_VARIABLE = "SURG_STANDIN_LOG"  # a file that gets a line for each stage that starts


def install(folder):
    """Register the pipeline in `folder`, and return the PYTHONPATH that finds it."""
    write_entry_points(folder, "standin", "[surg.pipelines]\nstandin = tests.standin:StandIn\n")
    return os.pathsep.join([str(folder), str(Path(__file__).parents[1])])


def log(*words):
    if path := os.environ.get(LOG_VARIABLE):
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES") or "-"
        with Path(path).open("a") as file:
            print(*words, os.getpid(), gpus, file=file)


class Work(Settings):
    """With the fault "checkpoint", a training saves one, and from it has no work left."""

    x: float = 0.5
    seconds: float = 0.0
    fault: str = "none"


class Train(Stage):
    version = 1

    work: Work

    def run(self, job):
        log("train", self.work.x)
        resumed = job.checkpoint.exists()
        if self.work.fault == "checkpoint" and not resumed:
            job.checkpoint.write_text("halfway")
            job.checkpoint_saved()
            log("checkpoint", self.work.x)
        if self.work.fault == "slow":
            for update in range(10**6):
                time.sleep(0.1)
                job.report("train", update, 10**6)
        if not resumed:
            time.sleep(self.work.seconds)
        if job.pruner:
            job.pruner.check(1, 2, score(self.work.x, 0.7))
        (job.folder / "weights").write_text(str(self.work.x))


class Score(Stage):
    version = 1
    light = True

    work: Work
    class_count: int
    video: int

    def run(self, job):
        log("evaluate", self.work.fault)
        time.sleep(self.work.seconds)
        trained = float(job.parents["train"].path("weights").read_text())
        if self.work.fault == "raise":
            raise ValueError("planted at postgresql://me:hunter2@db/x")
        if self.work.fault == "memory":
            raise torch.OutOfMemoryError("planted")
        if self.work.fault == "disk" and os.environ.get("SURG_STANDIN_DISK_FULL"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if (
            self.work.fault == "storage"
            and not (once := Path(os.environ[LOG_VARIABLE] + "-once")).exists()
        ):
            once.touch()
            raise OSError("the bucket did not answer")
        if self.work.fault == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        value = math.nan if self.work.fault == "nan" else score(trained, self.work.x)
        job.metrics["val/score"] = value
        confusion = np.eye(self.class_count, dtype=np.int64)[None]
        save_file(
            {"videos": np.array([self.video]), "confusion": confusion}, job.folder / COUNTS_FILE
        )


def score(trained, x):
    return 100 - 50 * abs(trained - 0.3) - 50 * abs(x - 0.7)


class StandIn(Recipe):
    pipeline = "standin"
    presets: ClassVar[dict[str, dict[str, Any]]] = {"demo": {}, "small": {}}

    train: Work = Work()
    evaluate: Work = Work()

    def plan(self, dataset, precision):
        video = self.cv_fold[0] if self.cv_fold else 0
        evaluate = Score(work=self.evaluate, class_count=len(dataset.classes), video=video)
        return [
            Node("train", Train(work=self.train)),
            Node("evaluate", evaluate, {"train": "train"}),
        ]

    def metric_names(self, dataset):
        return ["val/score"]
