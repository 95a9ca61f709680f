"""Stores the files that teaching needs, under SURG_HOME/memories, named by their digests.

Cut-outs and backgrounds are patient pixels, so they go neither into a model nor to MLflow.
"""

import shutil
import uuid
from pathlib import Path

from surg.digests import file_digest
from surg.engine.storage import shared_storage
from surg.errors import UserError
from surg.home import state_folder

FOLDER = "memories"


def store_file(file: Path) -> str:
    """Store a copy of a file, in shared storage too if there is any. Return its digest."""
    digest = file_digest(file)
    path = _local_path(digest)
    if not _is_intact(digest):
        temporary = path.with_name(f".{uuid.uuid4().hex}")
        shutil.copyfile(file, temporary)
        temporary.replace(path)

    storage = shared_storage()
    shared_name = f"{FOLDER}/{path.name}"
    if storage and not storage.exists(shared_name):
        storage.write(shared_name, path)
    return digest


def find_stored_file(digest: str) -> Path:
    """Return the path of a stored file, which is downloaded if this node lacks it.

    Raises:
        UserError: No intact copy exists.
    """
    path = _local_path(digest)
    storage = shared_storage()
    if storage and not _is_intact(digest):
        storage.download(f"{FOLDER}/{path.name}", path)
    if not _is_intact(digest):
        raise UserError(
            f"The model's memory {path} is missing or damaged. It is not part of the model: "
            f"copy the folder '{FOLDER}' from the SURG_HOME in which the model was promoted."
        )
    return path


def _local_path(digest: str) -> Path:
    return state_folder(FOLDER) / f"{digest}.safetensors"


def _is_intact(digest: str) -> bool:
    path = _local_path(digest)
    return path.is_file() and file_digest(path) == digest
