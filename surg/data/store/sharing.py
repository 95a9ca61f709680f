"""Uploads datasets to shared storage, and downloads them on nodes that need them."""

import shutil
import uuid
from pathlib import Path

from surg.data.store.dataset import INDEX, MANIFEST, PIXELS
from surg.engine.storage import shared_storage

FILES = (PIXELS, INDEX, MANIFEST)  # the manifest goes last, and so marks an upload as complete


def share_dataset(folder: Path, name_file: Path | None = None) -> None:
    """Upload a dataset's folder unless it is already there, and the file that names it."""
    storage = shared_storage()
    if storage is None:
        return
    if not storage.exists(f"datasets/{folder.name}/{MANIFEST}"):
        for name in FILES:
            storage.write(f"datasets/{folder.name}/{name}", folder / name)
    if name_file:
        storage.write(f"datasets/{name_file.name}", name_file)


def fetch_dataset(folder: Path) -> bool:
    """Download the dataset whose id is the folder's name. Return whether it is now there."""
    storage = shared_storage()
    if storage is None or not storage.exists(f"datasets/{folder.name}/{MANIFEST}"):
        return False
    draft = folder.with_name(f".fetch-{uuid.uuid4().hex}")
    try:
        if all(storage.download(f"datasets/{folder.name}/{name}", draft / name) for name in FILES):
            draft.rename(folder)
    except OSError:
        if not folder.is_dir():  # otherwise another process on this node has fetched it
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return folder.is_dir()


def fetch_names(root: Path) -> None:
    """Download the files that name datasets. They replace local ones of the same name."""
    if storage := shared_storage():
        with storage.checking_settings():
            found = storage.list("datasets")
        for info in found:
            if info.base_name.endswith(".json"):
                storage.download(f"datasets/{info.base_name}", root / info.base_name)


def unshare_dataset(name_file: Path, dataset_id: str | None) -> None:
    """Remove a name from shared storage, and also the data if `dataset_id` is given."""
    if storage := shared_storage():
        storage.remove(f"datasets/{name_file.name}")
        if dataset_id:
            storage.remove(f"datasets/{dataset_id}/{MANIFEST}")
            storage.remove_folder(f"datasets/{dataset_id}")
