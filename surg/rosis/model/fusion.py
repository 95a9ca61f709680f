"""Fusion blocks, which bring the words of a prompt into one stage of the image encoder."""

from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .config import NormKind, TokenKind
from .layers import CrossAttention, instance_norm, lecun_linear, maps_to_sequence, sequence_to_maps
from .network import Features

BLANK_TOKENS = 10


class FusionBlock(nn.Module, ABC):
    """A block that runs in two steps, so that the work on the text is done once per prompt."""

    @abstractmethod
    def encode_text(self, words: Tensor, word_mask: Tensor) -> Features:
        """Compute all that `forward` needs from the word features (B × L × C) alone.

        If the tokens that `forward` returns can be padding, the result has a `token_mask`.
        """

    @abstractmethod
    def forward(self, pixels: Tensor, text: Features) -> tuple[Tensor, Tensor]:
        """Return the message, which is shaped like `pixels` (B × N × C), and the attended tokens.

        The message is what the text adds to the pixels' features.
        """


class MMFB(FusionBlock):
    """RoSIS's multi-modal fusion block.

    Learned tokens summarise the words, and the pixels attend to those tokens. In the ablations the
    pixels attend to the words directly, and the learned tokens summarise the pixels (`spatial`) or
    are left out (`none`).
    """

    def __init__(
        self, width: int, word_width: int, token_kind: TokenKind, token_count: int, norm: NormKind
    ) -> None:
        super().__init__()
        self.token_kind = token_kind
        self.pixels = lecun_linear(width, width)
        self.words = lecun_linear(word_width, width)
        if token_kind != "none":
            self.queries = _learned_tokens(token_count, width)
            self.gather = CrossAttention(width)  # the learned tokens attend to what they summarise
        if token_kind == "language":
            self.token_norm = _norm_layer(norm, width)
        if token_kind == "spatial":
            self.scatter = CrossAttention(width)  # the pixels attend to their summary
        self.attention = CrossAttention(width)
        self.out = nn.Sequential(_norm_layer(norm, width), nn.Linear(width, width))

    def encode_text(self, words: Tensor, word_mask: Tensor) -> Features:
        tokens = self.words(words)
        if self.token_kind == "language":
            queries = _expand_to_batch(self.queries, len(tokens))
            tokens = self.token_norm(self.gather(queries, tokens, word_mask))
            text = {"tokens": tokens}
        else:
            text = {"tokens": tokens, "token_mask": word_mask}
        return text | {"keys": self.attention.key(tokens), "values": self.attention.value(tokens)}

    def forward(self, pixels: Tensor, text: Features) -> tuple[Tensor, Tensor]:
        pixels = self.pixels(pixels)
        if self.token_kind == "spatial":
            summary = self.gather(_expand_to_batch(self.queries, len(pixels)), pixels)
            pixels = self.scatter(pixels, summary)
        queries = self.attention.query(pixels)
        token_mask = text.get("token_mask")
        attended = self.attention.attend(queries, text["keys"], text["values"], token_mask)
        return self.out(attended), text["tokens"]


class PWAM(FusionBlock):
    """LAVT's pixel-word attention: one head, whose output scales the pixels' own features."""

    def __init__(self, width: int, word_width: int) -> None:
        super().__init__()
        self.attention = CrossAttention(width, heads=1)
        self.attention.key = lecun_linear(word_width, width)
        self.attention.value = lecun_linear(word_width, width)
        self.pixels = nn.Linear(width, width)
        self.out = nn.Linear(width, width)

    def encode_text(self, words: Tensor, word_mask: Tensor) -> Features:
        return {
            "keys": self.attention.key(words),
            "values": self.attention.value(words),
            "token_mask": word_mask,
        }

    def forward(self, pixels: Tensor, text: Features) -> tuple[Tensor, Tensor]:
        keys, values = text["keys"], text["values"]
        queries = instance_norm(self.attention.query(pixels)).to(keys.dtype)
        attended = self.attention.attend(queries, keys, values, text["token_mask"])
        product = F.gelu(self.pixels(pixels)) * instance_norm(attended)
        return F.gelu(self.out(product)), values


class VLTF(FusionBlock):
    """RefSegformer's fusion block.

    The pixels attend to memory tokens, which summarise the words, and to blank tokens, which do
    not depend on the text.
    """

    def __init__(self, width: int, word_width: int, token_count: int, words_attend: bool) -> None:
        super().__init__()
        self.pixels = lecun_linear(width, width)
        self.words = lecun_linear(word_width, width)
        self.ground = CrossAttention(width) if words_attend else None  # words attend to the pixels
        self.memory = _learned_tokens(token_count, width)
        self.gather = CrossAttention(width)  # the memory tokens attend to the words
        self.blank = _learned_tokens(BLANK_TOKENS, width)
        self.attention = CrossAttention(width)
        self.out = nn.Linear(width, width)
        self.norm = nn.BatchNorm2d(width)
        nn.init.zeros_(self.norm.weight)  # so the message starts at zero

    def encode_text(self, words: Tensor, word_mask: Tensor) -> Features:
        words = self.words(words)
        if self.ground is None:
            return {"tokens": self._memory_and_blank_tokens(words, word_mask)}
        return {"words": words, "word_mask": word_mask}

    def forward(self, pixels: Tensor, text: Features) -> tuple[Tensor, Tensor]:
        pixels = self.pixels(pixels)
        if self.ground is None:
            tokens = text["tokens"]
        else:
            words, word_mask = text["words"], text["word_mask"]
            words = words + instance_norm(self.ground(words, pixels), word_mask)
            tokens = self._memory_and_blank_tokens(words, word_mask)
        attended = self.attention(pixels, tokens)
        message = self.out(instance_norm(attended))
        message = self.norm(sequence_to_maps(message, (-1, 1)))  # B × C × N × 1
        return maps_to_sequence(message), tokens

    def _memory_and_blank_tokens(self, words: Tensor, word_mask: Tensor) -> Tensor:
        queries = _expand_to_batch(self.memory, len(words))
        memory = instance_norm(self.gather(queries, words, word_mask))
        return torch.cat([memory, _expand_to_batch(self.blank, len(words))], 1)


class SelectiveGate(nn.Module):
    """The selective gate block, for a message m: m ⊙ tanh(W₂ ReLU(W₁ m))."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = nn.Linear(width, width, bias=False)
        self.second = nn.Linear(width, width, bias=False)

    def forward(self, message: Tensor) -> Tensor:
        hidden = F.relu(self.first(message))
        return message * torch.tanh(self.second(hidden))


class _InstanceNorm(nn.Module):
    def forward(self, sequence: Tensor) -> Tensor:
        return instance_norm(sequence)


def _norm_layer(kind: NormKind, width: int) -> nn.Module:
    return nn.LayerNorm(width) if kind == "layer" else _InstanceNorm()


def _learned_tokens(count: int, width: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(1, count, width))


def _expand_to_batch(tokens: Tensor, batch_size: int) -> Tensor:
    return tokens.expand(batch_size, -1, -1)
