"""A model that stands alone: a folder with its weights, its facts and its own inference code.

The code's `segmenter.py` sets `SEGMENTER` to a class. `SEGMENTER(folder, device)` has:

- `classes`, the names in id order, and `class_ids`, those of them that it can predict;
- `segment(images)`: RGB frames of any size → maps of class ids;
- if it reads text, `find(images, prompt)`: for each frame `present`, `existence` and `mask`.
  It raises ValueError for a prompt that it cannot read.

Its modules import one another relatively, and nothing of surg.
"""

import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from surg.data.store.overlay import PALETTE
from surg.errors import UserError
from surg.inference import loader

FORMAT_VERSION = 1
METADATA_FILE = "model.json"
LOADER_FILE = "loader.py"
NOTICE = "For research only. This model is not a medical device, and not for clinical use."
PREPROCESSING = (
    "RGB, uint8. Each frame is resized to `size` (height, width) with Pillow's bilinear filter, "
    "whatever its aspect ratio. The network normalises the colours itself."
)


def write_bundle(
    folder: Path,
    *,
    classes: Sequence[str],
    code: Sequence[ModuleType],
    requirements: Sequence[str],
    facts: Mapping[str, Any],
) -> None:
    """All but the weights. `requirements` names the packages that `code` imports."""
    (folder / loader.CODE_FOLDER).mkdir()
    for module in code:
        shutil.copy(str(module.__file__), folder / loader.CODE_FOLDER)
    shutil.copy(loader.__file__, folder / LOADER_FILE)
    common = {
        "format": FORMAT_VERSION,
        "notice": NOTICE,
        "classes": list(classes),
        "colours": PALETTE[: len(classes)].tolist(),
        "preprocessing": PREPROCESSING,
        "requirements": list(requirements),
    }
    (folder / METADATA_FILE).write_text(json.dumps(common | dict(facts), indent=2), "utf-8")


def read_bundle_metadata(folder: Path) -> dict[str, Any]:
    try:
        facts = dict(json.loads((folder / METADATA_FILE).read_text("utf-8")))
        newer = facts["format"] > FORMAT_VERSION
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"The model's {METADATA_FILE} is missing or damaged. Copy or promote the model again."
        ) from error
    if newer:
        raise UserError("This model was promoted by a newer surg. Upgrade to use it.")
    return facts


def open_bundle(folder: Path, device: Any = None) -> Any:
    """The segmenter of a model that a user named."""
    from safetensors import SafetensorError

    read_bundle_metadata(folder)
    try:
        return loader.load_segmenter(folder, device)
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"The model's files are incomplete or damaged ({error}). Copy or promote it again."
        ) from error
