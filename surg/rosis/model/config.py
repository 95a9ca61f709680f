"""The network configs. One is saved with the weights, to rebuild the network without a download.

`PromptModelSettings` explains the fields. Their names are stored, and are part of cache keys.
"""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

FusionKind = Literal["mmfb", "pwam", "vltf"]
TokenKind = Literal["language", "spatial", "none"]
NormKind = Literal["layer", "instance"]
ExistenceInput = Literal["language", "tokens", "memory", "none"]
DecoderKind = Literal["deformable", "convolutional"]
DecoderInput = Literal["fused", "message"]


@dataclass(frozen=True, kw_only=True)
class SwinBertConfig:
    """The architecture of RoSIS, LAVT or RefSegformer."""

    size: tuple[int, int]
    swin: str
    swin_options: dict[str, Any]  # arguments of timm's constructor
    fusion: FusionKind
    first_fused_stage: int  # counted from 1
    gate: bool
    tokens: TokenKind
    token_count: int
    norm: NormKind
    words_attend: bool
    decoder: DecoderKind
    decoder_input: DecoderInput
    width: int
    layers: int
    existence: ExistenceInput
    config: dict[str, Any] = field(default_factory=dict)  # transformers' `BertConfig`
    mix_prompts: ClassVar[bool] = False
    reconstruction: ClassVar[bool] = False


@dataclass(frozen=True, kw_only=True)
class TpsisConfig:
    """The architecture of TP-SIS."""

    size: tuple[int, int]
    width: int
    layers: int
    mix_prompts: bool
    reconstruction: bool
    config: dict[str, Any] = field(default_factory=dict)  # transformers' `CLIPConfig`
    existence: ClassVar[ExistenceInput] = "none"


NetworkConfig = SwinBertConfig | TpsisConfig
