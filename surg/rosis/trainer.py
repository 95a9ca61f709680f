"""Training a text-prompted network: L = BCE(p, y) + λ (CE₊ + 0.4 CE₋)."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor, nn

from surg.data.store.dataset import IGNORE
from surg.rosis.model.layers import resize
from surg.rosis.model.network import PromptOutput
from surg.rosis.model.prompter import Prompter
from surg.rosis.model.text import tokenise
from surg.rosis.pairs import Example, Pairs
from surg.training.learner import Batch, Learner, ParameterGroup
from surg.training.ranks import rank_mean
from surg.training.reductions import masked_mean
from surg.training.schedule import Schedule


class PromptSchedule(Schedule):
    encoder_lr_scale: float = Field(1.0, ge=0)
    """The image encoder's rate, relative to `lr`."""
    text_lr_scale: float = Field(1.0, ge=0)
    """BERT's rate, relative to `lr`."""
    text_layers: int = Field(10, ge=0)
    """How many of BERT's first layers train. Its embeddings never do."""
    mask_weight: float = Field(1.0, gt=0)
    """λ: the mask loss, relative to the existence loss."""
    negative_weight: float = Field(0.4, ge=0)
    """The mask loss of negatives, relative to that of positives."""
    clip_norm: float | None = Field(None, gt=0)
    """A limit on the gradient's norm."""


def mixed_logits(logits: Tensor, trust: Tensor) -> Tensor:
    """The logit of the weighted mean of frames × prompts × pixels probabilities."""
    weights = trust.log_softmax(1)[..., None, None]
    inside, outside = ((F.logsigmoid(sign * logits) + weights).logsumexp(1) for sign in (1, -1))
    return (inside - outside)[:, None]


def mask_loss(logits: Tensor, target: Tensor, counted: Tensor, foreground_weight: float) -> Tensor:
    """Two-class cross-entropy over the counted pixels. The class weights add up to 2."""
    error = F.binary_cross_entropy_with_logits(logits, target.float(), reduction="none")
    if foreground_weight == 1:
        return masked_mean(error, counted)
    weights = torch.where(target, foreground_weight, 2 - foreground_weight)
    return masked_mean(error * weights, counted) / rank_mean(masked_mean(weights, counted)).clamp(
        min=1e-6
    )


class PromptLearner(Learner):
    tokens: Tensor
    real: Tensor

    def __init__(
        self,
        prompter: Prompter,
        pairs: Pairs,
        schedule: PromptSchedule,
        foreground_weight: float,
        validate: Callable[[], float],
    ) -> None:
        super().__init__()
        self.network: Any = prompter.network
        self._validate = validate
        self._pairs, self._schedule, self._foreground_weight = pairs, schedule, foreground_weight
        self.sample_count, self.sample_weights = len(pairs.samples), pairs.weights
        tokens, real = tokenise(prompter.tokenizer, pairs.texts)
        self.register_buffer("tokens", tokens, persistent=False)
        self.register_buffer("real", real, persistent=False)
        text_encoder = self.network.text_encoder.requires_grad_(False)
        if text_encoder.config.model_type != "bert":
            self.replayable = False  # transformers' CLIP builds its masks on the host
        elif schedule.text_lr_scale:
            text_encoder.encoder.layer[: schedule.text_layers].requires_grad_(True)
        if not schedule.encoder_lr_scale:
            self.network.image_encoder.requires_grad_(False)

    def batch(self, indices: NDArray[np.int64], rng: np.random.Generator) -> Batch:
        columns = zip(*(self._pairs.example(index, rng) for index in indices), strict=True)
        return {
            name: torch.from_numpy(np.stack(column))
            for name, column in zip(Example._fields, columns, strict=True)
        }

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        images, labels, prompts = batch["images"], batch["labels"][:, None], batch["prompts"]
        answer: PromptOutput = self.network(images, self.tokens[prompts], self.real[prompts])
        logits, classes = resize(answer.mask, labels.shape[2:]), batch["classes"]
        positive, blueprint = batch["positive"], self.network.blueprint
        if blueprint.mix_prompts:
            logits = mixed_logits(logits, answer.trust)
            classes, positive = classes[:, :1], positive[:, :1]
        target, scored = labels == classes[..., None, None], labels != IGNORE
        weight, groups = self._schedule.mask_weight, positive[..., None, None]
        losses = {
            name: scale * mask_loss(logits, target, scored & group, self._foreground_weight)
            for name, scale, group in (
                ("positive", weight, groups),
                ("negative", weight * self._schedule.negative_weight, ~groups),
            )
        }
        if blueprint.existence != "none":
            losses["existence"] = F.binary_cross_entropy_with_logits(
                answer.existence, positive.float()
            )
        if blueprint.reconstruction:
            wrong = ((logits > 0) != target) & scored
            losses["reconstruction"] = self.network.reconstruction_error(images, wrong[:, 0]).mean()
        return losses

    def parameter_groups(self) -> list[ParameterGroup]:
        encoders = {
            "image_encoder": self._schedule.encoder_lr_scale,
            "text_encoder": self._schedule.text_lr_scale,
        }
        groups: dict[tuple[float, bool], list[nn.Parameter]] = {}
        for name, weight in self.network.named_parameters():
            part = name.partition(".")[0]
            exempt = part in encoders and ("norm" in name.lower() or "position" in name)
            groups.setdefault((encoders.get(part, 1.0), not exempt), []).append(weight)
        return [ParameterGroup(weights, *kind) for kind, weights in groups.items()]

    def validate(self) -> float:
        return self._validate()

    def after_backward(self) -> None:
        if self._schedule.clip_norm:
            nn.utils.clip_grad_norm_(self.parameters(), self._schedule.clip_norm, foreach=True)
