"""Pooled-output distillation: the maps that it compares, and how it pools and weighs them."""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise

import torch
from pydantic import Field
from torch import Tensor, nn

from surg.continual.method import StepContext
from surg.models.deeplab import Backbone, Output
from surg.models.find_layers import find_final_activations
from surg.settings import Settings

# Where a grid is cut along each side, as shares of that side.
Cuts = Sequence[float]
WHOLE: Cuts = ()
HALVES: Cuts = (0.5,)
QUARTERS: Cuts = (0.25, 0.5, 0.75)


class PodSettings(Settings):
    features: float = Field(0.01, ge=0)
    """Weight of each distilled map but the last."""
    last_map: float = Field(0.0005, ge=0)
    """Weight of the last distilled map."""

    def weighted_mean(
        self, distance: Callable[[Tensor], Tensor], gaps: list[Tensor], new_share: float
    ) -> Tensor:
        """Over maps. It grows as the new classes' share of the channels shrinks."""
        weights = [self.features] * (len(gaps) - 1) + [self.last_map]
        terms = [weight * distance(gap) for weight, gap in zip(weights, gaps, strict=True)]
        return torch.stack(terms).mean().div(new_share**0.5)


def _band_widths(side: int, cuts: Cuts) -> list[int]:
    edges = sorted({0, side, *(round(cut * side) for cut in cuts)})  # a small map has fewer bands
    return [stop - start for start, stop in pairwise(edges)]


def strips(maps: Tensor, grids: Iterable[Cuts]) -> Tensor:
    """Batch × values: the row means and the column means of every cell of every grid."""
    means = [
        band.mean(axis).flatten(1)
        for cuts in grids
        for axis in (2, 3)
        for band in maps.split(_band_widths(maps.shape[axis], cuts), axis)
    ]
    return torch.cat(means, 1)


def mean_length(gap: Tensor) -> Tensor:
    """Each sample's L2 norm, averaged over the batch."""
    lengths: Tensor = torch.linalg.vector_norm(gap, dim=tuple(range(1, gap.dim())))
    return lengths.mean()


def squared_gaps(student: list[Tensor], teacher: list[Tensor]) -> list[Tensor]:
    """Differences of squared maps. Pooling is linear, so it can follow the subtraction.

    The last maps are logits, of which the student's new channels are summed into background.
    """
    logits, old_count = student[-1], teacher[-1].shape[1]
    background = logits[:, :1] + logits[:, old_count:].sum(1, keepdim=True)
    merged = [*student[:-1], torch.cat([background, logits[:, 1:old_count]], 1)]
    pairs = zip(merged, teacher, strict=True)
    return [ours.float().square() - theirs.float().square() for ours, theirs in pairs]


class PreActivations:
    """Listens to a backbone for its stage outputs as they are before their activation."""

    def __init__(self, backbone: Backbone) -> None:
        self._layers = find_final_activations(backbone)
        self._heard: dict[nn.Module, Tensor] = {}
        self._hooks = [
            layer.register_forward_pre_hook(self._hear) for layer in self._layers if layer
        ]

    def _hear(self, layer: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        self._heard[layer] = inputs[0]
        return inputs[0].clone()  # the activation works in place

    def maps(self, output: Output) -> list[Tensor]:
        """Of the latest pass: the four stages, the ASPP's output and the logits."""
        pairs = zip(self._layers, output.stages, strict=True)
        stages = [self._heard.pop(layer) if layer else stage for layer, stage in pairs]
        return [*stages, output.context, output.coarse_logits]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()


class MapGaps:
    """`squared_gaps` between a lesson's student and teacher."""

    def __init__(self, lesson: StepContext) -> None:
        assert lesson.teacher is not None
        self._student = PreActivations(lesson.student.backbone)
        self._teacher = PreActivations(lesson.teacher.backbone)

    def __call__(self, student: Output, teacher: Output) -> list[Tensor]:
        return squared_gaps(self._student.maps(student), self._teacher.maps(teacher))

    def close(self) -> None:
        self._student.close()
        self._teacher.close()
