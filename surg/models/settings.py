"""The `model` section of a recipe: which encoder and decoder, and which initial weights."""

import pkgutil
from typing import Annotated

from pydantic import Field, PlainSerializer, PositiveInt, SerializationInfo, field_validator

from surg.digests import json_digest
from surg.engine.user_code.importer import is_class_id
from surg.errors import UserError, suggest
from surg.extras import require_extra
from surg.models import decoders, lookup
from surg.models.network import Decoder, Encoder, EncoderSpec
from surg.models.transformers_config import (
    TIMM_PREFIX,
    is_transformers_name,
    read_transformers_options,
)
from surg.models.user_encoders import own_weights
from surg.models.weights import encoder_weights_file, pretrained_source
from surg.settings import KEY_CONTEXT, AddedLater, ExternalInput, Settings


def backbone_identity(name: str) -> str:
    """Return what stands for a backbone in stage keys. A transformers config counts by content."""
    if is_transformers_name(name):
        return json_digest(read_transformers_options(name))
    return name.removeprefix(TIMM_PREFIX)


def _serialise_backbone(name: str, info: SerializationInfo) -> str:
    return backbone_identity(name) if info.context == KEY_CONTEXT else name


BackboneName = Annotated[str, PlainSerializer(_serialise_backbone)]


def decoder_names() -> list[str]:
    """Return the names of the built-in decoders. A module with `VARIANTS` has one for each."""
    names = []
    for module in pkgutil.iter_modules(decoders.__path__):
        variants = getattr(lookup.decoder_module(module.name), "VARIANTS", ())
        names += [f"{module.name}.{variant}" for variant in variants] or [module.name]
    return names


class Architecture(Settings):
    backbone: BackboneName = "resnet18.a1_in1k"
    """The encoder: a timm network, a transformers model's hub id or folder, or `file.py:Class`."""
    frozen: Annotated[bool, AddedLater] = False
    """Keep the encoder's weights. Its features are then computed once, and stored."""
    decoder: Annotated[str, AddedLater] = "deeplab"
    """`deeplab`, `conv`, `linear`, `mlp`, one of smp's such as `smp.unet`, or `file.py:Class`."""
    channels: int = Field(96, ge=4, le=2048)
    """Width of the decoder."""
    aspp_rates: tuple[PositiveInt, ...] = (2, 4, 6)
    """Dilations of the ASPP's branches, in the DeepLab decoders."""
    dropout: Annotated[float, AddedLater] = Field(0.0, ge=0, lt=1)
    """The share of the encoder's channels that each training sample hides from the decoder."""

    @field_validator("decoder")
    @classmethod
    def _check_decoder_exists(cls, name: str) -> str:
        names = decoder_names()
        if name not in names and not is_class_id(name):
            raise ValueError(f"'{name}' is not a decoder. {suggest(name, names)}")
        return name

    def encoder_spec(self, size: tuple[int, int]) -> EncoderSpec:
        """Return the encoder's spec, as far as these settings determine it."""
        if is_class_id(self.backbone):
            return EncoderSpec(family=self.backbone, size=size, frozen=self.frozen)
        if is_transformers_name(self.backbone):
            options = read_transformers_options(self.backbone)
            return EncoderSpec(
                family="transformers", size=size, frozen=self.frozen, options=options
            )
        name = self.backbone.removeprefix(TIMM_PREFIX)
        return EncoderSpec(family="timm", name=name, size=size, frozen=self.frozen)

    def encoder_class(self) -> type[Encoder]:
        return lookup.encoder_class(self.encoder_spec((0, 0)))

    def decoder_class(self) -> type[Decoder]:
        return lookup.decoder_class(self.decoder)

    def check_decoder(self) -> None:
        """Raise UserError if the decoder's library is missing, or it cannot use these settings."""
        if not self.decoder.startswith("smp."):
            return
        require_extra("smp", f"model.decoder={self.decoder}")
        if self.decoder.startswith("smp.deeplab") and len(self.aspp_rates) != 3:
            raise UserError(f"model.aspp_rates: {self.decoder} takes exactly three rates.")


class ModelSettings(Architecture):
    weights: str = "pretrained"
    """The encoder's initial weights: `pretrained`, `random`, or a safetensors file or hub name."""

    def weights_source(self) -> ExternalInput | None:
        """Return the encoder's initial weights, or None if they are random."""
        if self.weights == "random":
            return None
        if self.weights == "pretrained" and is_class_id(self.backbone):
            return own_weights(self.encoder_class())
        if self.weights != "pretrained":
            return _find_weights(self.weights, key="model.weights")
        if is_transformers_name(self.backbone):
            read_transformers_options(self.backbone)  # a wrong folder gets the clearer message
            return _find_weights(self.backbone, key="model.backbone")
        return _find_timm_weights(self.backbone.removeprefix(TIMM_PREFIX))


def _find_weights(location: str, *, key: str) -> ExternalInput:
    try:
        return pretrained_source(location, encoder_weights_file)
    except UserError as error:
        raise UserError(f"{key}: {error}") from error


def _find_timm_weights(name: str) -> ExternalInput:
    """Return the pretrained weights that timm names for this network."""
    if "." in name:  # a tagged name is also its hub name, which saves importing timm
        try:
            return _find_weights(TIMM_PREFIX + name, key="model.weights")
        except UserError:
            check_timm_name(name)  # a misspelt name gets the clearer message
            raise
    import timm

    check_timm_name(name)
    config = timm.models.get_pretrained_cfg(name)
    if config is None or not config.hf_hub_id:
        raise UserError(f"timm has no weights for '{name}'. Set model.weights.")
    return _find_weights(config.hf_hub_id, key="model.weights")


def check_timm_name(name: str) -> None:
    """Raise UserError if timm has no network of this name."""
    import timm

    if not timm.is_model(name):
        raise UserError(
            f"model.backbone: timm has no network '{name}'. {suggest(name, timm.list_models())}"
        )
