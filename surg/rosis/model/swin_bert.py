"""The network of RoSIS, LAVT and RefSegformer: Swin and BERT, fused after Swin's stages."""

from typing import Any

import timm
import torch
from torch import Tensor, nn
from transformers import BertConfig, BertModel

from .config import SwinBertConfig
from .decoders import HEADS, ConvolutionalDecoder, DeformableDecoder
from .fusion import MMFB, PWAM, VLTF, FusionBlock, SelectiveGate
from .layers import CrossAttention, NormaliseFrames, lecun_linear, maps_to_sequence
from .network import ALWAYS_PRESENT_LOGIT, Features, PromptedNetwork, PromptOutput

SWIN_STAGES = 4


class ExistenceHead(nn.Module):
    """Predicts whether the prompted class is in the frame, from pixels that attend to tokens."""

    def __init__(self, width: int, token_width: int) -> None:
        super().__init__()
        self.tokens = lecun_linear(token_width, width)
        self.attention = CrossAttention(width, HEADS)
        self.out = nn.Linear(width, 1)

    def forward(self, maps: Tensor, tokens: Tensor, token_mask: Tensor | None) -> Tensor:
        attended = self.attention(maps_to_sequence(maps), self.tokens(tokens), token_mask)
        logits: Tensor = self.out(attended.mean(1))  # B × 1
        return logits[:, 0]


class SwinBertNetwork(PromptedNetwork):
    """Swin with a fusion block after its stages, a pixel decoder and an existence head.

    Stages are counted from 0 here. The text features of stage i's block are named `i/NAME`.
    """

    config: SwinBertConfig

    def __init__(self, config: SwinBertConfig) -> None:
        super().__init__()
        self.config = config
        swin: Any = timm.create_model(
            config.swin, img_size=tuple(config.size), num_classes=0, **config.swin_options
        )
        swin.norm = nn.Identity()  # only the classifier uses it
        self.standardise = NormaliseFrames(swin.pretrained_cfg["mean"], swin.pretrained_cfg["std"])
        self.image_encoder = swin
        bert_config = BertConfig.from_dict(config.config)
        self.text_encoder = BertModel(bert_config, add_pooling_layer=False)

        channels = [info["num_chs"] for info in swin.feature_info]
        word_width = bert_config.hidden_size
        self._first_fused = config.first_fused_stage - 1
        fused_stages = range(self._first_fused, SWIN_STAGES)
        self.fusions: Any = nn.ModuleDict()
        for stage in fused_stages:
            self.fusions[str(stage)] = _build_fusion_block(config, channels[stage], word_width)
        # If the decoder takes the messages, nothing would use the last stage's gated features.
        gated_stages = fused_stages if config.decoder_input == "fused" else fused_stages[:-1]
        self.gates = nn.ModuleDict()
        for stage in gated_stages:
            gate = SelectiveGate(channels[stage]) if config.gate else nn.Identity()
            self.gates[str(stage)] = gate

        self.decoder = (
            DeformableDecoder(channels, config.width, config.layers)
            if config.decoder == "deformable"
            else ConvolutionalDecoder(channels, config.width)
        )
        self.classifier = nn.Conv2d(config.width, 2, 1)

        # The stage whose tokens the existence head takes, unless it takes BERT's words.
        if config.existence == "tokens":
            self._existence_stage = SWIN_STAGES - 1
        else:
            self._existence_stage = max(self._first_fused, 1)
        if config.existence == "language":
            self.existence = ExistenceHead(config.width, word_width)
        elif config.existence != "none":
            self.existence = ExistenceHead(config.width, channels[self._existence_stage])

    def encode_text(self, token_ids: Tensor, token_mask: Tensor) -> Features:
        # transformers inspects a 2D mask on the host, but takes one of B × 1 × L × L as it is.
        attention_mask = token_mask[:, None, None].expand(-1, 1, token_mask.shape[1], -1)
        words = self.text_encoder(token_ids, attention_mask=attention_mask).last_hidden_state
        features = {"words": words, "word_mask": token_mask}
        for stage, fusion in self.fusions.items():
            for name, tensor in fusion.encode_text(words, token_mask).items():
                features[f"{stage}/{name}"] = tensor
        return features

    def encode_images(self, images: Tensor) -> Features:
        """Run Swin up to the first fusion block, and return each stage's maps: B × H × W × C."""
        maps = self.image_encoder.patch_embed(self.standardise(images))
        features = {}
        for stage in range(self._first_fused + 1):
            maps = self.image_encoder.layers[stage](maps)
            features[str(stage)] = maps
        return features

    def decode(self, image_features: Features, text_features: Features) -> PromptOutput:
        decoder_inputs = [image_features[str(stage)] for stage in range(self._first_fused)]
        maps = image_features[str(self._first_fused)]  # B × H × W × C
        tokens_by_stage = {}
        for stage in range(self._first_fused, SWIN_STAGES):
            if stage > self._first_fused:
                maps = self.image_encoder.layers[stage](maps)
            fusion = self.fusions[str(stage)]
            stage_text = _features_of_stage(text_features, stage)
            message, tokens_by_stage[stage] = fusion(maps.flatten(1, 2), stage_text)
            message = message.reshape(maps.shape)
            if str(stage) in self.gates:
                maps = maps + self.gates[str(stage)](message)
            decoder_inputs.append(maps if self.config.decoder_input == "fused" else message)

        fine, coarse = self.decoder([maps.permute(0, 3, 1, 2) for maps in decoder_inputs])
        background, foreground = self.classifier(fine).float().unbind(1)
        tokens = tokens_by_stage[self._existence_stage]
        existence = self._existence_logits(fine, coarse, tokens, text_features)
        return PromptOutput(foreground - background, existence, torch.zeros_like(existence))

    def _existence_logits(
        self, fine: Tensor, coarse: Tensor, tokens: Tensor, text_features: Features
    ) -> Tensor:
        token_mask = text_features.get(f"{self._existence_stage}/token_mask")
        match self.config.existence:
            case "none":
                logits = torch.full((len(fine),), ALWAYS_PRESENT_LOGIT, device=fine.device)
            case "language":
                logits = self.existence(coarse, text_features["words"], text_features["word_mask"])
            case "tokens":
                logits = self.existence(coarse, tokens, token_mask)
            case "memory":  # as in RefSegformer, the existence loss trains only the head
                logits = self.existence(fine.detach(), tokens.detach(), token_mask)
        return logits.float()


def _build_fusion_block(config: SwinBertConfig, width: int, word_width: int) -> FusionBlock:
    if config.fusion == "pwam":
        return PWAM(width, word_width)
    if config.fusion == "vltf":
        return VLTF(width, word_width, config.token_count, config.words_attend)
    return MMFB(width, word_width, config.tokens, config.token_count, config.norm)


def _features_of_stage(text_features: Features, stage: int) -> Features:
    """Return the text features of one stage's fusion block, without their prefix."""
    prefix = f"{stage}/"
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in text_features.items()
        if name.startswith(prefix)
    }
