"""LwF-MC (Rebuffi et al. 2017): a sigmoid per class, with the teacher's as soft targets."""

import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from surg.continual.losses import one_hot
from surg.continual.method import Method
from surg.data.store.dataset import IGNORE
from surg.models.network import Output
from surg.settings import Settings
from surg.training.reductions import masked_mean


def summed_binary_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Return each pixel's binary cross-entropy, summed over the channels that `targets` has."""
    logits = logits[:, : targets.shape[1]]
    targets = targets.to(logits.dtype)
    return F.binary_cross_entropy_with_logits(logits, targets, reduction="none").sum(1)


class LwFMC(Method):
    class Config(Settings):
        distillation: float = Field(10.0, ge=0)
        """Weight of the distillation, which is a sum over the old channels."""

    base_method = "lwf_mc"  # the outputs are sigmoids from the start
    incremental_only_options = ("distillation",)
    config: Config

    def losses(self, student: Output, teacher: Output | None, labels: Tensor) -> dict[str, Tensor]:
        logits = student.logits
        per_pixel = summed_binary_cross_entropy(logits, one_hot(labels, logits.shape[1]))
        losses = {"binary_cross_entropy": masked_mean(per_pixel, labels != IGNORE)}
        if teacher is not None:
            logit_loss = summed_binary_cross_entropy(logits, teacher.logits.sigmoid()).mean()
            losses["distillation"] = self.config.distillation * logit_loss
        return losses


METHOD = LwFMC
