"""Passes a parent model's own encoder and decoder classes on to teaching, on any node."""

from pathlib import Path
from tempfile import TemporaryDirectory

from surg.engine.user_code.importer import ENTRY_FILE, UserFile, known_classes, read_bundled_classes
from surg.models.weights import read_metadata, save_weights
from surg.rebalance.memory_store import find_stored_file, store_file


def store_parent_classes(bundle: Path) -> str:
    """Store the users' code in a promoted model, and return its digest, or "" if it has none."""
    sources = {class_id: file.sources for class_id, file in read_bundled_classes(bundle).items()}
    if not sources:
        return ""
    with TemporaryDirectory() as temp:
        path = Path(temp, "code.safetensors")
        save_weights(path, {}, sources)
        return store_file(path)


def load_parent_classes(digest: str) -> None:
    """Make the stored classes known to this process, so that it can load the parent's weights."""
    for class_id, sources in read_metadata(find_stored_file(digest)).items():
        known_classes.setdefault(class_id, UserFile(f"{class_id}/{ENTRY_FILE}", sources))
