"""The entry point of a packaged text-prompted model."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from .combine import (
    QUADRANTS,
    CombineRule,
    FramePrediction,
    average_prompts,
    combine_passes,
    decide_classes,
    label_map,
)
from .network import Features, PromptOutput
from .predictor import NETWORK_FILE, TOKENIZER_FILE, PromptPredictor

Pixels = NDArray[np.uint8]

# A model that prompts the background has a mask threshold of 0, which a single prompt cannot use.
FREE_TEXT_THRESHOLD = 0.5


class PromptResult(NamedTuple):
    """What a free-text prompt found in one frame."""

    present: bool
    existence: float | None  # a probability; None if the network has no existence head
    mask: NDArray[np.bool_]  # at the frame's size; empty unless present


class PromptedSegmenter:
    """Segments RGB frames of any size, with the stored prompts of every class or with free text."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        metadata = json.loads((folder / "model.json").read_text("utf-8"))
        self.classes: list[str] = metadata["classes"]
        self.class_ids: list[int] = metadata["class_ids"]
        self.rule = CombineRule(**metadata["rule"])
        self.predictor = PromptPredictor.load(
            folder / NETWORK_FILE, folder / TOKENIZER_FILE, device
        )
        self.size = self.predictor.size
        self.device = device
        self._first_pass_text = self._encode_prompts(metadata["first_prompts"])
        self._location_text = self._encode_prompts(metadata["location_prompts"])

    def segment(self, images: Sequence[Pixels]) -> list[Pixels]:
        """Prompt every class, and return a map of class ids for each frame, at the frame's size."""
        threshold = self.rule.mask_threshold
        label_maps = []
        for image in images:
            class_maps = self.predict_frame(image).class_maps
            label_maps.append(label_map(class_maps, self.class_ids, threshold, image.shape[:2]))
        return label_maps

    def predict_frame(self, image: Pixels) -> FramePrediction:
        """Run both passes for every class. The class maps have the network's size."""
        image_features = self._encode_image(image)
        output = self.predictor.predict_all_pairs(image_features, self._first_pass_text)
        first_pass = output.map(lambda logits: logits[0].unflatten(0, (len(self.class_ids), -1)))
        second_pass = partial(self._second_pass, image_features) if self._location_text else None
        decisions = decide_classes(first_pass, second_pass, self.rule, self.size)
        return combine_passes(first_pass, decisions, self.size)

    def find(self, images: Sequence[Pixels], prompt: str) -> list[PromptResult]:
        """Segment what a free-text prompt describes in each frame, with no second pass.

        Raises:
            ValueError: The model cannot read the prompt.
        """
        text_features = self.predictor.encode_text([prompt])
        has_existence_head = self.predictor.network.config.existence != "none"
        prompts_background = 0 in self.class_ids
        threshold = FREE_TEXT_THRESHOLD if prompts_background else self.rule.mask_threshold
        results = []
        for image in images:
            output = self.predictor.predict_all_pairs(self._encode_image(image), text_features)
            existence = float(output.existence.sigmoid())
            accepted = existence >= self.rule.threshold
            class_maps = average_prompts(output, self.size) * accepted
            mask = label_map(class_maps, [1], threshold, image.shape[:2]).astype(bool)
            if has_existence_head:
                results.append(PromptResult(accepted, existence, mask))
            else:
                results.append(PromptResult(bool(mask.any()), None, mask))
        return results

    def _encode_prompts(self, prompts_by_class: list[list[str]]) -> Features:
        texts = [text for prompts in prompts_by_class for text in prompts]
        return self.predictor.encode_text(texts) if texts else {}

    def _encode_image(self, image: Pixels) -> Features:
        height, width = self.size
        resized = Image.fromarray(image).resize((width, height), Image.Resampling.BILINEAR)
        return self.predictor.encode_images(torch.from_numpy(np.array(resized))[None])

    def _second_pass(
        self, image_features: Features, classes: Tensor, quadrants: Tensor
    ) -> PromptOutput:
        prompts = classes * len(QUADRANTS) + quadrants
        frames = torch.zeros_like(prompts)
        return self.predictor.predict_pairs(image_features, self._location_text, frames, prompts)


SEGMENTER = PromptedSegmenter
