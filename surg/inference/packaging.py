"""Packages an encoder and a decoder, or an ensemble of several, as a standalone bundle."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from surg.digests import file_digest
from surg.engine.user_code import importer
from surg.inference.bundle import write_bundle
from surg.inference.user_code import standalone_class
from surg.models import cpu_ops, ensemble, lookup, network, postprocess, segmenter
from surg.models.build import BACKBONE_FILE, HEAD_FILE
from surg.models.encoders import probing
from surg.models.weights import read_metadata

COMMON_REQUIREMENTS = ("numpy", "pillow", "safetensors", "torch")


@dataclass(frozen=True, kw_only=True)
class SavedModel:
    backbone: Path
    head: Path
    size: tuple[int, int]  # of the frames that it was trained on


def package_model(
    folder: Path,
    model: SavedModel,
    *,
    classes: Sequence[str],
    channels: Sequence[int],
    postprocessor: postprocess.Postprocessor,
) -> None:
    """Write the weights, the inference code and the metadata into `folder`.

    `classes` holds the dataset's class names, and `channels` the class id of each output channel.
    """
    shutil.copyfile(model.backbone, folder / BACKBONE_FILE)
    shutil.copyfile(model.head, folder / HEAD_FILE)
    facts = {
        "size": model.size,
        "channels": channels,
        "backbone": read_metadata(model.backbone),
        "head": read_metadata(model.head),
        "postprocess": asdict(postprocessor),
    }
    _write_code_and_metadata(folder, [model], [segmenter], classes, facts)


def package_ensemble(
    folder: Path,
    models: Sequence[SavedModel],
    *,
    size: tuple[int, int],
    classes: Sequence[str],
    channels: Sequence[int],
    postprocessor: postprocess.Postprocessor,
) -> None:
    """Write a bundle that averages these models. Those with equal encoders share one."""
    digests = {path: file_digest(path) for path in {model.backbone for model in models}}
    encoder_indices: dict[object, int] = {}
    encoders: list[dict[str, Any]] = []
    members: list[dict[str, Any]] = []
    for model in models:
        index = encoder_indices.setdefault((digests[model.backbone], model.size), len(encoders))
        if index == len(encoders):
            encoder = _copy_weights(model.backbone, folder / f"backbone-{index}.safetensors")
            encoders.append(encoder | {"size": model.size})
        decoder = _copy_weights(model.head, folder / f"head-{len(members)}.safetensors")
        members.append(decoder | {"encoder": index})
    facts = {
        "size": size,
        "channels": channels,
        "encoders": encoders,
        "members": members,
        "postprocess": asdict(postprocessor),
    }
    _write_code_and_metadata(folder, models, [segmenter, ensemble], classes, facts)


def _copy_weights(source: Path, copy: Path) -> dict[str, Any]:
    """Copy a weights file, and return its description for the bundle's metadata."""
    shutil.copyfile(source, copy)
    return {"file": copy.name, "spec": read_metadata(source)}


def _write_code_and_metadata(
    folder: Path,
    models: Sequence[SavedModel],
    segmenter_code: Sequence[ModuleType],
    classes: Sequence[str],
    facts: Mapping[str, Any],
) -> None:
    modules = []
    class_ids: list[str] = []  # of the users' own classes
    for model in models:
        encoder_spec = network.EncoderSpec.from_json(read_metadata(model.backbone))
        decoder_name = network.DecoderSpec.from_json(read_metadata(model.head)).name
        if not importer.is_class_id(encoder_spec.family):
            modules.append(lookup.encoder_module(encoder_spec))
        if not importer.is_class_id(decoder_name):
            modules.append(lookup.decoder_module(decoder_name))
        class_ids += filter(importer.is_class_id, (encoder_spec.family, decoder_name))
    libraries = [name for module in modules for name in getattr(module, "REQUIREMENTS", ())]
    for class_id in dict.fromkeys(class_ids):
        standalone = standalone_class(class_id)
        standalone.write(folder)
        modules += standalone.surg_modules
        libraries += standalone.requirements

    write_bundle(
        folder,
        classes=classes,
        code=[cpu_ops, network, importer, lookup, probing, *modules, postprocess, *segmenter_code],
        requirements=sorted({*COMMON_REQUIREMENTS, *libraries}),
        facts=facts,
    )
