"""The settings of a text-prompted model, and what each family makes of those left open."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from surg.errors import UserError
from surg.rosis.model.blueprint import (
    ClipConfig,
    Decoder,
    DecoderInput,
    Existence,
    FusedConfig,
    Fusion,
    NetworkConfig,
    Norm,
    Tokens,
)
from surg.rosis.model.layers import CHANNELS_PER_HEAD
from surg.settings import Settings

Family = Literal["rosis", "lavt", "refsegformer", "tpsis"]

RANDOM = "random"
COARSEST_STRIDE = 32

_ROSIS: dict[str, Any] = {
    "fusion": "mmfb",
    "first_fused_stage": 1,
    "gate": True,
    "decoder": "deformable",
    "decoder_input": "fused",
    "existence": "language",
}
WIRING: dict[str, dict[str, Any]] = {
    "rosis": _ROSIS,
    "lavt": _ROSIS
    | {"fusion": "pwam", "decoder": "convolutional", "decoder_input": "message"}
    | {"existence": "none"},
    "refsegformer": _ROSIS
    | {"fusion": "vltf", "first_fused_stage": 2, "gate": False, "decoder_input": "message"}
    | {"existence": "memory"},
}
TPSIS_ONLY = ("mix_prompts", "reconstruction")


class PromptModelSettings(Settings):
    family: Family = "rosis"
    """Which model. It decides the switches, here and in other sections, that are left null."""
    swin: str = "swin_tiny_patch4_window7_224.ms_in1k"
    """A Swin Transformer of timm's."""
    weights: str = "pretrained"
    """Swin's: `pretrained` (timm's), `random`, or a safetensors file, folder or hub name."""
    swin_width: Annotated[int, Field(ge=8, le=512, multiple_of=8)] | None = None
    """Channels of Swin's first stage, for a smaller one with random weights."""
    swin_depths: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt] | None = None
    """Blocks in each of Swin's stages, likewise."""
    window: int = Field(8, ge=2, le=32)
    """Side of Swin's attention windows. Pretrained position biases are resized to it."""
    drop_path: float = Field(0.1, ge=0, lt=1)
    """Swin's stochastic depth."""
    bert: str = "google/bert_uncased_L-2_H-128_A-2"
    """A BERT on the hub or in a folder, or `random` for a tiny untrained one."""
    clip: str = "openai/clip-vit-base-patch16"
    """TP-SIS's encoders: a CLIP ViT on the hub or in a folder, or `random` for a tiny one."""
    fusion: Fusion | None = None
    """The block that brings words into the image encoder."""
    first_fused_stage: int | None = Field(None, ge=1, le=4)
    """Stages before this one see no text."""
    gate: bool | None = None
    """Pass the fusion's message through the selective gate block."""
    tokens: Tokens = "language"
    """MMFB's learned tokens sum up the words, or the pixels, or are left out."""
    token_count: int = Field(20, ge=2, le=256)
    """MMFB's learned tokens, or VLTF's memory tokens."""
    norm: Norm = "instance"
    """After MMFB's attentions: normalise over the channels, or over the tokens and pixels."""
    words_attend: bool = False
    """VLTF's words first attend to the pixels, as in its paper but not its released code."""
    decoder: Decoder | None = None
    """The pixel decoder."""
    decoder_input: DecoderInput | None = None
    """The decoder reads the fused features, or the fusion's messages alone."""
    width: int = Field(96, ge=16, le=1024, multiple_of=8)
    """The decoder's channels."""
    layers: int = Field(2, ge=1, le=12)
    """The decoder's attention layers."""
    existence: Existence | None = None
    """The existence head reads BERT's words, stage 4's tokens, or stage 2's (detached)."""
    mix_prompts: bool = False
    """TP-SIS learns how to weigh the masks of a class's prompts."""
    reconstruction: bool = False
    """TP-SIS also learns to repaint the patches that it finds hardest."""

    @model_validator(mode="after")
    def _switches_fit(self) -> Self:
        for name in WIRING["rosis"] if self.family == "tpsis" else TPSIS_ONLY:
            if getattr(self, name) is not type(self).model_fields[name].default:
                raise ValueError(f"{name} has no meaning for the family {self.family}.")
        if (self.swin_width or self.swin_depths) and self.weights == "pretrained":
            raise ValueError("swin_width and swin_depths need weights: random, or a fitting file.")
        return self

    def blueprint(self, size: tuple[int, int]) -> NetworkConfig:
        """Settings without effect are normalised, so that they do not change a stage's key."""
        if any(side % COARSEST_STRIDE for side in size):
            raise UserError(
                f"data.size: text-prompted models need sides that are multiples of 32, not {size}."
            )
        shape: dict[str, Any] = {"size": size, "width": self.width, "layers": self.layers}
        if self.family == "tpsis":
            return ClipConfig(**shape, **{name: getattr(self, name) for name in TPSIS_ONLY})
        wiring = {
            name: usual if getattr(self, name) is None else getattr(self, name)
            for name, usual in WIRING[self.family].items()
        }
        tokens = self.tokens if wiring["fusion"] == "mmfb" else "none"
        counted = tokens != "none" or wiring["fusion"] == "vltf"
        if wiring["decoder"] == "convolutional":
            shape["layers"] = 0
        return FusedConfig(
            **shape,
            **wiring,
            swin=self.swin,
            swin_options=self._swin_options(),
            tokens=tokens,
            norm=self.norm if wiring["fusion"] == "mmfb" else "instance",
            token_count=self.token_count * counted,
            words_attend=self.words_attend and wiring["fusion"] == "vltf",
        )

    def _swin_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"window_size": self.window, "drop_path_rate": self.drop_path}
        if width := self.swin_width:
            first = 1 if width % CHANNELS_PER_HEAD else width // CHANNELS_PER_HEAD
            options |= {"embed_dim": width, "num_heads": [first << stage for stage in range(4)]}
        return options | ({"depths": list(self.swin_depths)} if self.swin_depths else {})
