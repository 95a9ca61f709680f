"""Datasets in shared storage. A node copies one when it first needs it."""

import shutil
import uuid
from pathlib import Path

from surg.data.store.dataset import INDEX, MANIFEST, PIXELS
from surg.engine.storage import shared_storage

FILES = (PIXELS, INDEX, MANIFEST)  # the manifest last, since it says that the rest is there


def share_dataset(folder: Path, pointer: Path | None = None) -> None:
    """Upload a dataset's folder unless it is there, and the file that gives it a name."""
    if (storage := shared_storage()) is None:
        return
    if not storage.exists(f"datasets/{folder.name}/{MANIFEST}"):
        for name in FILES:
            storage.write(f"datasets/{folder.name}/{name}", folder / name)
    if pointer:
        storage.write(f"datasets/{pointer.name}", pointer)


def fetch_dataset(folder: Path) -> bool:
    storage = shared_storage()
    if storage is None or not storage.exists(f"datasets/{folder.name}/{MANIFEST}"):
        return False
    draft = folder.with_name(f".fetch-{uuid.uuid4().hex}")
    try:
        if all(storage.download(f"datasets/{folder.name}/{name}", draft / name) for name in FILES):
            draft.rename(folder)
    except OSError:
        if not folder.is_dir():  # else another process on this node was first
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return folder.is_dir()


def fetch_names(root: Path) -> None:
    """Where both have a name, the shared one wins."""
    if storage := shared_storage():
        with storage.first_contact():
            found = storage.list("datasets")
        for info in found:
            if info.base_name.endswith(".json"):
                storage.download(f"datasets/{info.base_name}", root / info.base_name)


def unshare_dataset(pointer: Path, dataset_id: str | None) -> None:
    if storage := shared_storage():
        storage.remove(f"datasets/{pointer.name}")
        if dataset_id:
            storage.remove(f"datasets/{dataset_id}/{MANIFEST}")
            storage.remove_folder(f"datasets/{dataset_id}")
