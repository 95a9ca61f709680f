"""Packages an encoder and a decoder as a standalone bundle."""

import shutil
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from surg.inference.bundle import write_bundle
from surg.models import cpu_ops, lookup, network, postprocess, segmenter
from surg.models.build import BACKBONE_FILE, HEAD_FILE
from surg.models.encoders import probing
from surg.models.weights import read_metadata

COMMON_REQUIREMENTS = ("numpy", "pillow", "safetensors", "torch")


def package_model(
    folder: Path,
    *,
    backbone: Path,
    head: Path,
    classes: Sequence[str],
    channels: Sequence[int],
    size: tuple[int, int],
    postprocessor: postprocess.Postprocessor,
) -> None:
    """Write the weights, the inference code and the metadata into `folder`.

    `classes` holds the dataset's class names, and `channels` the class id of each output channel.
    """
    shutil.copyfile(backbone, folder / BACKBONE_FILE)
    shutil.copyfile(head, folder / HEAD_FILE)
    encoder = lookup.encoder_module(network.EncoderSpec.from_json(read_metadata(backbone)))
    decoder = lookup.decoder_module(network.DecoderSpec.from_json(read_metadata(head)).name)
    libraries = [name for part in (encoder, decoder) for name in getattr(part, "REQUIREMENTS", ())]
    write_bundle(
        folder,
        classes=classes,
        code=[cpu_ops, network, lookup, probing, encoder, decoder, postprocess, segmenter],
        requirements=sorted({*COMMON_REQUIREMENTS, *libraries}),
        facts={
            "size": size,
            "channels": channels,
            "backbone": read_metadata(backbone),
            "head": read_metadata(head),
            "postprocess": asdict(postprocessor),
        },
    )
