"""Finds the class of an encoder or a decoder by the name in its spec.

The name is that of a built-in module, or the id of a user's class.
"""

from importlib import import_module
from types import ModuleType
from typing import Any

from ..engine.user_code.importer import import_class, is_class_id
from .network import Decoder, DecoderSpec, EncoderSpec


def encoder_module(spec: EncoderSpec) -> ModuleType:
    return import_module(f".encoders.{spec.family}", __package__)


def encoder_class(spec: EncoderSpec) -> Any:
    return import_class(spec.family) if is_class_id(spec.family) else encoder_module(spec).ENCODER


def decoder_module(name: str) -> ModuleType:
    """Return the decoder's module. In a name such as `smp.unet`, that is the first part."""
    return import_module(f".decoders.{name.partition('.')[0]}", __package__)


def decoder_class(name: str) -> Any:
    return import_class(name) if is_class_id(name) else decoder_module(name).DECODER


def build_decoder(spec: DecoderSpec) -> Decoder:
    decoder: Decoder = decoder_class(spec.name)(spec)
    return decoder
