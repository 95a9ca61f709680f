"""Finds the class of an encoder or a decoder by the name in its spec."""

from importlib import import_module
from types import ModuleType
from typing import Any

from .network import Decoder, DecoderSpec, EncoderSpec


def encoder_module(spec: EncoderSpec) -> ModuleType:
    return import_module(f".encoders.{spec.family}", __package__)


def encoder_class(spec: EncoderSpec) -> Any:
    return encoder_module(spec).ENCODER


def decoder_module(name: str) -> ModuleType:
    """Return the decoder's module. In a name such as `smp.unet`, that is the first part."""
    return import_module(f".decoders.{name.partition('.')[0]}", __package__)


def build_decoder(spec: DecoderSpec) -> Decoder:
    decoder: Decoder = decoder_module(spec.name).DECODER(spec)
    return decoder
