"""NeST (Xie et al. 2024): new classifier rows start as a tuned transformation of the old ones."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor, nn

from surg.continual.losses import merge_unlabelled_into_background, one_hot, unbiased_cross_entropy
from surg.continual.method import StepContext
from surg.continual.methods._layered import Layered
from surg.digests import derive_seed
from surg.models.deeplab import upsample
from surg.training.learner import Batch, Learner, ParameterGroup
from surg.training.loop import fit

TINY = 1e-12


def channel_importance(lesson: StepContext) -> Tensor:
    """New classes × old rows × channels: how often a channel speaks for a row on a new class."""
    assert lesson.teacher is not None
    rows, new_count = lesson.teacher.head.classifier.weight.flatten(1), len(lesson.step.new)
    sums, areas = rows.new_zeros(new_count, *rows.shape), rows.new_zeros(new_count)
    for output, labels in lesson.survey(lesson.teacher):
        new = one_hot(labels, len(lesson.step.channels))[:, -new_count:]
        # Each feature counts by the share of its cell in the class, so thin classes are not lost.
        cover = F.interpolate(new.float(), output.features.shape[2:], mode="area")
        votes = cover[:, :, None] * output.coarse_logits.softmax(1)[:, None]
        sums += torch.einsum("bnohw,bchw->noc", votes, (output.features > 0).float())
        areas += cover.sum((0, 2, 3))
    # Features follow a ReLU, so a product with a weight is positive only where both are.
    return sums * (rows > 0) / areas.clamp(min=TINY)[:, None, None]


def _rescaled(values: Tensor, size: Tensor, wanted: Tensor) -> Tensor:
    return values * wanted / size.clamp(min=TINY)


class RowTuner(Learner):
    """Learns the new rows as combinations of the old ones, on the frozen teacher's features."""

    def __init__(self, lesson: StepContext, importance: Tensor) -> None:
        super().__init__()
        self._lesson, self.sample_count = lesson, lesson.frame_count
        self._old_count = lesson.step.old_channel_count
        weight, bias = (tensor.detach() for tensor in self._classifier())
        self._old_rows = weight[: self._old_count].flatten(1).clone()
        self._old_bias = bias[: self._old_count].clone()
        self.importance = nn.Parameter(importance)
        self.projection = nn.Parameter(importance.sum(2, keepdim=True).softmax(1))
        self.new_bias = nn.Parameter(bias[self._old_count :].clone())
        self.background_scale = nn.Parameter(torch.ones_like(self._old_rows[:1]))

    def _classifier(self) -> tuple[Tensor, Tensor]:
        classifier = self._lesson.student.head.classifier
        assert classifier.bias is not None
        return classifier.weight, classifier.bias

    def _background_row(self) -> Tensor:
        return self.background_scale * self._old_rows[:1]

    def _new_rows(self) -> Tensor:
        return (self.projection * self.importance * self._old_rows).sum(1)

    def batch(self, indices: NDArray[np.int64], rng: np.random.Generator) -> Batch:
        images, labels = self._lesson.read(indices)
        unlabelled = torch.from_numpy(self._lesson.unlabelled[indices])
        return {"images": images, "labels": labels, "unlabelled": unlabelled}

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        assert self._lesson.teacher is not None
        output = self._lesson.teacher(batch["images"])
        with torch.autocast(output.features.device.type, enabled=False):
            rows = torch.cat([self._background_row(), self._old_rows[1:], self._new_rows()])
            bias = torch.cat([self._old_bias, self.new_bias])
            coarse = F.conv2d(output.features.float(), rows[..., None, None], bias)
            logits = upsample(
                merge_unlabelled_into_background(coarse, batch["unlabelled"]).contiguous(),
                output.size,
            )
            loss = unbiased_cross_entropy(logits, batch["labels"], self._old_count)
        return {"cross_entropy": loss}

    def parameter_groups(self) -> list[ParameterGroup]:
        return [ParameterGroup(list(self.parameters()), self._lesson.schedule.classifier_lr_scale)]

    @torch.no_grad()
    def install(self) -> None:
        """Write the rows into the student, at the scale of the old ones."""
        weight, bias = self._classifier()
        rows, old_norms = weight[..., 0, 0], self._old_rows.norm(dim=1)
        background, new = self._background_row(), self._new_rows()
        rows[:1] = _rescaled(background, background.norm(), old_norms[0])
        rows[self._old_count :] = _rescaled(new, new.norm(dim=1).mean(), old_norms.mean())
        new_bias = _rescaled(self.new_bias, self.new_bias.norm(), self._old_bias.norm())
        bias[self._old_count :] = new_bias


class NeST(Layered):
    class Config(Layered.Config):
        epochs: int = Field(5, ge=0)
        """Of the tuning, within the step's `min_updates` and `max_updates`. 0 skips it."""

    version = Layered.version + 1
    config: Config

    def prepare(self) -> None:
        super().prepare()
        lesson, session = self.lesson, self.lesson.session
        tuner = RowTuner(lesson, channel_importance(lesson))
        if self.config.epochs:
            seed, label = derive_seed(session.seed, "nest"), f"{session.label}: new rows"
            schedule = lesson.schedule.model_copy(update={"epochs": self.config.epochs})
            aside = replace(session, seed=seed, label=label, checkpoint=None, pruner=None)
            fit(tuner, schedule, aside)
        tuner.install()


METHOD = NeST
