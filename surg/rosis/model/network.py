"""The base class of the text-prompted networks, and their output."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .config import NetworkConfig

Features = dict[str, Tensor]  # each tensor has a row per text, per frame or per pair

ALWAYS_PRESENT_LOGIT = 30.0  # the existence logit of a network that has no existence head


class PromptOutput(NamedTuple):
    """The logits of (frame, prompt) pairs. All three fields have the same leading dimensions."""

    mask: Tensor  # … × H/4 × W/4: foreground against background
    existence: Tensor  # whether the prompted class is in the frame
    mixing: Tensor  # the mask's weight among the prompts of its class; 0 unless it is learned

    def map(self, function: Callable[[Tensor], Tensor]) -> "PromptOutput":
        """Apply a function to each field."""
        return PromptOutput(function(self.mask), function(self.existence), function(self.mixing))


def concatenate_outputs(outputs: Iterable[PromptOutput], dim: int = 0) -> PromptOutput:
    by_field = zip(*outputs, strict=True)
    return PromptOutput(*(torch.cat(tensors, dim) for tensors in by_field))


class PromptedNetwork(nn.Module, ABC):
    """A network that runs in three steps, so that each text and each frame is encoded once."""

    config: NetworkConfig
    image_encoder: Any
    text_encoder: Any

    @abstractmethod
    def encode_text(self, token_ids: Tensor, token_mask: Tensor) -> Features:
        """Compute all that depends on the text alone.

        Both arguments are texts × L, and `token_mask` is false for padding.
        """

    @abstractmethod
    def encode_images(self, images: Tensor) -> Features:
        """Compute all that depends on the frame alone. `images` is uint8, B × H × W × 3."""

    @abstractmethod
    def decode(self, image_features: Features, text_features: Features) -> PromptOutput:
        """Return the logits of each pair: row i of the image features with row i of the text's."""

    def forward(self, images: Tensor, token_ids: Tensor, token_mask: Tensor) -> PromptOutput:
        """Return the logits of each frame for its own prompts: B × prompts × ….

        `token_ids` and `token_mask` are B × prompts × L.
        """
        frame_count, prompt_count, _ = token_ids.shape
        image_features = {
            name: tensor[:, None].expand(-1, prompt_count, *tensor.shape[1:]).flatten(0, 1)
            for name, tensor in self.encode_images(images).items()
        }
        text_features = self.encode_text(token_ids.flatten(0, 1), token_mask.flatten(0, 1))
        output = self.decode(image_features, text_features)
        return output.map(lambda logits: logits.float().unflatten(0, (frame_count, prompt_count)))
