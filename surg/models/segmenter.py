"""Inference with a saved model, on frames of any size.

Promoted models carry a copy of this file and of those that it imports relatively, so it imports
nothing else of surg.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn

from ..engine.user_code.importer import known_classes, read_bundled_classes
from .lookup import build_decoder, encoder_class
from .network import Decoder, DecoderSpec, Encoder, EncoderSpec, SegmentationModel, upsampled_argmax
from .postprocess import Postprocessor


def read_encoder(stored_spec: Any, weights: Path) -> Encoder:
    spec = EncoderSpec.from_json(stored_spec)
    encoder = encoder_class(spec)(spec)
    encoder.load_state_dict(load_file(weights))
    return encoder


def read_decoder(stored_spec: Any, weights: Path) -> Decoder:
    decoder = build_decoder(DecoderSpec.from_json(stored_spec))
    decoder.load_state_dict(load_file(weights))
    return decoder


class SemanticSegmenter:
    """The model in a promoted model's folder. Frames are height × width × RGB."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        metadata = json.loads((folder / "model.json").read_text("utf-8"))
        height, width = metadata["size"]
        self.size: tuple[int, int] = (height, width)  # of the network's input
        self.classes: list[str] = metadata["classes"]
        self.class_ids: list[int] = metadata["channels"]  # of each output channel
        self.device = device
        self.postprocess = Postprocessor(**metadata["postprocess"])
        known_classes.update(read_bundled_classes(folder))
        self.model = self.read_model(folder, metadata).to(device).eval()

    def read_model(self, folder: Path, metadata: Mapping[str, Any]) -> nn.Module:
        backbone = read_encoder(metadata["backbone"], folder / "backbone.safetensors")
        head = read_decoder(metadata["head"], folder / "head.safetensors")
        return SegmentationModel(backbone, head)

    def coarse_logits(self, images: Sequence[NDArray[np.uint8]] | NDArray[np.uint8]) -> Tensor:
        """Resize the frames to the network's input size, and return their post-processed logits."""
        height, width = self.size
        resized = [
            np.asarray(Image.fromarray(image).resize((width, height), Image.Resampling.BILINEAR))
            for image in images
        ]
        return self.run_network(np.stack(resized))

    @torch.no_grad()
    def run_network(self, images: NDArray[np.uint8]) -> Tensor:
        """Return the post-processed logits of a batch of frames at the network's input size."""
        batch = torch.from_numpy(images).to(self.device)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            logits: Tensor = self.model(batch).coarse_logits
        return self.postprocess(logits)

    def segment(self, images: Sequence[NDArray[np.uint8]]) -> list[NDArray[np.uint8]]:
        """Return a map of class ids for each frame, at that frame's size."""
        return [
            self.label_map(logits, image.shape[:2])
            for image, logits in zip(images, self.coarse_logits(images), strict=True)
        ]

    def label_map(self, logits: Tensor, size: tuple[int, int]) -> NDArray[np.uint8]:
        """Upsample one frame's logits (channels × height × width), and return its class ids."""
        # A channel that never exceeds background cannot do so after bilinear upsampling either.
        exceeds_background = (logits > logits[0]).flatten(1).any(1)
        candidates = [0, *exceeds_background.nonzero().flatten().tolist()]
        if len(candidates) == 1:
            return np.zeros(size, np.uint8)
        winners = upsampled_argmax(logits[None, candidates], size)[0].cpu().numpy()
        id_table = bytes(self.class_ids[channel] for channel in candidates).ljust(256, b"\0")
        # NumPy's indexing would first widen each pixel to 64 bits; `translate` does not.
        class_ids = bytearray(winners.data).translate(id_table)
        return np.frombuffer(class_ids, np.uint8).reshape(size)


SEGMENTER = SemanticSegmenter
