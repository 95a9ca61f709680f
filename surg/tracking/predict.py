"""Segmenting pictures with a promoted model."""

from pathlib import Path

import numpy as np
from PIL import Image

from surg.data.findings import BadFile
from surg.data.overlay import PALETTE, overlay
from surg.data.pictures import read_picture
from surg.errors import UserError
from surg.pipeline.loader import load_segmenter
from surg.tracking.registry import fetched_bundle


def predict(model: str, source: Path, out: Path) -> dict[str, str]:
    try:
        image = read_picture(source).pixels
    except BadFile as problem:
        raise UserError(str(problem)) from problem
    with fetched_bundle(model) as bundle:
        (labels,) = load_segmenter(bundle).segment([image])
    label_map = Image.fromarray(labels)
    label_map.putpalette(PALETTE.tobytes())
    paths = {
        "labels": out / "labels" / f"{source.stem}.png",
        "overlay": out / "overlays" / f"{source.stem}.jpg",
    }
    for path in paths.values():
        path.parent.mkdir(parents=True, exist_ok=True)
    label_map.save(paths["labels"])
    Image.fromarray(overlay(np.asarray(image), labels)).save(paths["overlay"], quality=92)
    return {kind: str(path) for kind, path in paths.items()}
