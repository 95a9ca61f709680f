"""Dynamic Weight Fusion: moves the weights that rebalancing changed most part of the way back.

θ_ori is the head before rebalancing, θ_re is the head after it, and Δ = θ_ori − θ_re.
"""

from typing import Literal

import torch
from pydantic import Field
from torch import nn

from surg.models.weights import Weights
from surg.settings import Settings


class FuseSettings(Settings):
    mode: Literal["weighted", "replace", "literal", "none"] = "weighted"
    """`weighted` gives θ_re + λ·Δ on the top-k parameters, and `replace` the same with λ = 1.
    `literal` gives θ_ori − λ·Δ on them, and `none` keeps θ_re."""
    top_k: float = Field(0.1, gt=0, le=1)
    """The share of the head's parameters that is fused, by largest |Δ|, where Δ = θ_ori − θ_re."""
    strength: float = Field(0.01, ge=0, le=1, alias="lambda")
    """λ: how far the chosen parameters move."""

    def effective(self) -> "FuseSettings":
        """Return the canonical form of these settings, so that equal fusions share a cache key."""
        if self.mode == "none":
            return FuseSettings(mode="none")
        if self.mode == "replace":
            return self.model_copy(update={"mode": "weighted", "strength": 1.0})
        return self


class Fusion:
    """Fuses two heads. It sorts their differences once, for use with any number of settings."""

    def __init__(self, original: nn.Module, rebalanced: nn.Module) -> None:
        self._original = original.state_dict()
        self._rebalanced = rebalanced.state_dict()
        self._deltas = {
            name: self._original[name] - self._rebalanced[name]
            for name, _ in rebalanced.named_parameters()
        }
        magnitudes = torch.cat([delta.abs().flatten() for delta in self._deltas.values()])
        self._sorted_magnitudes = magnitudes.sort(descending=True).values

    def weights(self, settings: FuseSettings) -> Weights:
        """Return the fused state dict.

        Buffers, such as batch-norm statistics, come from the head that the fusion starts from.
        """
        settings = settings.effective()
        if settings.mode == "none":
            return self._rebalanced
        if settings.mode == "literal":
            start = self._original
            step = -settings.strength
        else:
            start = self._rebalanced
            step = settings.strength
        count = max(1, round(settings.top_k * len(self._sorted_magnitudes)))
        threshold = self._sorted_magnitudes[count - 1]
        fused = dict(start)
        for name, delta in self._deltas.items():
            top_delta = torch.where(delta.abs() >= threshold, delta, 0)
            fused[name] = start[name] + step * top_delta
        return fused
