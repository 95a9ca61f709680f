"""Packages an encoder and a decoder as a standalone bundle."""

import shutil
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from surg.engine.user_code import importer
from surg.inference.bundle import write_bundle
from surg.inference.user_code import standalone_class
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
    encoder_spec = network.EncoderSpec.from_json(read_metadata(backbone))
    decoder_name = network.DecoderSpec.from_json(read_metadata(head)).name

    modules = []
    if not importer.is_class_id(encoder_spec.family):
        modules.append(lookup.encoder_module(encoder_spec))
    if not importer.is_class_id(decoder_name):
        modules.append(lookup.decoder_module(decoder_name))
    libraries = [name for module in modules for name in getattr(module, "REQUIREMENTS", ())]
    for class_id in filter(importer.is_class_id, (encoder_spec.family, decoder_name)):
        standalone = standalone_class(class_id)
        standalone.write(folder)
        modules += standalone.surg_modules
        libraries += standalone.requirements

    write_bundle(
        folder,
        classes=classes,
        code=[cpu_ops, network, importer, lookup, probing, *modules, postprocess, segmenter],
        requirements=sorted({*COMMON_REQUIREMENTS, *libraries}),
        facts={
            "size": size,
            "channels": channels,
            "backbone": read_metadata(backbone),
            "head": read_metadata(head),
            "postprocess": asdict(postprocessor),
        },
    )
