"""The `model` section of a recipe: which encoder and decoder, and which initial weights."""

import pkgutil
from typing import Annotated

from pydantic import Field, PositiveInt, field_validator

from surg.errors import UserError, suggest
from surg.models import decoders, lookup
from surg.models.network import Decoder, Encoder, EncoderSpec
from surg.models.weights import pretrained_source
from surg.settings import AddedLater, ExternalInput, Settings


class Architecture(Settings):
    backbone: str = "resnet18.a1_in1k"
    """The encoder: any timm network."""
    frozen: Annotated[bool, AddedLater] = False
    """Keep the encoder's weights. Its features are then computed once, and stored."""
    decoder: Annotated[str, AddedLater] = "deeplab"
    """`deeplab`, `conv` or `linear`."""
    channels: int = Field(96, ge=4, le=2048)
    """Width of the decoder."""
    aspp_rates: tuple[PositiveInt, ...] = (2, 4, 6)
    """Dilations of the ASPP's branches, in the `deeplab` decoder."""
    dropout: Annotated[float, AddedLater] = Field(0.0, ge=0, lt=1)
    """The share of the encoder's channels that each training sample hides from the decoder."""

    @field_validator("decoder")
    @classmethod
    def _check_decoder_exists(cls, name: str) -> str:
        names = [module.name for module in pkgutil.iter_modules(decoders.__path__)]
        if name not in names:
            raise ValueError(f"'{name}' is not a decoder. {suggest(name, names)}")
        return name

    def encoder_spec(self, size: tuple[int, int]) -> EncoderSpec:
        """Return the encoder's spec, as far as these settings determine it."""
        return EncoderSpec(family="timm", name=self.backbone, size=size, frozen=self.frozen)

    def encoder_class(self) -> type[Encoder]:
        return lookup.encoder_class(self.encoder_spec((0, 0)))

    def decoder_class(self) -> type[Decoder]:
        return lookup.decoder_module(self.decoder).DECODER


class ModelSettings(Architecture):
    weights: str = "pretrained"
    """The encoder's initial weights: `pretrained`, `random`, or a safetensors file or hub name."""

    def weights_source(self) -> ExternalInput | None:
        """Return the encoder's initial weights, or None if they are random."""
        if self.weights == "random":
            return None
        if self.weights != "pretrained":
            return pretrained_source(self.weights)
        if "." in self.backbone:  # a tagged name is also its hub name, which saves importing timm
            try:
                return pretrained_source(f"timm/{self.backbone}")
            except UserError:
                check_timm_name(self.backbone)  # a misspelt name gets the clearer message
                raise
        import timm

        check_timm_name(self.backbone)
        config = timm.models.get_pretrained_cfg(self.backbone)
        if config is None or not config.hf_hub_id:
            raise UserError(f"timm has no weights for '{self.backbone}'. Set model.weights.")
        return pretrained_source(config.hf_hub_id)


def check_timm_name(name: str) -> None:
    """Raise UserError if timm has no network of this name."""
    import timm

    if not timm.is_model(name):
        raise UserError(
            f"model.backbone: timm has no network '{name}'. {suggest(name, timm.list_models())}"
        )
