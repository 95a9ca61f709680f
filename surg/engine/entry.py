"""A finished stage: its manifest, and files that are verified when read."""

import json
from functools import lru_cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from surg.digests import file_digest, json_digest
from surg.engine.storage import Storage
from surg.errors import UserError

FORMAT_VERSION = 1
VIEWS = "views"  # pictures and tables for people; no later stage reads them

Curves = dict[str, list[tuple[int, float]]]  # name → (update, value)


class DamagedEntryError(Exception):
    """A file of a cache entry is missing, or does not match its digest."""

    def __init__(self, entry: "CacheEntry") -> None:
        super().__init__(f"The cached stage {entry.manifest.stage} ({entry.key}) is damaged.")
        self.entry = entry


class Manifest(BaseModel):
    """What a cache entry holds, and how it was computed."""

    key: str
    stage: str
    settings: dict[str, Any]
    code: str | None = None  # see `Node.code`
    parents: dict[str, str]  # role → key
    attempt: str  # the folder that holds the files
    files: dict[str, str]  # relative path → digest
    metrics: dict[str, float]
    curves: Curves
    seconds: float
    ended: float  # Unix time
    light: bool
    checkpoints: tuple[str, ...]

    def to_json(self) -> str:
        """Return the text of the manifest's file, with its format and a checksum."""
        body = self.model_dump()
        return json.dumps({"format": FORMAT_VERSION, "checksum": json_digest(body), "entry": body})


@lru_cache(maxsize=256)
def parse_manifest(text: bytes) -> Manifest | None:
    """Parse a manifest's file. Return None if it is damaged."""
    try:
        stored = json.loads(text)
        if stored["format"] > FORMAT_VERSION:
            raise UserError("The stage cache was written by a newer surg. Upgrade to use it.")
        if stored["checksum"] == json_digest(stored["entry"]):
            return Manifest.model_validate(stored["entry"])
    except (ValueError, KeyError, TypeError):
        pass
    return None


class CacheEntry:
    """A stage's committed result. `digest` covers its outputs, and goes in its children's keys."""

    def __init__(self, folder: Path, manifest: Manifest, storage: Storage | None = None) -> None:
        self.manifest = manifest
        self.key = manifest.key
        self.metrics = manifest.metrics
        self._folder = folder / manifest.attempt
        self._storage = storage
        self.outputs = {
            name: digest for name, digest in manifest.files.items() if not name.startswith(VIEWS)
        }
        self.digest = json_digest(self.outputs)

    def shared_name(self, name: str) -> str:
        """Return the name of one of the entry's files in shared storage."""
        return f"cache/{self.key}/{self.manifest.attempt}/{name}"

    def path(self, name: str) -> Path:
        """Return the path of a verified file, which is downloaded if this node lacks it.

        Raises:
            DamagedEntryError: No intact copy exists.
        """
        path = self._folder / name
        if self._is_intact(name):
            return path
        downloaded = self._storage and self._storage.download(self.shared_name(name), path)
        if downloaded and self._is_intact(name):
            return path
        raise DamagedEntryError(self)

    def _is_intact(self, name: str) -> bool:
        path = self._folder / name
        try:
            status = path.stat()
            digest = _cached_digest(path, status.st_size, status.st_ctime_ns)
        except FileNotFoundError:
            return False
        return digest == self.manifest.files[name]


@lru_cache(maxsize=2**16)  # stored features have a file per frame, and each epoch reads them all
def _cached_digest(path: Path, size: int, changed_at_ns: int) -> str:
    """Return a file's digest. A new size or change time makes it read the file again."""
    return file_digest(path)
