"""The stage cache: a folder per key, committed by writing its manifest last.

With shared storage, that holds the cache, and this node's folder holds copies of what it has used.
"""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from surg.digests import file_digest
from surg.engine.entry import VIEWS, CacheEntry, Manifest, parse_manifest
from surg.engine.storage import shared_storage
from surg.errors import BusyError
from surg.home import state_folder, write_atomically

MANIFEST = "manifest.json"
CHECKPOINT = "checkpoint.safetensors"


class StageCache:
    def __init__(self, root: Path | None = None) -> None:
        self.root = root or state_folder("cache")
        self.storage = shared_storage()
        self._shared: set[str] = set()  # keys whose local entry is known to be the storage's

    def find(self, key: str) -> CacheEntry | None:
        local = self._local(key)
        if self.storage is None or (local and key in self._shared):
            return local
        shared = self._shared_manifest(key)
        if shared is None and local and self._has_all_files(local):
            self._upload(local)  # computed before there was shared storage
        elif shared is None:
            return None
        elif local is None or local.manifest != shared:
            (self.root / key).mkdir(exist_ok=True)
            write_atomically(self.root / key / MANIFEST, shared.sealed())
        self._shared.add(key)
        return self._local(key)

    def _local(self, key: str) -> CacheEntry | None:
        try:
            manifest = parse_manifest((self.root / key / MANIFEST).read_bytes())
        except FileNotFoundError:
            return None
        return CacheEntry(self.root / key, manifest, self.storage) if manifest else None

    def _shared_manifest(self, key: str) -> Manifest | None:
        text = self.storage.read(f"cache/{key}/{MANIFEST}") if self.storage else None
        return parse_manifest(text) if text else None

    def _has_all_files(self, entry: CacheEntry) -> bool:
        folder = self.root / entry.key / entry.manifest.attempt
        return all((folder / name).exists() for name in entry.manifest.files)

    @contextmanager
    def lease(self, key: str, *, across_nodes: bool = True) -> Iterator[None]:
        """The right to compute or remove a stage. It ends when its holder dies.

        On one node that is at once, through a file lock; across nodes, when renewals stop.
        """
        with ExitStack() as held:
            while True:
                (self.root / key).mkdir(exist_ok=True)
                try:
                    held.enter_context(FileLock(self.root / key / "lease", blocking=False))
                    break
                except Timeout:
                    raise BusyError(key) from None
                except FileNotFoundError:
                    continue  # pruned just now
            if self.storage and across_nodes:
                held.enter_context(self.storage.lease(key))
            yield

    def checkpoint_path(self, key: str) -> Path:
        return self.root / key / CHECKPOINT

    def fetch_checkpoint(self, key: str) -> None:
        """Take up the training of a node that was lost."""
        if self.storage:
            self.storage.download(f"cache/{key}/{CHECKPOINT}", self.checkpoint_path(key))

    def share_checkpoint(self, key: str) -> None:
        if self.storage:
            self.storage.write(f"cache/{key}/{CHECKPOINT}", self.checkpoint_path(key))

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

    def commit(self, attempt: Path, **facts: Any) -> CacheEntry:
        paths = sorted(path for path in attempt.rglob("*") if path.is_file())
        files = {path.relative_to(attempt).as_posix(): file_digest(path) for path in paths}
        folder = attempt.parent
        manifest = Manifest(key=folder.name, attempt=attempt.name, files=files, **facts)
        entry = CacheEntry(folder, manifest, self.storage)
        self._upload(entry)
        write_atomically(folder / MANIFEST, manifest.sealed())
        if (checkpoint := self.checkpoint_path(entry.key)).exists():
            checkpoint.unlink()
            if self.storage:
                self.storage.remove(f"cache/{entry.key}/{CHECKPOINT}")
        return entry

    def _upload(self, entry: CacheEntry) -> None:
        if self.storage:
            for name in entry.manifest.files:
                path = self.root / entry.key / entry.manifest.attempt / name
                self.storage.write(entry.shared_name(name), path)
            self.storage.write(f"cache/{entry.key}/{MANIFEST}", entry.manifest.sealed().encode())
            self._shared.add(entry.key)

    def discard(self, damaged: CacheEntry) -> None:
        """Make it a miss, unless someone has already computed it again."""
        key = damaged.key
        self._shared.discard(key)
        if (local := self._local(key)) and local.manifest.attempt == damaged.manifest.attempt:
            (self.root / key / MANIFEST).unlink(missing_ok=True)
        shared = self._shared_manifest(key)
        if self.storage and shared and shared.attempt == damaged.manifest.attempt:
            self.storage.remove(f"cache/{key}/{MANIFEST}")
