"""A class-incremental model, ready for frames of any size.

Promoted models carry a copy of this file, so it imports nothing of surg.
"""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor

from .deeplab import Backbone, DeepLab, Head, best_channels


class Segmenter:
    def __init__(self, folder: Path, device: torch.device) -> None:
        facts = json.loads((folder / "model.json").read_text("utf-8"))
        self.classes: list[str] = facts["classes"]
        self.size: tuple[int, int] = (facts["size"][0], facts["size"][1])
        self.device = device
        self.class_ids: list[int] = facts["channels"]
        backbone, head = Backbone(facts["backbone"]), Head(**facts["head"])
        backbone.load_state_dict(load_file(folder / "backbone.safetensors"))
        head.load_state_dict(load_file(folder / "head.safetensors"))
        self.model = DeepLab(backbone, head).to(device).eval()

    @torch.no_grad()
    def coarse_logits(self, images: Sequence[NDArray[np.uint8]] | NDArray[np.uint8]) -> Tensor:
        resized = [
            np.asarray(Image.fromarray(image).resize(self.size[::-1], Image.Resampling.BILINEAR))
            for image in images
        ]
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            logits: Tensor = self.model(
                torch.from_numpy(np.stack(resized)).to(self.device)
            ).coarse_logits
        return logits

    def segment(self, images: Sequence[NDArray[np.uint8]]) -> list[NDArray[np.uint8]]:
        """RGB frames → maps of class ids, each of its frame's size."""
        return [
            self._label_map(logits, image.shape[:2])
            for image, logits in zip(images, self.coarse_logits(images), strict=True)
        ]

    def _label_map(self, logits: Tensor, size: tuple[int, int]) -> NDArray[np.uint8]:
        # A class that is nowhere above the background cannot win between the samples either.
        rivals = [0, *(logits > logits[0]).flatten(1).any(1).nonzero().flatten().tolist()]
        if len(rivals) == 1:
            return np.zeros(size, np.uint8)
        winners = best_channels(logits[None, rivals], size)[0].cpu().numpy()
        class_ids = bytes(self.class_ids[channel] for channel in rivals).ljust(256, b"\0")
        # `translate` is a table look-up that, unlike NumPy's, does not widen each pixel first.
        return np.frombuffer(bytearray(winners.data).translate(class_ids), np.uint8).reshape(size)
