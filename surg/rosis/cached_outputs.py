"""Storing a network's outputs for a whole split, and combining them without the network."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from surg.data.store.frames import Frames
from surg.models.weights import save_weights
from surg.rosis.model.combine import (
    ClassDecisions,
    CombineRule,
    FramePrediction,
    combine_passes,
    decide_classes,
)
from surg.rosis.model.network import PromptOutput, concatenate_outputs
from surg.rosis.model.predictor import PromptPredictor
from surg.rosis.prompts import ClassPrompts

STORED_NAMES = ("mask", "existence", "trust")  # of the fields of `PromptOutput`, in order


def predict_split(
    predictor: PromptPredictor,
    frames: Frames,
    split: str,
    prompts: ClassPrompts,
    report: Callable[[int, int], None],
) -> PromptOutput:
    """Return the outputs of every frame with every prompt: frames × classes × prompts × ….

    `report` is called with the number of frames that are done, and their total.
    """
    rows = frames.rows(split)
    text_features = predictor.encode_text(prompts.flat())
    outputs = []
    for start in range(0, len(rows), predictor.batch_size):
        batch = rows[start : start + predictor.batch_size]
        image_features = predictor.encode_images(torch.from_numpy(frames.images(batch)))
        outputs.append(predictor.predict_all_pairs(image_features, text_features))
        report(start + len(batch), len(rows))
    class_count = len(prompts.rows)
    return concatenate_outputs(outputs).map(lambda logits: logits.unflatten(1, (class_count, -1)))


def save_outputs(path: Path, outputs: PromptOutput) -> None:
    save_weights(path, dict(zip(STORED_NAMES, outputs, strict=True)))


def load_outputs(path: Path) -> PromptOutput:
    tensors = load_file(path)
    return PromptOutput(*(tensors[name] for name in STORED_NAMES))


@dataclass(frozen=True)
class CachedOutputs:
    """A split's outputs for the prompts of both passes. Each is frames × classes × prompts × …."""

    first_pass: Sequence[PromptOutput]  # one for each kind of prompt
    location: PromptOutput | None  # with a prompt per quadrant; None if there is no second pass

    def decide(self, rule: CombineRule, size: tuple[int, int]) -> dict[str, Tensor]:
        """Return the `found` and `quadrant` of each frame's `ClassDecisions`: frames × classes."""
        found, quadrants = [], []
        for frame, first_pass in enumerate(self._first_pass_by_frame()):
            second_pass = None
            if self.location is not None:
                second_pass = partial(_select_locations, self.location, frame)
            decisions = decide_classes(first_pass, second_pass, rule, size)
            found.append(decisions.found)
            quadrants.append(decisions.quadrant)
        return {"found": torch.stack(found), "quadrant": torch.stack(quadrants).to(torch.int8)}

    def predictions(
        self, decided: Mapping[str, Tensor], size: tuple[int, int], class_indices: list[int]
    ) -> Iterator[FramePrediction]:
        """Yield each frame's prediction for some of the classes, from the result of `decide`."""
        for frame, first_pass in enumerate(self._first_pass_by_frame()):
            found = decided["found"][frame]
            quadrant = decided["quadrant"][frame].long()
            if self.location is None:
                location_mask = torch.zeros_like(first_pass.mask[:, 0])
            else:
                all_classes = torch.arange(len(found))
                location_mask = _select_locations(self.location, frame, all_classes, quadrant).mask
            decisions = ClassDecisions(found, quadrant, location_mask)
            class_maps = combine_passes(first_pass, decisions, size).class_maps
            yield FramePrediction(class_maps[class_indices], found[class_indices])

    def _first_pass_by_frame(self) -> Iterator[PromptOutput]:
        """Yield each frame's first pass: classes × prompts of all kinds × …."""
        frame_count = len(self.first_pass[0].mask)
        for frame in range(frame_count):
            by_kind = [outputs.map(itemgetter(frame)) for outputs in self.first_pass]
            yield concatenate_outputs(by_kind, dim=1)


def _select_locations(
    location: PromptOutput, frame: int, classes: Tensor, quadrants: Tensor
) -> PromptOutput:
    """Return a frame's outputs for one location prompt of each given class."""
    return location.map(lambda logits: logits[frame, classes, quadrants])
