"""What all text-prompted networks share: three steps, so that texts and frames are encoded once."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from .blueprint import NetworkConfig

Parts = dict[str, Tensor]  # each with a row per text, frame or pair

CERTAIN = 30.0  # the existence logit of a network that cannot say "absent"


class PromptOutput(NamedTuple):
    """Logits for (frame, prompt) pairs, over any leading axes."""

    mask: Tensor  # … × height/4 × width/4: foreground against background
    existence: Tensor
    trust: Tensor  # the prompt's weight when its mask is mixed with others; 0 unless learned

    def each(self, change: Callable[[Tensor], Tensor]) -> "PromptOutput":
        return PromptOutput(*map(change, self))


def select(parts: Parts, rows: Tensor | slice) -> Parts:
    return {name: part[rows] for name, part in parts.items()}


class Network(nn.Module, ABC):
    blueprint: NetworkConfig
    image_encoder: Any
    text_encoder: Any

    @abstractmethod
    def read(self, tokens: Tensor, real: Tensor) -> Parts:
        """All that depends on the text alone. `real` is false for padding."""

    @abstractmethod
    def look(self, images: Tensor) -> Parts:
        """All that depends on the frame alone. Frames are uint8, batch × height × width × RGB."""

    @abstractmethod
    def answer(self, seen: Parts, text: Parts) -> PromptOutput:
        """Row i of `seen` is asked row i of `text`."""

    def forward(self, images: Tensor, tokens: Tensor, real: Tensor) -> PromptOutput:
        """Each frame with its own prompts: `tokens` and `real` are frames × prompts × length."""
        frames, prompts, _ = tokens.shape
        seen = {
            name: part[:, None].expand(-1, prompts, *part.shape[1:]).flatten(0, 1)
            for name, part in self.look(images).items()
        }
        answer = self.answer(seen, self.read(tokens.flatten(0, 1), real.flatten(0, 1)))
        return answer.each(lambda part: part.float().unflatten(0, (frames, prompts)))
