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
    def __init__(self, entry: "CacheEntry") -> None:
        super().__init__(f"The cached stage {entry.manifest.stage} ({entry.key}) is damaged.")
        self.entry = entry


class Manifest(BaseModel):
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

    def sealed(self) -> str:
        body = self.model_dump()
        return json.dumps({"format": FORMAT_VERSION, "checksum": json_digest(body), "entry": body})


@lru_cache(maxsize=256)
def parse_manifest(text: bytes) -> Manifest | None:
    """None if it is damaged."""
    try:
        sealed = json.loads(text)
        if sealed["format"] > FORMAT_VERSION:
            raise UserError("The stage cache was written by a newer surg. Upgrade to use it.")
        if sealed["checksum"] == json_digest(sealed["entry"]):
            return Manifest.model_validate(sealed["entry"])
    except (ValueError, KeyError, TypeError):
        pass
    return None


class CacheEntry:
    def __init__(self, folder: Path, manifest: Manifest, storage: Storage | None = None) -> None:
        self.manifest, self.key, self.metrics = manifest, manifest.key, manifest.metrics
        self._files, self._storage = folder / manifest.attempt, storage
        self.outputs = {
            name: digest for name, digest in manifest.files.items() if not name.startswith(VIEWS)
        }
        self.digest = json_digest(self.outputs)

    def shared_name(self, name: str) -> str:
        return f"cache/{self.key}/{self.manifest.attempt}/{name}"

    def path(self, name: str) -> Path:
        """A verified file of the entry, copied from shared storage if this node lacks it."""
        path = self._files / name
        if self._is_whole(name) or (
            self._storage
            and self._storage.download(self.shared_name(name), path)
            and self._is_whole(name)
        ):
            return path
        raise DamagedEntryError(self)

    def _is_whole(self, name: str) -> bool:
        try:
            status = (path := self._files / name).stat()
            digest = _digest_once(path, status.st_size, status.st_ctime_ns)
        except FileNotFoundError:
            return False
        return digest == self.manifest.files[name]


@lru_cache(maxsize=1024)
def _digest_once(path: Path, size: int, changed: int) -> str:
    return file_digest(path)
