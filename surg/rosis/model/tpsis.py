"""The network of TP-SIS."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import CLIPConfig, CLIPTextModel, CLIPVisionModel

from .config import TpsisConfig
from .decoders import FEED_FORWARD_SCALE, HEADS
from .layers import (
    NormaliseFrames,
    conv_bn_relu,
    maps_to_sequence,
    pixel_centres,
    resize,
    sequence_to_maps,
    sine_position_encoding,
)
from .network import ALWAYS_PRESENT_LOGIT, Features, PromptedNetwork, PromptOutput

CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)
PYRAMID_STRIDES = (8, 16, 32)
KERNEL_SIZE = 3
MASKED_PATCH_FRACTION = 0.25  # for the reconstruction loss


class TpsisNetwork(PromptedNetwork):
    """CLIP's encoders, a feature pyramid that the text modulates, and a transformer decoder.

    The mask comes from a dynamic convolution, whose kernel is predicted from the sentence.
    """

    config: TpsisConfig

    def __init__(self, config: TpsisConfig) -> None:
        super().__init__()
        self.config = config
        width = config.width
        clip_config: Any = CLIPConfig.from_dict(config.config)
        vision, text = clip_config.vision_config, clip_config.text_config
        self._patch_size: int = vision.patch_size
        self.standardise = NormaliseFrames(CLIP_MEAN, CLIP_STD)
        self.image_encoder = CLIPVisionModel(vision)
        for name, weight in self.image_encoder.named_parameters():
            weight.requires_grad_("post_layernorm" not in name)  # only the pooled output uses it
        self.text_encoder = CLIPTextModel(text).requires_grad_(False)

        # A plain ViT has one resolution, so the pyramid takes its levels from three depths.
        self._depths = [math.ceil(vision.num_hidden_layers * third / 3) for third in (1, 2, 3)]
        self.levels = nn.ModuleList(
            conv_bn_relu(vision.hidden_size, width, 1) for _ in PYRAMID_STRIDES
        )
        self.words = nn.Linear(text.hidden_size, width)
        self.modulation = nn.Linear(text.hidden_size, width)
        self.merges = nn.ModuleList(conv_bn_relu(2 * width, width) for _ in PYRAMID_STRIDES[1:])
        self.aggregate = conv_bn_relu(len(PYRAMID_STRIDES) * width, width, 1)

        self.layers = nn.ModuleList(
            nn.TransformerDecoderLayer(
                width, HEADS, FEED_FORWARD_SCALE * width, batch_first=True, norm_first=True
            )
            for _ in range(config.layers)
        )
        self.norm = nn.LayerNorm(width)
        self.enlarge = nn.ModuleList([conv_bn_relu(width, width), conv_bn_relu(width, width // 2)])
        self.kernel = nn.Linear(text.hidden_size, width // 2 * KERNEL_SIZE**2 + 1)  # and a bias
        if config.mix_prompts:
            self.trust = nn.Linear(width, 1, bias=False)  # gives the mixing logit
        if config.reconstruction:
            self.repaint = nn.Linear(vision.hidden_size, 3 * self._patch_size**2)  # gives a patch

    def encode_text(self, token_ids: Tensor, token_mask: Tensor) -> Features:
        # Attention is causal, so no word attends to padding, and the last one sums up the sentence.
        words = self.text_encoder(token_ids).last_hidden_state  # B × L × C
        last_word = token_mask.sum(1) - 1
        sentence = words[torch.arange(len(words), device=words.device), last_word]  # B × C
        return {
            "words": self.words(words),
            "word_mask": token_mask,
            "modulation": self.modulation(sentence),
            "kernel": self.kernel(sentence),
        }

    def encode_images(self, images: Tensor) -> Features:
        """Return the pyramid's maps by stride: B × C × H/stride × W/stride."""
        patch_features = self._patch_features(self.standardise(images))
        patch_grid = self._size_at(self._patch_size)
        features = {}
        for stride, conv, patches in zip(PYRAMID_STRIDES, self.levels, patch_features, strict=True):
            maps = conv(sequence_to_maps(patches, patch_grid))
            features[str(stride)] = resize(maps, self._size_at(stride))
        return features

    def decode(self, image_features: Features, text_features: Features) -> PromptOutput:
        maps = self._merge_pyramid(image_features, text_features["modulation"])
        size = self._size_at(16)
        centres = pixel_centres(size, maps.device)
        pixels = maps_to_sequence(maps) + sine_position_encoding(centres, self.config.width)
        padding = ~text_features["word_mask"]
        for layer in self.layers:
            pixels = layer(pixels, text_features["words"], memory_key_padding_mask=padding)
        pixels = self.norm(pixels)  # B × N × C

        maps = sequence_to_maps(pixels, size)
        for conv, stride in zip(self.enlarge, (8, 4), strict=True):
            maps = conv(resize(maps, self._size_at(stride)))
        mask = _dynamic_convolution(maps, text_features["kernel"]).float()
        if self.config.mix_prompts:
            mixing = self.trust(pixels.mean(1))[:, 0].float()
        else:
            mixing = mask.new_zeros(len(mask))
        return PromptOutput(mask, torch.full_like(mixing, ALWAYS_PRESENT_LOGIT), mixing)

    def reconstruction_loss(self, images: Tensor, misclassified: Tensor) -> Tensor:
        """Mask the hardest patches, and return each frame's mean squared error in restoring them.

        The hardest patches have the most pixels that are true in `misclassified`: B × H × W.
        """
        patch_size = self._patch_size
        pixels = self.standardise(images)
        difficulty = F.avg_pool2d(misclassified[:, None].float(), patch_size).flatten(1)
        difficulty = difficulty + torch.rand_like(difficulty) / patch_size**2  # breaks ties
        masked_count = math.ceil(MASKED_PATCH_FRACTION * difficulty.shape[1])
        hardest = difficulty.topk(masked_count).indices
        masked = torch.zeros_like(difficulty).scatter(1, hardest, 1.0)  # B × patches

        visible = 1 - masked.view(-1, 1, *self._size_at(patch_size))
        visible_pixels = pixels * F.interpolate(visible, scale_factor=patch_size)
        predicted = self.repaint(self._patch_features(visible_pixels)[-1]).float()
        target = maps_to_sequence(F.pixel_unshuffle(pixels, patch_size))
        error: Tensor = (predicted - target).square().mean(2)  # B × patches
        return (error * masked).sum(1) / masked_count

    def _size_at(self, stride: int) -> tuple[int, ...]:
        return tuple(math.ceil(side / stride) for side in self.config.size)

    def _patch_features(self, pixels: Tensor) -> list[Tensor]:
        """Return the ViT's features at the pyramid's depths, without the class token."""
        hidden_states = self.image_encoder(
            pixels, interpolate_pos_encoding=True, output_hidden_states=True
        ).hidden_states
        return [hidden_states[depth][:, 1:] for depth in self._depths]

    def _merge_pyramid(self, image_features: Features, modulation: Tensor) -> Tensor:
        """Scale the coarsest level by the text, and merge all the levels into maps at stride 16."""
        *skips, coarsest = (image_features[str(stride)] for stride in PYRAMID_STRIDES)
        pyramid = [coarsest * modulation[..., None, None]]
        for merge, skip in zip(self.merges, reversed(skips), strict=True):
            upsampled = resize(pyramid[-1], skip.shape[2:])
            pyramid.append(merge(torch.cat([upsampled, skip], 1)))
        resized = [resize(level, self._size_at(16)) for level in pyramid]
        merged: Tensor = self.aggregate(torch.cat(resized, 1))
        return merged


def _dynamic_convolution(maps: Tensor, parameters: Tensor) -> Tensor:
    """Convolve each row of B × C × H × W maps with its own kernel, and return B × H × W.

    Each row of `parameters` is a flattened kernel, followed by a bias.
    """
    kernels = parameters[:, :-1].unflatten(1, (-1, KERNEL_SIZE, KERNEL_SIZE))
    biases = parameters[:, -1]
    return F.conv2d(maps.flatten(0, 1), kernels, biases, padding=1, groups=len(maps))
