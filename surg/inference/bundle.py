"""Writes and opens model bundles: folders with weights, metadata and their own inference code.

The code's `segmenter.py` sets `SEGMENTER` to a class. `SEGMENTER(folder, device)` has:

- `classes`, the names in id order, and `class_ids`, those of them that it can predict;
- `segment(images)`, which returns a map of class ids for each RGB frame, of any size;
- in a text-prompted model, `find(images, prompt)`, which returns `present`, `existence` and `mask`
  for each frame. It raises ValueError for a prompt that it cannot read.

The code's modules use relative imports for one another, and import nothing from surg.
"""

import json
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from types import ModuleType
from typing import Any

from surg.data.store.overlay import PALETTE
from surg.errors import UserError
from surg.inference import loader
from surg.models.postprocess import Postprocessor
from surg.training.cpu_tuning import limit_threads

FORMAT_VERSION = 2  # in version 1, the code had a class `Segmenter` instead of `SEGMENTER`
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
    """Write a bundle's code and metadata. The caller adds the weights.

    `requirements` names the packages that `code` imports. `facts` is added to the metadata.
    """
    _copy_code(code, folder / loader.CODE_FOLDER)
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


def _copy_code(modules: Sequence[ModuleType], folder: Path) -> None:
    """Copy surg's modules, in their subfolders so that their relative imports still work.

    The last one that sets `SEGMENTER` is the bundle's.
    """
    for module in modules:
        name = module.__name__.removeprefix("surg.")
        copy = folder / f"{name.replace('.', '/')}.py"
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(str(module.__file__), copy)
        if hasattr(module, "SEGMENTER"):
            (folder / "segmenter.py").write_text(f"from .{name} import SEGMENTER\n", "utf-8")


def set_postprocessor(folder: Path, postprocessor: Postprocessor) -> None:
    """Replace the post-processing of a bundle that is being written."""
    metadata = read_bundle_metadata(folder) | {"postprocess": asdict(postprocessor)}
    (folder / METADATA_FILE).write_text(json.dumps(metadata, indent=2), "utf-8")


def read_bundle_metadata(folder: Path) -> dict[str, Any]:
    """Return a bundle's metadata. Raise UserError if it is damaged, or in a newer format."""
    try:
        metadata = dict(json.loads((folder / METADATA_FILE).read_text("utf-8")))
        is_newer = metadata["format"] > FORMAT_VERSION
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"The model's {METADATA_FILE} is missing or damaged. Copy or promote the model again."
        ) from error
    if is_newer:
        raise UserError("This model was promoted by a newer surg. Upgrade to use it.")
    return metadata


def open_bundle(folder: Path, device: Any = None) -> Any:
    """Return a bundle's segmenter. Raise UserError if its files are missing or damaged."""
    from safetensors import SafetensorError

    requirements = read_bundle_metadata(folder).get("requirements", [])
    limit_threads()
    try:
        return loader.load_segmenter(folder, device)
    except ModuleNotFoundError as error:
        package = str(error.name).replace("_", "-")
        if package not in requirements:
            raise
        raise UserError(f"This model needs a library. Run: pip install {package}") from error
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"The model's files are incomplete or damaged ({error}). Copy or promote it again."
        ) from error
