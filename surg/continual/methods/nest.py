"""NeST (Xie et al. 2024): new classifier rows start as a tuned transformation of the old ones."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor, nn

from surg.continual.batches import maps_in, named_maps
from surg.continual.losses import merge_unlabelled_into_background, one_hot, unbiased_cross_entropy
from surg.continual.method import StepContext
from surg.continual.methods._wrapper import WrapperMethod
from surg.digests import derive_seed
from surg.models.network import upsample_logits
from surg.training.learner import Batch, Learner, ParameterGroup
from surg.training.loop import fit

EPSILON = 1e-12


def feature_importance(context: StepContext) -> Tensor:
    """Return NeST's initial importance matrices (new classes × old rows × features).

    Each value is how often, on the pixels of a new class, a feature adds to an old row's logit.
    Pixels count by the teacher's probability for that row.
    """
    assert context.teacher is not None
    old_rows = context.teacher.head.classifier.weight.flatten(1)  # old rows × features
    new_count = len(context.step.new)
    signs = old_rows.sign()
    sums = old_rows.new_zeros(new_count, *old_rows.shape)
    areas = old_rows.new_zeros(new_count)
    for output, labels in context.survey(context.teacher):
        new_masks = one_hot(labels, len(context.step.channels))[:, -new_count:]
        # Shrinking the masks by area, and not by sampling, keeps thin instruments.
        coverage = F.interpolate(new_masks.float(), output.features.shape[2:], mode="area")
        probabilities = output.coarse_logits.softmax(1)
        weights = coverage[:, :, None] * probabilities[:, None]  # batch × new × old × h × w
        # A feature adds to a logit where it has its weight's sign. After a ReLU, none is negative.
        for sign in (1, -1):
            has_sign = (sign * output.features > 0).float()  # batch × features × h × w
            sums += torch.einsum("bnohw,bfhw->nof", weights, has_sign) * (signs == sign)
        areas += coverage.sum((0, 2, 3))
    return sums / areas.clamp(min=EPSILON)[:, None, None]


def _rescale(values: Tensor, norm: Tensor, target_norm: Tensor) -> Tensor:
    return values * target_norm / norm.clamp(min=EPSILON)


class RowTuner(Learner):
    """Learns the new classifier rows as combinations of the old ones, on the teacher's features."""

    def __init__(self, context: StepContext, importance: Tensor) -> None:
        super().__init__()
        self.sample_count = context.frame_count
        self._context = context
        self._old_count = context.step.old_channel_count
        weight, bias = (parameter.detach() for parameter in self._classifier_parameters())
        self._old_rows = weight[: self._old_count].flatten(1).clone()  # old rows × features
        self._old_bias = bias[: self._old_count].clone()
        self.importance = nn.Parameter(importance)  # new classes × old rows × features
        self.projection = nn.Parameter(importance.sum(2, keepdim=True).softmax(1))
        self.new_bias = nn.Parameter(bias[self._old_count :].clone())
        self.background_scale = nn.Parameter(torch.ones_like(self._old_rows[:1]))

    def _classifier_parameters(self) -> tuple[Tensor, Tensor]:
        classifier = self._context.student.head.classifier
        assert classifier.bias is not None
        return classifier.weight, classifier.bias

    def _background_row(self) -> Tensor:
        return self.background_scale * self._old_rows[:1]

    def _new_rows(self) -> Tensor:
        return (self.projection * self.importance * self._old_rows).sum(1)

    def batch(self, indices: NDArray[np.int64], rng: np.random.Generator) -> Batch:
        images, labels = self._context.read(indices)
        unlabelled = torch.from_numpy(self._context.unlabelled[indices])
        batch = {"labels": labels, "unlabelled": unlabelled}
        encoder = self._context.student.backbone
        # Stored features go in the batch, since workers split it and a CUDA graph copies it.
        return batch | (named_maps(encoder(images)) if encoder.spec.frozen else {"images": images})

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        teacher = self._context.teacher
        assert teacher is not None
        maps = maps_in(batch) or teacher.backbone(batch["images"])
        output = teacher.head(maps, batch["labels"].shape[1:])
        with torch.autocast(output.features.device.type, enabled=False):
            rows = torch.cat([self._background_row(), self._old_rows[1:], self._new_rows()])
            bias = torch.cat([self._old_bias, self.new_bias])
            coarse_logits = F.conv2d(output.features.float(), rows[..., None, None], bias)
            merged = merge_unlabelled_into_background(coarse_logits, batch["unlabelled"])
            logits = upsample_logits(merged, output.size)
            loss = unbiased_cross_entropy(logits, batch["labels"], self._old_count)
        return {"cross_entropy": loss}

    def parameter_groups(self) -> list[ParameterGroup]:
        return [ParameterGroup(list(self.parameters()), self._context.schedule.classifier_lr_scale)]

    @torch.no_grad()
    def copy_to_student(self) -> None:
        """Write the tuned rows into the student's classifier, scaled to the old rows' norms."""
        weight, bias = self._classifier_parameters()
        rows = weight[..., 0, 0]  # a view: channels × features
        old_norms = self._old_rows.norm(dim=1)
        background = self._background_row()
        new_rows = self._new_rows()
        rows[:1] = _rescale(background, background.norm(), old_norms[0])
        rows[self._old_count :] = _rescale(new_rows, new_rows.norm(dim=1).mean(), old_norms.mean())
        new_bias = _rescale(self.new_bias, self.new_bias.norm(), self._old_bias.norm())
        bias[self._old_count :] = new_bias


class NeST(WrapperMethod):
    class Config(WrapperMethod.Config):
        epochs: int = Field(5, ge=0)
        """Epochs of tuning, within the step's `min_updates` and `max_updates`. 0 skips it."""

    version = WrapperMethod.version + 1
    config: Config

    def prepare(self) -> None:
        super().prepare()
        tuner = RowTuner(self.lesson, feature_importance(self.lesson))
        if self.config.epochs:
            schedule = self.lesson.schedule.model_copy(update={"epochs": self.config.epochs})
            training = self.lesson.training
            tuning = replace(
                training,
                seed=derive_seed(training.seed, "nest"),
                label=f"{training.label}: new rows",
                checkpoint=None,
                pruner=None,
            )
            fit(tuner, schedule, tuning)
        tuner.copy_to_student()


METHOD = NeST
