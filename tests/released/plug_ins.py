"""A method and a pipeline as a user of release e274b21 wrote them, from that release's docs.

Never change this file to suit later code: it stands for the plug-ins that users have.
"""

from dataclasses import replace
from typing import ClassVar

import numpy as np
import torch
from pydantic import Field
from safetensors.numpy import save_file

from surg.continual.losses import unbiased_cross_entropy
from surg.continual.method import Method
from surg.errors import UserError
from surg.metrics.counts import COUNTS_FILE
from surg.pipeline.recipe import Recipe
from surg.pipeline.stage import Node, Stage
from surg.settings import Settings
from surg.training.reductions import masked_mean


class EveryHook(Method):
    """Uses each member that the docs list, and shows what it saw as loss terms."""

    class Config(Settings):
        weight: float = Field(0.5, ge=0)

    version = 1
    base_method = "ft"
    needs_teacher = True
    replayable = False

    @classmethod
    def course(cls, config, steps, base_schedule):
        shorter = base_schedule.model_copy(update={"max_updates": 3})
        return replace(super().course(config, steps, base_schedule), base_schedule=shorter)

    def prepare(self):
        lesson = self.lesson
        images, labels = lesson.read(np.arange(1))
        assert images.shape[0] == labels.shape[0] == 1
        surveyed = sum(len(labels) for _output, labels in lesson.survey(lesson.teacher))
        self.register_buffer("surveyed", torch.tensor(float(surveyed)))
        self.register_buffer("earlier_steps", lesson.carried.get("steps", torch.zeros(())))
        self.register_buffer("backward_passes", torch.zeros(()))

    def inputs(self, images, labels):
        return images.flip(-1), labels.flip(-1)

    def losses(self, student, teacher, labels):
        old_count = self.lesson.step.old_channel_count
        assert student.coarse_logits.shape[1] == student.logits.shape[1] > old_count
        drift = (student.logits[:, :old_count] - teacher.logits).square().mean(dim=1)
        return {
            "cross_entropy": unbiased_cross_entropy(student.logits, labels, old_count),
            "drift": self.config.weight * masked_mean(drift, labels == 0),
            "surveyed": self.surveyed,
            "earlier_steps": self.earlier_steps,
            "backward_passes": self.backward_passes.clone(),
        }

    def after_backward(self):
        assert any(weight.grad is not None for weight in self.lesson.student.parameters())
        self.backward_passes += 1

    def finish(self):
        return self.lesson.student

    def carry(self):
        return {"steps": self.earlier_steps + 1}


class Guess(Settings):
    x: float = 0.5


class Choose(Stage):
    version = 1

    guess: Guess

    def run(self, job):
        (job.folder / "x").write_text(str(self.guess.x))


class Score(Stage):
    version = 1
    light = True

    class_count: int

    def run(self, job):
        x = float(job.parents["choose"].path("x").read_text())
        job.metrics["val/score"] = 100 - 100 * abs(x - 0.3)
        confusion = np.eye(self.class_count, dtype=np.int64)[None]
        save_file({"videos": np.arange(1), "confusion": confusion}, job.folder / COUNTS_FILE)


class Guessing(Recipe):
    pipeline = "guessing"
    presets: ClassVar[dict] = {"demo": {}, "small": {}}

    choose: Guess = Guess()

    def plan(self, dataset, precision):
        if self.choose.x < 0:
            raise UserError("choose.x must not be negative.")
        return [
            Node("choose", Choose(guess=self.choose)),
            Node("evaluate", Score(class_count=len(dataset.classes)), {"choose": "choose"}),
        ]

    def metric_names(self, dataset):
        return ["val/score"]
