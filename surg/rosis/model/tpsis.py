"""TP-SIS: CLIP's encoders, a text-modulated pyramid, and a kernel made from the sentence."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import CLIPConfig, CLIPTextModel, CLIPVisionModel

from .blueprint import ClipConfig
from .decoders import FEED_FORWARD_SCALE, HEADS
from .layers import (
    Standardise,
    as_maps,
    as_sequence,
    conv_block,
    pixel_centres,
    resize,
    sine_positions,
)
from .network import CERTAIN, Network, Parts, PromptOutput

CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)
STRIDES = (8, 16, 32)
KERNEL = 3
HIDDEN_SHARE = 0.25  # of the patches, for reconstruction


class ClipNetwork(Network):
    blueprint: ClipConfig

    def __init__(self, plan: ClipConfig) -> None:
        super().__init__()
        self.blueprint, width = plan, plan.width
        config: Any = CLIPConfig.from_dict(plan.config)
        vision, text = config.vision_config, config.text_config
        self._patch: int = vision.patch_size
        self.standardise = Standardise(CLIP_MEAN, CLIP_STD)
        self.image_encoder = CLIPVisionModel(vision)
        for name, weight in self.image_encoder.named_parameters():
            weight.requires_grad_("post_layernorm" not in name)  # it serves pooling alone
        self.text_encoder = CLIPTextModel(text).requires_grad_(False)
        # A plain ViT has one resolution, so the pyramid takes its levels from three depths.
        self._depths = [math.ceil(vision.num_hidden_layers * third / 3) for third in (1, 2, 3)]
        self.levels = nn.ModuleList(conv_block(vision.hidden_size, width, 1) for _ in STRIDES)
        self.words = nn.Linear(text.hidden_size, width)
        self.modulation = nn.Linear(text.hidden_size, width)
        self.merges = nn.ModuleList(conv_block(2 * width, width) for _ in STRIDES[1:])
        self.aggregate = conv_block(len(STRIDES) * width, width, 1)
        self.layers = nn.ModuleList(
            nn.TransformerDecoderLayer(
                width, HEADS, FEED_FORWARD_SCALE * width, batch_first=True, norm_first=True
            )
            for _ in range(plan.layers)
        )
        self.norm = nn.LayerNorm(width)
        self.enlarge = nn.ModuleList([conv_block(width, width), conv_block(width, width // 2)])
        self.kernel = nn.Linear(text.hidden_size, width // 2 * KERNEL**2 + 1)
        if plan.mix_prompts:
            self.trust = nn.Linear(width, 1, bias=False)
        if plan.reconstruction:
            self.repaint = nn.Linear(vision.hidden_size, 3 * self._patch**2)

    def _size(self, stride: int) -> tuple[int, ...]:
        return tuple(math.ceil(side / stride) for side in self.blueprint.size)

    def _encode(self, pixels: Tensor) -> list[Tensor]:
        states = self.image_encoder(
            pixels, interpolate_pos_encoding=True, output_hidden_states=True
        ).hidden_states
        return [states[depth][:, 1:] for depth in self._depths]

    def read(self, tokens: Tensor, real: Tensor) -> Parts:
        # Attention is causal: no word sees the padding, and the last one has seen the sentence.
        words = self.text_encoder(tokens).last_hidden_state
        sentence = words[torch.arange(len(words), device=words.device), real.sum(1) - 1]
        return {
            "words": self.words(words),
            "real": real,
            "modulation": self.modulation(sentence),
            "kernel": self.kernel(sentence),
        }

    def look(self, images: Tensor) -> Parts:
        levels = zip(STRIDES, self.levels, self._encode(self.standardise(images)), strict=True)
        return {
            str(stride): resize(level(as_maps(state, self._size(self._patch))), self._size(stride))
            for stride, level, state in levels
        }

    def answer(self, seen: Parts, text: Parts) -> PromptOutput:
        *finer, top = (seen[str(stride)] for stride in STRIDES)
        pyramid = [top * text["modulation"][..., None, None]]
        for merge, fine in zip(self.merges, reversed(finer), strict=True):
            pyramid.append(merge(torch.cat([resize(pyramid[-1], fine.shape[2:]), fine], 1)))
        size = self._size(16)
        pixels = as_sequence(self.aggregate(torch.cat([resize(x, size) for x in pyramid], 1)))
        pixels = pixels + sine_positions(pixel_centres(size, top.device), pixels.shape[2])
        for layer in self.layers:
            pixels = layer(pixels, text["words"], memory_key_padding_mask=~text["real"])
        pixels = self.norm(pixels)
        maps = as_maps(pixels, size)
        for enlarge, stride in zip(self.enlarge, (8, 4), strict=True):
            maps = enlarge(resize(maps, self._size(stride)))
        kernels = text["kernel"][:, :-1].unflatten(1, (-1, KERNEL, KERNEL))
        # One group per pair gives each its own kernel.
        mask = F.conv2d(
            maps.flatten(0, 1), kernels, text["kernel"][:, -1], padding=1, groups=len(maps)
        ).float()
        trust = mask.new_zeros(len(mask))
        if self.blueprint.mix_prompts:
            trust = self.trust(pixels.mean(1))[:, 0].float()
        return PromptOutput(mask, torch.full_like(trust, CERTAIN), trust)

    def reconstruction_error(self, images: Tensor, wrong: Tensor) -> Tensor:
        """Hide the patches with the most `wrong` pixels, and score each frame's repainting."""
        pixels = self.standardise(images)
        difficulty = F.avg_pool2d(wrong[:, None].float(), self._patch).flatten(1)
        difficulty = difficulty + torch.rand_like(difficulty) / self._patch**2  # breaks ties
        count = math.ceil(HIDDEN_SHARE * difficulty.shape[1])
        hidden = torch.zeros_like(difficulty).scatter(1, difficulty.topk(count).indices, 1.0)
        shown = 1 - hidden.view(-1, 1, *self._size(self._patch))
        state = self._encode(pixels * F.interpolate(shown, scale_factor=self._patch))[-1]
        patches = as_sequence(F.pixel_unshuffle(pixels, self._patch))
        error: Tensor = (self.repaint(state).float() - patches).square().mean(2)
        return (error * hidden).sum(1) / count
