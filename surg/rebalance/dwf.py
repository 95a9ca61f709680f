"""Dynamic Weight Fusion: give back a little of what rebalancing changed most."""

from typing import Literal

import torch
from pydantic import Field
from torch import nn

from surg.models.weights import Weights
from surg.settings import Settings


class FuseSettings(Settings):
    mode: Literal["weighted", "replace", "literal", "none"] = "weighted"
    """θ_re + λ·Δ on the top-k entries; the same with λ = 1; θ_ori − λ·Δ on them; or θ_re."""
    top_k: float = Field(0.1, gt=0, le=1)
    """The share of the head's parameters that is fused, by largest |Δ|, where Δ = θ_ori − θ_re."""
    strength: float = Field(0.01, ge=0, le=1, alias="lambda")
    """λ: how far the chosen parameters move."""

    def effective(self) -> "FuseSettings":
        """The same fusion, spelt one way, so that equal fusions share a stage."""
        if self.mode == "none":
            return FuseSettings(mode="none")
        if self.mode == "replace":
            return self.model_copy(update={"mode": "weighted", "strength": 1.0})
        return self


class Fusion:
    """Ranks the differences once, for any number of settings."""

    def __init__(self, original: nn.Module, rebalanced: nn.Module) -> None:
        self._original, self._rebalanced = original.state_dict(), rebalanced.state_dict()
        self._differences = {
            name: self._original[name] - self._rebalanced[name]
            for name, _ in rebalanced.named_parameters()
        }
        sizes = torch.cat([change.abs().flatten() for change in self._differences.values()])
        self._ranked = sizes.sort(descending=True).values

    def weights(self, settings: FuseSettings) -> Weights:
        """Buffers, such as batch-norm statistics, stay those of the model that is adjusted."""
        settings = settings.effective()
        if settings.mode == "none":
            return self._rebalanced
        threshold = self._ranked[max(1, round(settings.top_k * len(self._ranked))) - 1]
        start, step = (self._rebalanced, settings.strength)
        if settings.mode == "literal":
            start, step = (self._original, -settings.strength)
        return start | {
            name: start[name] + step * torch.where(change.abs() >= threshold, change, 0)
            for name, change in self._differences.items()
        }
