"""Creates, names, opens and removes datasets.

A name is a small JSON file that holds an id. The id names a folder, which never changes.
"""

import io
import json
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from PIL import Image

from surg.data.store.dataset import MANIFEST, DamagedDataset, Dataset
from surg.data.store.draft import Draft
from surg.data.store.frames import pixel_view
from surg.data.store.run_length import RunLengthMask
from surg.data.store.sharing import fetch_dataset, fetch_names, share_dataset, unshare_dataset
from surg.errors import UserError, suggest
from surg.home import check_name, state_folder, surg_home, write_atomically

ID_PATTERN = re.compile(r"[0-9a-f]{32}")
DRAFT_PREFIX = ".draft-"


@dataclass(frozen=True, kw_only=True)
class LabelledFrame:
    """One frame for `write_dataset`."""

    name: str
    video: str
    source: str
    split: str
    image: bytes  # the content of an image file
    mask: bytes  # a PNG of class ids


def _root() -> Path:
    return state_folder("datasets")


def _store_lock() -> FileLock:
    return FileLock(_root() / ".lock")


def _draft_lock(folder: Path) -> FileLock:
    """Return the lock that a draft's writer holds. It is released if the writer is killed."""
    return FileLock(folder / ".lock", timeout=0)


def _new_draft_path() -> Path:
    return _root() / f"{DRAFT_PREFIX}{uuid.uuid4().hex}"


@contextmanager
def open_draft(classes: Sequence[str]) -> Iterator[Draft]:
    """Yield a new draft, which is deleted afterwards unless `commit_draft` has taken it."""
    with ExitStack() as cleanup:
        with _store_lock():
            _delete_unused()
            folder = _new_draft_path()
            (folder / "dataset").mkdir(parents=True)
            cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
            cleanup.enter_context(_draft_lock(folder))
        yield cleanup.enter_context(closing(Draft(folder / "dataset", classes)))


def commit_draft(name: str, draft: Draft, dataset_id: str) -> Dataset:
    """Move a finished draft into the store, and point the name at it atomically."""
    folder = _root() / dataset_id
    with _store_lock():
        if folder.exists() and not _is_complete(folder):
            _delete(folder)
        if folder.exists():  # the same dataset again, of which only the notes can differ
            (draft.folder / MANIFEST).replace(folder / MANIFEST)
        else:
            draft.folder.rename(folder)
        write_atomically(_name_file(name), json.dumps({"id": dataset_id}))
        _delete_unused()
        share_dataset(folder, _name_file(name))
        return Dataset(folder)


def write_dataset(
    name: str,
    classes: Sequence[str],
    frames: Iterable[LabelledFrame],
    *,
    default_task: str | None = None,
) -> Dataset:
    """Store generated frames as a dataset, unchecked. For users' files, use `import_dataset`."""
    check_name(name, "dataset")
    records, splits = [], []
    with open_draft(classes) as draft:
        for frame in frames:
            image = Image.open(io.BytesIO(frame.image)).convert("RGB")
            mask = np.asarray(Image.open(io.BytesIO(frame.mask)))
            record = draft.add(
                name=frame.name,
                video=frame.video,
                source=frame.source,
                encoded=frame.image,
                pixels=pixel_view(image),
                mask=RunLengthMask.of(mask),
            )
            records.append(record)
            splits.append(frame.split)
        tasks = [default_task] if default_task else []
        dataset_id = draft.finish(records, splits, tasks=tasks)
        return commit_draft(name, draft, dataset_id)


def dataset_names() -> list[str]:
    fetch_names(_root())
    return sorted(path.stem for path in _root().glob("[!.]*.json"))


def open_dataset(name: str) -> Dataset:
    _check_exists(name)
    dataset_id = _id_of(name)
    if dataset_id is None:
        raise UserError(f"{_name_file(name)} is damaged. Import '{name}' again.")
    return dataset_by_id(dataset_id)


def dataset_by_id(dataset_id: str) -> Dataset:
    """Open a dataset by its id, downloading it from shared storage if needed.

    Sweeps record the id, so a later import under the same name changes nothing for them.
    """
    folder = _root() / dataset_id
    if not (ID_PATTERN.fullmatch(dataset_id) and (folder.is_dir() or fetch_dataset(folder))):
        raise UserError(
            f"The dataset with id {dataset_id} is no longer in {_root()}. "
            "Importing the same files with the same options brings it back."
        )
    return Dataset(folder)


def sweeps_by_dataset() -> dict[str, list[str]]:
    """Return the names of the sweeps that use each dataset id."""
    sweeps: dict[str, list[str]] = {}
    for path in sorted(surg_home().glob("sweeps/*/dataset")):
        dataset_id = path.read_text("utf-8").strip()
        sweeps.setdefault(dataset_id, []).append(path.parent.name)
    return sweeps


def remove_dataset(name: str, *, force: bool = False) -> None:
    """Remove a name, and its data unless another name points to it.

    Raises:
        UserError: Sweeps use the dataset, and `force` is not set.
    """
    with _store_lock():
        _check_exists(name)
        dataset_id = _id_of(name) or ""
        other_names = [other for other in dataset_names() if other != name]
        has_other_name = dataset_id in map(_id_of, other_names)
        sweeps = sweeps_by_dataset().get(dataset_id)
        if sweeps and not force:
            raise UserError(
                f"'{name}' is the data of these sweeps: {', '.join(sweeps)}. Without it they can "
                "be neither continued nor promoted. To remove it all the same, add --force."
            )
        _name_file(name).unlink()
        unshare_dataset(_name_file(name), None if has_other_name else dataset_id)
        if dataset_id and not has_other_name and (_root() / dataset_id).exists():
            _delete(_root() / dataset_id)
        _delete_unused()


def _name_file(name: str) -> Path:
    return _root() / f"{name}.json"


def _check_exists(name: str) -> None:
    names = dataset_names()
    if name not in names:
        raise UserError(
            f"No dataset is named '{name}'. {suggest(name, names)} "
            f"To add one: surg data import SOURCE --name {name}"
        )


def _id_of(name: str) -> str | None:
    """Return the id that a name points to, or None if its file is damaged."""
    with suppress(ValueError, KeyError, TypeError):
        dataset_id: str = json.loads(_name_file(name).read_text("utf-8"))["id"]
        if ID_PATTERN.fullmatch(dataset_id):
            return dataset_id
    return None


def _is_complete(folder: Path) -> bool:
    try:
        return Dataset(folder).is_complete()
    except DamagedDataset:
        return False


def _delete(folder: Path) -> None:
    # Renamed first, so that a killed process cannot leave a partial dataset under its id.
    shutil.rmtree(folder.rename(_new_draft_path()))


def _delete_unused() -> None:
    """Delete the drafts of killed imports, and versions that no name or sweep points to."""
    in_use = {_id_of(name) for name in dataset_names()} | set(sweeps_by_dataset())
    for folder in list(_root().iterdir()):
        if ID_PATTERN.fullmatch(folder.name) and folder.name not in in_use:
            _delete(folder)
        elif folder.name.startswith(DRAFT_PREFIX):
            with suppress(Timeout, FileNotFoundError), _draft_lock(folder):
                shutil.rmtree(folder, ignore_errors=True)
