"""Gives a user's own encoder its initial weights."""

from safetensors import SafetensorError
from safetensors.torch import load_file

from surg.errors import UserError
from surg.models.lookup import encoder_class
from surg.models.network import Encoder, EncoderSpec
from surg.models.weights import fetch_pretrained
from surg.redact import MAX_CAUSE_LENGTH
from surg.settings import ExternalInput

# Stands for what the class's `load_pretrained` loads. That code is in the stage's key already.
OWN_WEIGHTS = ExternalInput(digest="load_pretrained", location="load_pretrained")


def own_weights(encoder: type[Encoder]) -> ExternalInput | None:
    """Return what `model.weights=pretrained` stands for. With None, `__init__` sets the weights."""
    return OWN_WEIGHTS if hasattr(encoder, "load_pretrained") else None


def new_user_encoder(spec: EncoderSpec, weights: ExternalInput | None) -> Encoder:
    """Build a user's encoder. Raise UserError if a file of weights does not fit it."""
    encoder = encoder_class(spec)(spec)
    if weights == OWN_WEIGHTS:
        encoder.load_pretrained()
    elif weights:
        try:
            normalisation = {"mean": encoder.mean, "std": encoder.std}
            encoder.load_state_dict(normalisation | load_file(fetch_pretrained(weights)))
        except (RuntimeError, SafetensorError) as error:
            details = " ".join(str(error).split())[:MAX_CAUSE_LENGTH]  # torch takes several lines
            raise UserError(
                f"model.weights: '{weights.location}' does not fit {type(encoder).__name__} "
                f"({details}). Save its `state_dict()` with safetensors."
            ) from error
    return encoder
