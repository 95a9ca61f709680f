"""Blocks that bring words into one stage of the image encoder.

Each has two steps. `read` depends on the text alone, and runs once per prompt. `forward` takes the
stage's pixels and what was read, and gives the message m and the tokens that the pixels saw.
"""

from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .blueprint import Norm, Tokens
from .layers import Attention, as_maps, as_sequence, instance_norm, unit_linear
from .network import Parts

BLANK_TOKENS = 10


class FusionBlock(nn.Module, ABC):
    @abstractmethod
    def read(self, words: Tensor, real: Tensor) -> Parts:
        """`tokens` and, if some of them are padding, `real`; and whatever else `forward` needs."""

    @abstractmethod
    def forward(self, pixels: Tensor, text: Parts) -> tuple[Tensor, Tensor]: ...


def _learned_tokens(count: int, width: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(1, count, width))


def _for_each(tokens: Tensor, batch: Tensor) -> Tensor:
    return tokens.expand(len(batch), -1, -1)


class _InstanceNorm(nn.Module):
    def forward(self, sequence: Tensor) -> Tensor:
        return instance_norm(sequence)


def _norm(kind: Norm, width: int) -> nn.Module:
    return nn.LayerNorm(width) if kind == "layer" else _InstanceNorm()


class MMFB(FusionBlock):
    """RoSIS's multi-modal fusion block: learned tokens sum up the words, and pixels read them."""

    def __init__(
        self, width: int, word_width: int, tokens: Tokens, token_count: int, norm: Norm
    ) -> None:
        super().__init__()
        self.kind = tokens
        self.pixels, self.words = unit_linear(width, width), unit_linear(word_width, width)
        if tokens != "none":
            self.queries, self.gather = _learned_tokens(token_count, width), Attention(width)
        if tokens == "language":
            self.token_norm = _norm(norm, width)
        if tokens == "spatial":
            self.scatter = Attention(width)
        self.attention = Attention(width)
        self.out = nn.Sequential(_norm(norm, width), nn.Linear(width, width))

    def read(self, words: Tensor, real: Tensor) -> Parts:
        tokens, text = self.words(words), {"real": real}
        if self.kind == "language":
            tokens = self.token_norm(self.gather(_for_each(self.queries, tokens), tokens, real))
            text = {}
        keys, values = self.attention.key(tokens), self.attention.value(tokens)
        return text | {"tokens": tokens, "keys": keys, "values": values}

    def forward(self, pixels: Tensor, text: Parts) -> tuple[Tensor, Tensor]:
        pixels = self.pixels(pixels)
        if self.kind == "spatial":
            pixels = self.scatter(pixels, self.gather(_for_each(self.queries, pixels), pixels))
        queries = self.attention.query(pixels)
        heard = self.attention.attend(queries, text["keys"], text["values"], text.get("real"))
        return self.out(heard), text["tokens"]


class PWAM(FusionBlock):
    """LAVT's pixel-word attention: one head, whose result scales the pixels' own features."""

    def __init__(self, width: int, word_width: int) -> None:
        super().__init__()
        self.attention = Attention(width, heads=1)
        self.attention.key = unit_linear(word_width, width)
        self.attention.value = unit_linear(word_width, width)
        self.pixels, self.out = nn.Linear(width, width), nn.Linear(width, width)

    def read(self, words: Tensor, real: Tensor) -> Parts:
        keys, values = self.attention.key(words), self.attention.value(words)
        return {"keys": keys, "tokens": values, "real": real}

    def forward(self, pixels: Tensor, text: Parts) -> tuple[Tensor, Tensor]:
        queries = instance_norm(self.attention.query(pixels)).to(text["keys"].dtype)
        heard = self.attention.attend(queries, text["keys"], text["tokens"], text["real"])
        message = F.gelu(self.out(F.gelu(self.pixels(pixels)) * instance_norm(heard)))
        return message, text["tokens"]


class VLTF(FusionBlock):
    """RefSegformer's fusion: pixels read memory tokens, or blank ones that hold no language."""

    def __init__(self, width: int, word_width: int, token_count: int, words_attend: bool) -> None:
        super().__init__()
        self.pixels, self.words = unit_linear(width, width), unit_linear(word_width, width)
        self.ground = Attention(width) if words_attend else None
        self.memory, self.gather = _learned_tokens(token_count, width), Attention(width)
        self.blank, self.attention = _learned_tokens(BLANK_TOKENS, width), Attention(width)
        self.out, self.norm = nn.Linear(width, width), nn.BatchNorm2d(width)
        nn.init.zeros_(self.norm.weight)

    def _tokens(self, words: Tensor, real: Tensor) -> Tensor:
        memory = instance_norm(self.gather(_for_each(self.memory, words), words, real))
        return torch.cat([memory, _for_each(self.blank, words)], 1)

    def read(self, words: Tensor, real: Tensor) -> Parts:
        if self.ground is None:
            return {"tokens": self._tokens(self.words(words), real)}
        return {"words": self.words(words), "real_words": real}

    def forward(self, pixels: Tensor, text: Parts) -> tuple[Tensor, Tensor]:
        pixels = self.pixels(pixels)
        if self.ground is None:
            tokens = text["tokens"]
        else:
            words, real = text["words"], text["real_words"]
            tokens = self._tokens(words + instance_norm(self.ground(words, pixels), real), real)
        message = self.out(instance_norm(self.attention(pixels, tokens)))
        return as_sequence(self.norm(as_maps(message, (-1, 1)))), tokens


class Gate(nn.Module):
    """The selective gate block: m ⊙ tanh(W₂ ReLU(W₁ m))."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = (nn.Linear(width, width, bias=False) for _ in range(2))

    def forward(self, message: Tensor) -> Tensor:
        return message * torch.tanh(self.second(F.relu(self.first(message))))
