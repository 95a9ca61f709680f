"""Pooled output distillation (POD): the feature maps that it compares, and how it pools them.

Maps are batch × channels × height × width.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise, zip_longest

import torch
from pydantic import Field
from torch import Tensor, nn

from surg.continual.method import StepContext
from surg.models.find_layers import find_final_activations
from surg.models.network import Encoder, Output
from surg.settings import Settings

# A grid of cells, given by where it cuts each side of a map, as fractions of that side.
GridCuts = Sequence[float]
WHOLE: GridCuts = ()
HALVES: GridCuts = (0.5,)
QUARTERS: GridCuts = (0.25, 0.5, 0.75)


class PodSettings(Settings):
    features: float = Field(0.01, ge=0)
    """Weight of each distilled map but the last."""
    last_map: float = Field(0.0005, ge=0)
    """Weight of the last distilled map."""

    def pod_loss(
        self, distance: Callable[[Tensor], Tensor], differences: list[Tensor], new_fraction: float
    ) -> Tensor:
        """Return the mean of the maps' weighted distances, divided by √`new_fraction`.

        So distillation gets stronger as the old classes come to outnumber the new ones.
        """
        weights = [self.features] * (len(differences) - 1) + [self.last_map]
        terms = [
            weight * distance(difference)
            for weight, difference in zip(weights, differences, strict=True)
        ]
        return torch.stack(terms).mean().div(new_fraction**0.5)


def _band_widths(side: int, cuts: GridCuts) -> list[int]:
    # On a small map, cuts can coincide, which leaves fewer bands.
    edges = sorted({0, side, *(round(cut * side) for cut in cuts)})
    return [stop - start for start, stop in pairwise(edges)]


def strip_pool(maps: Tensor, grids: Iterable[GridCuts]) -> Tensor:
    """Return the row means and the column means of every cell of every grid (batch × values)."""
    means = []
    for cuts in grids:
        for axis in (2, 3):
            bands = maps.split(_band_widths(maps.shape[axis], cuts), axis)
            means += [band.mean(axis).flatten(1) for band in bands]
    return torch.cat(means, 1)


def mean_l2_norm(values: Tensor) -> Tensor:
    """Return each sample's L2 norm, averaged over the batch."""
    norms: Tensor = torch.linalg.vector_norm(values, dim=tuple(range(1, values.dim())))
    return norms.mean()


def differences_of_squares(student: list[Tensor], teacher: list[Tensor]) -> list[Tensor]:
    """Return student² - teacher² for each map. Pooling is linear, so it can come afterwards.

    The last maps are logits, of which the student's new channels are added to background.
    """
    logits = student[-1]
    old_count = teacher[-1].shape[1]
    background = logits[:, :1] + logits[:, old_count:].sum(1, keepdim=True)
    merged_logits = torch.cat([background, logits[:, 1:old_count]], 1)
    return [
        student_map.float().square() - teacher_map.float().square()
        for student_map, teacher_map in zip([*student[:-1], merged_logits], teacher, strict=True)
    ]


class PreActivationHooks:
    """Records the output of each backbone stage as it is before the stage's final activation."""

    def __init__(self, backbone: Encoder) -> None:
        self._is_frozen = backbone.spec.frozen
        self._activations = [] if self._is_frozen else find_final_activations(backbone)
        self._recorded: dict[nn.Module, Tensor] = {}
        self._hooks = [
            layer.register_forward_pre_hook(self._record) for layer in self._activations if layer
        ]

    def _record(self, layer: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        self._recorded[layer] = inputs[0]
        return inputs[0].clone()  # the activation works in place

    def maps(self, output: Output) -> list[Tensor]:
        """Return the latest forward pass's encoder maps, context map and logits."""
        if self._is_frozen:  # the student's encoder maps are the teacher's
            return [output.context, output.coarse_logits]
        stages = [
            self._recorded.pop(layer) if layer else stage
            for layer, stage in zip_longest(self._activations, output.stages)
        ]
        return [*stages, output.context, output.coarse_logits]

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()


class PodHooks:
    """Records the maps that POD compares, in a step's student and teacher."""

    def __init__(self, context: StepContext) -> None:
        assert context.teacher is not None
        self._student = PreActivationHooks(context.student.backbone)
        self._teacher = PreActivationHooks(context.teacher.backbone)

    def differences(self, student: Output, teacher: Output) -> list[Tensor]:
        """Return `differences_of_squares` for the two models' latest forward passes."""
        return differences_of_squares(self._student.maps(student), self._teacher.maps(teacher))

    def remove(self) -> None:
        self._student.remove()
        self._teacher.remove()
