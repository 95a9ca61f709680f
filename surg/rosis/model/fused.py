"""Swin and BERT, fused after each stage: RoSIS, LAVT and RefSegformer."""

from typing import Any

import timm
import torch
from torch import Tensor, nn
from transformers import BertConfig, BertModel

from .blueprint import FusedConfig
from .decoders import HEADS, ConvolutionalDecoder, DeformableDecoder
from .fusion import MMFB, PWAM, VLTF, FusionBlock, Gate
from .layers import Attention, Standardise, as_sequence, unit_linear
from .network import CERTAIN, Network, Parts, PromptOutput

STAGES = 4


class ExistenceHead(nn.Module):
    def __init__(self, width: int, token_width: int) -> None:
        super().__init__()
        self.tokens, self.attention = unit_linear(token_width, width), Attention(width, HEADS)
        self.out = nn.Linear(width, 1)

    def forward(self, maps: Tensor, tokens: Tensor, real: Tensor | None) -> Tensor:
        heard = self.attention(as_sequence(maps), self.tokens(tokens), real)
        logits: Tensor = self.out(heard.mean(1))
        return logits[:, 0]


def _fusion_block(plan: FusedConfig, width: int, word_width: int) -> FusionBlock:
    if plan.fusion == "pwam":
        return PWAM(width, word_width)
    if plan.fusion == "vltf":
        return VLTF(width, word_width, plan.token_count, plan.words_attend)
    return MMFB(width, word_width, plan.tokens, plan.token_count, plan.norm)


class FusedNetwork(Network):
    blueprint: FusedConfig

    def __init__(self, plan: FusedConfig) -> None:
        super().__init__()
        self.blueprint = plan
        swin: Any = timm.create_model(
            plan.swin, img_size=tuple(plan.size), num_classes=0, **plan.swin_options
        )
        swin.norm = nn.Identity()  # it serves the classifier alone
        self.standardise = Standardise(swin.pretrained_cfg["mean"], swin.pretrained_cfg["std"])
        self.image_encoder = swin
        bert = BertConfig.from_dict(plan.config)
        self.text_encoder = BertModel(bert, add_pooling_layer=False)

        channels = [stage["num_chs"] for stage in swin.feature_info]
        self._first = plan.first_fused_stage - 1
        fused = range(self._first, STAGES)
        self.fusions: Any = nn.ModuleDict(
            {str(at): _fusion_block(plan, channels[at], bert.hidden_size) for at in fused}
        )
        # A decoder that reads the messages leaves nothing after the last stage to be gated.
        gated = fused if plan.decoder_input == "fused" else fused[:-1]
        self.gates = nn.ModuleDict(
            {str(at): Gate(channels[at]) if plan.gate else nn.Identity() for at in gated}
        )
        self.decoder = (
            DeformableDecoder(channels, plan.width, plan.layers)
            if plan.decoder == "deformable"
            else ConvolutionalDecoder(channels, plan.width)
        )
        self.classifier = nn.Conv2d(plan.width, 2, 1)
        # The stage whose tokens the existence head reads, if it does not read the words.
        self._asked = STAGES - 1 if plan.existence == "tokens" else max(self._first, 1)
        if plan.existence != "none":
            heard = bert.hidden_size if plan.existence == "language" else channels[self._asked]
            self.existence = ExistenceHead(plan.width, heard)

    def read(self, tokens: Tensor, real: Tensor) -> Parts:
        # transformers would inspect a plain padding mask on the host; it takes this one as it is.
        allowed = real[:, None, None].expand(-1, 1, real.shape[1], -1)
        words = self.text_encoder(tokens, attention_mask=allowed).last_hidden_state
        text = {"words": words, "real": real}
        for at, fusion in self.fusions.items():
            text |= {f"{at}/{name}": part for name, part in fusion.read(words, real).items()}
        return text

    def look(self, images: Tensor) -> Parts:
        maps, seen = self.image_encoder.patch_embed(self.standardise(images)), {}
        for at in range(self._first + 1):
            maps = seen[str(at)] = self.image_encoder.layers[at](maps)
        return seen

    def answer(self, seen: Parts, text: Parts) -> PromptOutput:
        stages = [seen[str(at)] for at in range(self._first)]
        maps, tokens = seen[str(self._first)], {}
        for at in range(self._first, STAGES):
            if at > self._first:
                maps = self.image_encoder.layers[at](maps)
            prefix = f"{at}/"
            own = {k.removeprefix(prefix): v for k, v in text.items() if k.startswith(prefix)}
            message, tokens[at] = self.fusions[str(at)](maps.flatten(1, 2), own)
            message = message.reshape(maps.shape)
            if str(at) in self.gates:
                maps = maps + self.gates[str(at)](message)
            stages.append(maps if self.blueprint.decoder_input == "fused" else message)
        fine, coarse = self.decoder([stage.permute(0, 3, 1, 2) for stage in stages])
        background, foreground = self.classifier(fine).float().unbind(1)
        existence = self._existence(fine, coarse, tokens[self._asked], text)
        return PromptOutput(foreground - background, existence, torch.zeros_like(existence))

    def _existence(self, fine: Tensor, coarse: Tensor, tokens: Tensor, text: Parts) -> Tensor:
        kind, real = self.blueprint.existence, text.get(f"{self._asked}/real")
        if kind == "none":
            return torch.full((len(fine),), CERTAIN, device=fine.device)
        logits: Tensor
        if kind == "language":
            logits = self.existence(coarse, text["words"], text["real"])
        elif kind == "tokens":
            logits = self.existence(coarse, tokens, real)
        else:
            logits = self.existence(fine.detach(), tokens.detach(), real)
        return logits.float()
