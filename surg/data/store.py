"""Imported datasets: encoded frames and masks in Arrow files, found by name or by id."""

import hashlib
import io
import json
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from PIL import Image

from surg.digests import json_digest
from surg.errors import UserError, suggest
from surg.home import check_name, state_folder, write_atomically

FORMAT_VERSION = 1
IGNORE = 255
SPLITS = ("train", "val", "test")
PIXELS_SCHEMA = pa.schema([("image", pa.large_binary()), ("mask", pa.large_binary())])


@dataclass(frozen=True, kw_only=True)
class Frame:
    name: str
    video: str
    source: str
    split: str
    image: bytes  # an encoded picture
    mask: bytes  # a PNG of class ids


class Dataset:
    """A stored dataset. It never changes: importing other data under its name makes a new one."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest: dict[str, Any] = json.loads((folder / "manifest.json").read_text("utf-8"))
        self.id: str = folder.name
        self.digest: str = self.manifest["digest"]  # of the content, whatever it is called
        self.classes: list[str] = self.manifest["classes"]  # in id order, background first
        self.default_task: str | None = self.manifest["default_task"]
        # Source → the classes that its masks leave out, though its frames may show them.
        self.unlabelled: dict[str, list[str]] = self.manifest["unlabelled"]

    @cached_property
    def index(self) -> pa.Table:
        """A row per frame: name, video, source, split and class_pixels."""
        return pa.ipc.open_file(self.folder / "index.arrow").read_all()

    @cached_property
    def _pixels(self) -> pa.Table:
        return pa.ipc.open_file(pa.memory_map(str(self.folder / "pixels.arrow"))).read_all()

    def __len__(self) -> int:
        return int(self.index.num_rows)

    def splits(self, fold: int | None = None) -> list[str]:
        """Each frame's split: the stored one, or that of one of the stored folds."""
        if fold is not None:
            raise UserError("data.fold is set, but this dataset has no folds.")
        return list(self.index["split"].to_pylist())

    def class_pixels(self) -> NDArray[np.int64]:
        """Frames × classes, at annotation resolution."""
        return np.array(self.index["class_pixels"].to_pylist(), dtype=np.int64)

    def image(self, row: int) -> Image.Image:
        return Image.open(io.BytesIO(self._pixels["image"][row].as_py())).convert("RGB")

    def mask(self, row: int) -> Image.Image:
        return Image.open(io.BytesIO(self._pixels["mask"][row].as_py()))


def write_dataset(
    name: str, classes: Sequence[str], frames: Iterable[Frame], *, default_task: str | None = None
) -> Dataset:
    root = state_folder("datasets")
    draft = Path(tempfile.mkdtemp(dir=root, prefix=".draft-"))
    rows, content, stream = [], hashlib.sha256(), iter(frames)
    with pa.ipc.new_file(draft / "pixels.arrow", PIXELS_SCHEMA) as writer:
        while chunk := list(islice(stream, 64)):
            columns = [[frame.image for frame in chunk], [frame.mask for frame in chunk]]
            writer.write_batch(pa.record_batch(columns, schema=PIXELS_SCHEMA))
            for frame in chunk:
                mask = np.asarray(Image.open(io.BytesIO(frame.mask)))
                counts = np.bincount(mask.ravel(), minlength=len(classes))[: len(classes)]
                row = {key: getattr(frame, key) for key in ("name", "video", "source", "split")}
                rows.append(row | {"class_pixels": counts.tolist()})
                content.update(frame.image + mask.tobytes() + (frame.video + frame.split).encode())
    index = pa.Table.from_pylist(rows)
    with pa.ipc.new_file(draft / "index.arrow", index.schema) as writer:
        writer.write_table(index)
    digest = json_digest([content.hexdigest(), list(classes)])
    manifest = {
        "format": FORMAT_VERSION,
        "digest": digest,
        "classes": list(classes),
        "default_task": default_task,
        "unlabelled": {},
    }
    (draft / "manifest.json").write_text(json.dumps(manifest), "utf-8")
    folder = root / digest[:32]
    if folder.exists():
        shutil.rmtree(draft)
    else:
        draft.rename(folder)
    write_atomically(root / f"{check_name(name, 'dataset')}.json", json.dumps({"id": folder.name}))
    return Dataset(folder)


def dataset_names() -> list[str]:
    return sorted(path.stem for path in state_folder("datasets").glob("*.json"))


def open_dataset(name: str) -> Dataset:
    if name not in (names := dataset_names()):
        raise UserError(
            f"No dataset is named '{name}'. {suggest(name, names)} "
            f"To add one: surg data import SOURCE --name {name}"
        )
    pointer = state_folder("datasets") / f"{name}.json"
    return dataset_by_id(json.loads(pointer.read_text("utf-8"))["id"])


def dataset_by_id(dataset_id: str) -> Dataset:
    """Sweeps keep the id, so that a later import under the same name changes nothing for them."""
    return Dataset(state_folder("datasets") / dataset_id)
