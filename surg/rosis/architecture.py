"""The `model` settings, and the network config that they give for each family."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from surg.errors import UserError
from surg.rosis.model.config import (
    DecoderInput,
    DecoderKind,
    ExistenceInput,
    FusionKind,
    NetworkConfig,
    NormKind,
    SwinBertConfig,
    TokenKind,
    TpsisConfig,
)
from surg.rosis.model.layers import CHANNELS_PER_HEAD
from surg.settings import Settings

Family = Literal["rosis", "lavt", "refsegformer", "tpsis"]

RANDOM = "random"  # instead of the name of pretrained weights
COARSEST_STRIDE = 32

# Each family's values for the settings that are left null. TP-SIS has none of these.
ARCHITECTURE_DEFAULTS: dict[Family, dict[str, Any]] = {
    "rosis": {
        "fusion": "mmfb",
        "first_fused_stage": 1,
        "gate": True,
        "decoder": "deformable",
        "decoder_input": "fused",
        "existence": "language",
    },
    "lavt": {
        "fusion": "pwam",
        "first_fused_stage": 1,
        "gate": True,
        "decoder": "convolutional",
        "decoder_input": "message",
        "existence": "none",
    },
    "refsegformer": {
        "fusion": "vltf",
        "first_fused_stage": 2,
        "gate": False,
        "decoder": "deformable",
        "decoder_input": "message",
        "existence": "memory",
    },
}
SWIN_BERT_ONLY = tuple(ARCHITECTURE_DEFAULTS["rosis"])
TPSIS_ONLY = ("mix_prompts", "reconstruction")


class PromptModelSettings(Settings):
    family: Family = "rosis"
    """The kind of model. It fills in the settings that are left null, in any section."""
    swin: str = "swin_tiny_patch4_window7_224.ms_in1k"
    """The image encoder: the name of a Swin Transformer in timm."""
    weights: str = "pretrained"
    """Swin's weights: `pretrained`, `random`, or a safetensors file, folder or hub name."""
    swin_width: Annotated[int, Field(ge=8, le=512, multiple_of=8)] | None = None
    """Channels of Swin's first stage, to build a smaller Swin with random weights."""
    swin_depths: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt] | None = None
    """Blocks in each of Swin's stages, to build a smaller Swin with random weights."""
    window: int = Field(8, ge=2, le=32)
    """Side of Swin's attention windows. Pretrained position biases are resized to it."""
    drop_path: float = Field(0.1, ge=0, lt=1)
    """Swin's stochastic depth rate."""
    bert: str = "google/bert_uncased_L-2_H-128_A-2"
    """A BERT on the hub or in a folder, or `random` for a tiny untrained one."""
    clip: str = "openai/clip-vit-base-patch16"
    """TP-SIS's encoders: a CLIP ViT on the hub or in a folder, or `random` for a tiny one."""
    fusion: FusionKind | None = None
    """The block that brings words into the image encoder."""
    first_fused_stage: int | None = Field(None, ge=1, le=4)
    """The first of Swin's stages that has a fusion block."""
    gate: bool | None = None
    """Pass each fusion block's output (its message) through the selective gate block."""
    tokens: TokenKind = "language"
    """What MMFB's learned tokens summarise: the words, or the pixels. `none` leaves them out."""
    token_count: int = Field(20, ge=2, le=256)
    """The number of MMFB's learned tokens, or of VLTF's memory tokens."""
    norm: NormKind = "instance"
    """The norm after MMFB's attention layers: over the channels, or over tokens and pixels."""
    words_attend: bool = False
    """VLTF's words first attend to the pixels, as in its paper but not its released code."""
    decoder: DecoderKind | None = None
    """The pixel decoder."""
    decoder_input: DecoderInput | None = None
    """The decoder takes the fused features, or only the fusion blocks' outputs."""
    width: int = Field(96, ge=16, le=1024, multiple_of=8)
    """The decoder's channels."""
    layers: int = Field(2, ge=1, le=12)
    """The decoder's attention layers."""
    existence: ExistenceInput | None = None
    """The existence head takes BERT's words, stage 4's tokens, or stage 2's (detached)."""
    mix_prompts: bool = False
    """TP-SIS learns how to weigh the masks of a class's prompts."""
    reconstruction: bool = False
    """TP-SIS also learns to reconstruct the patches that it finds hardest."""

    @model_validator(mode="after")
    def _check_settings_fit_together(self) -> Self:
        unused_settings = SWIN_BERT_ONLY if self.family == "tpsis" else TPSIS_ONLY
        for name in unused_settings:
            if getattr(self, name) is not type(self).model_fields[name].default:
                raise ValueError(f"{name} has no meaning for the family {self.family}.")
        if (self.swin_width or self.swin_depths) and self.weights == "pretrained":
            raise ValueError(
                "swin_width and swin_depths need weights: random, or a file of that shape."
            )
        return self

    def network_config(self, size: tuple[int, int]) -> NetworkConfig:
        """Return the config of the network for frames of this size.

        Settings that have no effect get fixed values, so that they do not change a stage's key.
        """
        if any(side % COARSEST_STRIDE for side in size):
            raise UserError(
                f"data.size: text-prompted models need sides that are multiples of 32, not {size}."
            )
        if self.family == "tpsis":
            return TpsisConfig(
                size=size,
                width=self.width,
                layers=self.layers,
                mix_prompts=self.mix_prompts,
                reconstruction=self.reconstruction,
            )

        architecture = {
            name: default if getattr(self, name) is None else getattr(self, name)
            for name, default in ARCHITECTURE_DEFAULTS[self.family].items()
        }
        fusion = architecture["fusion"]
        tokens = self.tokens if fusion == "mmfb" else "none"
        has_learned_tokens = tokens != "none" or fusion == "vltf"
        return SwinBertConfig(
            **architecture,
            size=size,
            swin=self.swin,
            swin_options=self._swin_options(),
            width=self.width,
            layers=self.layers if architecture["decoder"] == "deformable" else 0,
            tokens=tokens,
            token_count=self.token_count if has_learned_tokens else 0,
            norm=self.norm if fusion == "mmfb" else "instance",
            words_attend=self.words_attend and fusion == "vltf",
        )

    def _swin_options(self) -> dict[str, Any]:
        """Return the arguments for timm's constructor."""
        options: dict[str, Any] = {"window_size": self.window, "drop_path_rate": self.drop_path}
        if width := self.swin_width:
            first_heads = 1 if width % CHANNELS_PER_HEAD else width // CHANNELS_PER_HEAD
            options["embed_dim"] = width
            options["num_heads"] = [first_heads * 2**stage for stage in range(4)]
        if self.swin_depths:
            options["depths"] = list(self.swin_depths)
        return options
