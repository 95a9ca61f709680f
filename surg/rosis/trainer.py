"""The losses and the learner of a text-prompted network.

RoSIS's loss is BCE(existence) + λ (CE₊ + 0.4 CE₋), where CE₊ and CE₋ are the mask losses of
positive and negative prompts.
"""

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
from surg.rosis.model.predictor import PromptPredictor
from surg.rosis.model.text import tokenise_batch
from surg.rosis.sampling import PromptDataset, PromptExample
from surg.training.distributed import mean_over_ranks
from surg.training.learner import Batch, Learner, ParameterGroup
from surg.training.reductions import masked_mean
from surg.training.schedule import Schedule


class PromptSchedule(Schedule):
    encoder_lr_scale: float = Field(1.0, ge=0)
    """The image encoder's learning rate, relative to `lr`."""
    text_lr_scale: float = Field(1.0, ge=0)
    """BERT's learning rate, relative to `lr`."""
    text_layers: int = Field(10, ge=0)
    """How many of BERT's first layers train. Its embeddings are always frozen."""
    mask_weight: float = Field(1.0, gt=0)
    """λ: the weight of the mask loss, relative to the existence loss."""
    negative_weight: float = Field(0.4, ge=0)
    """The weight of negative prompts' mask loss, relative to that of positive ones."""
    clip_norm: float | None = Field(None, gt=0)
    """Clip the gradient to this norm."""


def mixture_logits(mask_logits: Tensor, mixing_logits: Tensor) -> Tensor:
    """Return the logit of the weighted mean of the prompts' probabilities: B × 1 × H × W.

    `mask_logits` is B × prompts × H × W, and `mixing_logits` is B × prompts.
    """
    log_weights = mixing_logits.log_softmax(1)[..., None, None]
    log_foreground = (F.logsigmoid(mask_logits) + log_weights).logsumexp(1)
    log_background = (F.logsigmoid(-mask_logits) + log_weights).logsumexp(1)
    return (log_foreground - log_background)[:, None]


def mask_loss(logits: Tensor, target: Tensor, valid: Tensor, foreground_weight: float) -> Tensor:
    """Return the two-class cross-entropy of the valid pixels. The class weights add up to 2."""
    per_pixel = F.binary_cross_entropy_with_logits(logits, target.float(), reduction="none")
    if foreground_weight == 1:
        return masked_mean(per_pixel, valid)
    weights = torch.where(target, foreground_weight, 2 - foreground_weight)
    weighted_loss = masked_mean(per_pixel * weights, valid)
    mean_weight = mean_over_ranks(masked_mean(weights, valid))
    return weighted_loss / mean_weight.clamp(min=1e-6)


class PromptLearner(Learner):
    """Trains a text-prompted network of any family."""

    token_ids: Tensor  # of the dataset's texts: texts × L
    token_mask: Tensor

    def __init__(
        self,
        predictor: PromptPredictor,
        dataset: PromptDataset,
        schedule: PromptSchedule,
        foreground_weight: float,
        validate: Callable[[], float],
    ) -> None:
        super().__init__()
        self.network: Any = predictor.network
        self._dataset = dataset
        self._schedule = schedule
        self._foreground_weight = foreground_weight
        self._validate = validate
        self.sample_count = len(dataset.samples)
        self.sample_weights = dataset.weights
        token_ids, token_mask = tokenise_batch(predictor.tokenizer, dataset.texts)
        self.register_buffer("token_ids", token_ids, persistent=False)
        self.register_buffer("token_mask", token_mask, persistent=False)

        text_encoder = self.network.text_encoder.requires_grad_(False)
        if text_encoder.config.model_type != "bert":
            self.replayable = False  # transformers' CLIP builds its masks on the host
        elif schedule.text_lr_scale:
            text_encoder.encoder.layer[: schedule.text_layers].requires_grad_(True)
        if not schedule.encoder_lr_scale:
            self.network.image_encoder.requires_grad_(False)

    def batch(self, indices: NDArray[np.int64], rng: np.random.Generator) -> Batch:
        examples = [self._dataset.example(index, rng) for index in indices]
        by_field = zip(*examples, strict=True)
        return {
            name: torch.from_numpy(np.stack(arrays))
            for name, arrays in zip(PromptExample._fields, by_field, strict=True)
        }

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        config = self.network.config
        images = batch["images"]
        labels = batch["labels"][:, None]  # B × 1 × H × W
        prompts, classes, positive = batch["prompts"], batch["classes"], batch["positive"]
        output: PromptOutput = self.network(
            images, self.token_ids[prompts], self.token_mask[prompts]
        )
        logits = resize(output.mask, labels.shape[2:])  # B × prompts × H × W
        if config.mix_prompts:  # a frame's prompts all name one class, and give one mask
            logits = mixture_logits(logits, output.mixing)
            classes, positive = classes[:, :1], positive[:, :1]

        target = labels == classes[..., None, None]
        labelled = labels != IGNORE
        positive_pixels = labelled & positive[..., None, None]
        negative_pixels = labelled & ~positive[..., None, None]
        positive_loss = mask_loss(logits, target, positive_pixels, self._foreground_weight)
        negative_loss = mask_loss(logits, target, negative_pixels, self._foreground_weight)
        mask_weight = self._schedule.mask_weight
        losses = {
            "positive": mask_weight * positive_loss,
            "negative": mask_weight * self._schedule.negative_weight * negative_loss,
        }
        if config.existence != "none":
            losses["existence"] = F.binary_cross_entropy_with_logits(
                output.existence, positive.float()
            )
        if config.reconstruction:
            misclassified = ((logits > 0) != target) & labelled
            per_frame = self.network.reconstruction_loss(images, misclassified[:, 0])
            losses["reconstruction"] = per_frame.mean()
        return losses

    def parameter_groups(self) -> list[ParameterGroup]:
        """Give each encoder its learning rate, and no weight decay on its norms and positions."""
        encoder_lr_scales = {
            "image_encoder": self._schedule.encoder_lr_scale,
            "text_encoder": self._schedule.text_lr_scale,
        }
        groups: dict[tuple[float, bool], list[nn.Parameter]] = {}
        for name, parameter in self.network.named_parameters():
            module_name = name.partition(".")[0]
            lr_scale = encoder_lr_scales.get(module_name, 1.0)
            is_norm_or_position = "norm" in name.lower() or "position" in name
            weight_decay = not (module_name in encoder_lr_scales and is_norm_or_position)
            groups.setdefault((lr_scale, weight_decay), []).append(parameter)
        return [
            ParameterGroup(parameters, lr_scale, weight_decay)
            for (lr_scale, weight_decay), parameters in groups.items()
        ]

    def validate(self) -> float:
        return self._validate()

    def after_backward(self) -> None:
        if self._schedule.clip_norm:
            nn.utils.clip_grad_norm_(self.parameters(), self._schedule.clip_norm, foreach=True)
