"""What rebuilds a network without a download. It is saved with the weights."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

Fusion = Literal["mmfb", "pwam", "vltf"]
Tokens = Literal["language", "spatial", "none"]
Norm = Literal["layer", "instance"]
Existence = Literal["language", "tokens", "memory", "none"]
Decoder = Literal["deformable", "convolutional"]
DecoderInput = Literal["fused", "message"]


@dataclass(frozen=True, kw_only=True)
class FusedConfig:
    """RoSIS, LAVT or RefSegformer. `ModelSettings` explains the switches."""

    size: tuple[int, int]
    swin: str
    swin_options: dict[str, Any]  # arguments of timm's constructor
    fusion: Fusion
    first_fused_stage: int
    gate: bool
    tokens: Tokens
    token_count: int
    norm: Norm
    words_attend: bool
    decoder: Decoder
    decoder_input: DecoderInput
    width: int
    layers: int
    existence: Existence
    config: dict[str, Any] = field(default_factory=dict)  # BERT's
    mix_prompts: ClassVar[bool] = False
    reconstruction: ClassVar[bool] = False


@dataclass(frozen=True, kw_only=True)
class ClipConfig:
    """TP-SIS."""

    size: tuple[int, int]
    width: int
    layers: int
    mix_prompts: bool
    reconstruction: bool
    config: dict[str, Any] = field(default_factory=dict)  # CLIP's
    existence: ClassVar[Existence] = "none"


NetworkConfig = FusedConfig | ClipConfig
