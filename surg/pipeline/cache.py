"""The stage cache: a folder per key, committed by writing its manifest last."""

import json
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from surg.digests import file_digest, json_digest
from surg.errors import UserError
from surg.home import state_folder, write_atomically

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
VIEWS = "views"  # pictures and tables for people; no later stage reads them


class DamagedEntryError(Exception):
    def __init__(self, key: str) -> None:
        super().__init__(key)
        self.key = key


class BusyError(Exception):
    """Someone else holds the lease on this stage."""


class Manifest(BaseModel):
    key: str
    stage: str
    settings: dict[str, Any]
    parents: dict[str, str]  # role → key
    attempt: str  # the folder that holds the files
    files: dict[str, str]  # relative path → digest
    metrics: dict[str, float]
    curves: dict[str, list[tuple[int, float]]]
    seconds: float
    ended: float = 0.0  # Unix time
    light: bool = False
    checkpoints: tuple[str, ...] = ()


class Entry:
    """A finished stage."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.manifest, self.key, self.metrics = manifest, manifest.key, manifest.metrics
        self._files = folder / manifest.attempt
        self.outputs = {
            name: digest for name, digest in manifest.files.items() if not name.startswith(VIEWS)
        }
        self.digest = json_digest(self.outputs)

    def path(self, name: str) -> Path:
        """A file of the entry, verified."""
        path = self._files / name
        try:
            status = path.stat()
            digest = _digest_once(path, status.st_size, status.st_ctime_ns)
        except FileNotFoundError:
            raise DamagedEntryError(self.key) from None
        if digest != self.manifest.files[name]:
            raise DamagedEntryError(self.key)
        return path


@lru_cache(maxsize=1024)
def _digest_once(path: Path, size: int, changed: int) -> str:
    return file_digest(path)


class StageCache:
    def __init__(self, root: Path | None = None) -> None:
        self.root = root or state_folder("cache")

    def find(self, key: str) -> Entry | None:
        try:
            return _read_entry(self.root / key, (self.root / key / MANIFEST).read_bytes())
        except FileNotFoundError:
            return None

    @contextmanager
    def lease(self, key: str) -> Iterator[None]:
        """The right to compute a stage. The system ends it when its holder dies."""
        (self.root / key).mkdir(exist_ok=True)
        lock = FileLock(self.root / key / "lease")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise BusyError(key) from None
        try:
            yield
        finally:
            lock.release()

    def checkpoint_path(self, key: str) -> Path:
        return self.root / key / "checkpoint.safetensors"

    @contextmanager
    def attempt(self, key: str) -> Iterator[Path]:
        """An empty folder for the lease holder's files, removed unless they are committed."""
        for abandoned in (self.root / key).glob("attempt-*"):
            shutil.rmtree(abandoned)
        folder = self.root / key / f"attempt-{uuid.uuid4().hex[:8]}"
        (folder / VIEWS).mkdir(parents=True)
        try:
            yield folder
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise

    def commit(self, attempt: Path, **facts: Any) -> Entry:
        paths = sorted(path for path in attempt.rglob("*") if path.is_file())
        files = {path.relative_to(attempt).as_posix(): file_digest(path) for path in paths}
        folder = attempt.parent
        manifest = Manifest(key=folder.name, attempt=attempt.name, files=files, **facts)
        body = manifest.model_dump(mode="json")
        sealed = {"format": FORMAT_VERSION, "checksum": json_digest(body), "entry": body}
        write_atomically(folder / MANIFEST, json.dumps(sealed))
        self.checkpoint_path(folder.name).unlink(missing_ok=True)
        return Entry(folder, manifest)

    def discard(self, key: str) -> None:
        (self.root / key / MANIFEST).unlink(missing_ok=True)


@lru_cache(maxsize=256)
def _read_entry(folder: Path, text: bytes) -> Entry | None:
    """A damaged manifest is a miss."""
    try:
        sealed = json.loads(text)
        if sealed["format"] > FORMAT_VERSION:
            raise UserError(f"{folder} was written by a newer surg. Upgrade, or change SURG_HOME.")
        if sealed["checksum"] == json_digest(sealed["entry"]):
            return Entry(folder, Manifest.model_validate(sealed["entry"]))
    except (ValueError, KeyError, TypeError, ValidationError):
        pass
    return None
