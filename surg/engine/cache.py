"""The stage cache: a folder per key, committed by writing its manifest last.

With shared storage the cache lives there, and each node's folder holds copies of what it has used.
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
from surg.engine.lease import Lease, LeaseLostError
from surg.engine.shared_files import SHARED_FOLDER, SharedFiles
from surg.engine.storage import shared_storage
from surg.errors import BusyError
from surg.home import state_folder, write_atomically

MANIFEST = "manifest.json"
CHECKPOINT = "checkpoint.safetensors"
UNFINISHED_FILES = "unfinished-files"  # links to the shared files that a stage has written so far


class StageCache:
    """Finds, leases and commits the results of stages, by key."""

    def __init__(self, root: Path | None = None) -> None:
        self.root = root or state_folder("cache")
        self.storage = shared_storage()
        self._synced_keys: set[str] = set()  # their local entries equal those in shared storage
        self._leases: dict[str, Lease] = {}  # those that are held on shared storage, by key

    def find(self, key: str) -> CacheEntry | None:
        """Return the committed entry for a key, after syncing it with shared storage."""
        local = self._find_local(key)
        if self.storage is None or (local and key in self._synced_keys):
            return local
        shared = self._shared_manifest(key)
        if shared is None and local and self._has_all_files(local):
            self._upload(local)  # computed before there was shared storage
        elif shared is None:
            return None
        elif local is None or local.manifest != shared:
            (self.root / key).mkdir(exist_ok=True)
            write_atomically(self.root / key / MANIFEST, shared.to_json())
        self._synced_keys.add(key)
        return self._find_local(key)

    def _find_local(self, key: str) -> CacheEntry | None:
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
        """Hold the exclusive right to compute or remove a stage.

        A lease ends when its holder dies: at once on one node, through a file lock, and across
        nodes when its renewals stop.

        Raises:
            BusyError: Another process holds it.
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
                    continue  # the folder was pruned just now
            if self.storage and across_nodes:
                lease = Lease(self.storage, key)
                held.enter_context(lease.hold())
                self._leases[key] = lease
                held.callback(self._leases.pop, key)
            yield

    def _confirm_lease(self, key: str) -> None:
        """Raise LeaseLostError if another node has taken over a stage that this one holds."""
        if lease := self._leases.get(key):
            lease.confirm()

    def shared_files(self, key_without_parents: str, key: str | None = None) -> SharedFiles:
        """Return a stage's shared files. `key` is that of the entry which is about to add some."""
        unfinished = self.root / key / UNFINISHED_FILES if key else None
        return SharedFiles(self.root / SHARED_FOLDER / key_without_parents, unfinished)

    def free_bytes(self) -> float:
        return shutil.disk_usage(self.root).free

    def checkpoint_path(self, key: str) -> Path:
        return self.root / key / CHECKPOINT

    def fetch_checkpoint(self, key: str) -> None:
        """Download the checkpoint that another node left, so that its training can resume here."""
        if self.storage:
            self.storage.download(f"cache/{key}/{CHECKPOINT}", self.checkpoint_path(key))

    def share_checkpoint(self, key: str) -> None:
        """Upload a training's checkpoint to shared storage, if there is any."""
        if self.storage:
            self._confirm_lease(key)
            self.storage.write(f"cache/{key}/{CHECKPOINT}", self.checkpoint_path(key))

    @contextmanager
    def attempt(self, key: str) -> Iterator[Path]:
        """Yield an empty folder for the lease holder's outputs. An error removes it."""
        for abandoned in (self.root / key).glob("attempt-*"):
            shutil.rmtree(abandoned)
        folder = self.root / key / f"attempt-{uuid.uuid4().hex[:8]}"
        (folder / VIEWS).mkdir(parents=True)
        try:
            yield folder
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise

    def commit(self, attempt: Path, **fields: Any) -> CacheEntry:
        """Make an attempt's files the key's entry. `fields` are the rest of its `Manifest`.

        Raises:
            LeaseLostError: Another node has taken over the stage, so nothing was committed.
        """
        paths = sorted(path for path in attempt.rglob("*") if path.is_file())
        files = {path.relative_to(attempt).as_posix(): file_digest(path) for path in paths}
        folder = attempt.parent
        manifest = Manifest(key=folder.name, attempt=attempt.name, files=files, **fields)
        entry = CacheEntry(folder, manifest, self.storage)
        self._upload(entry)
        write_atomically(folder / MANIFEST, manifest.to_json())
        shutil.rmtree(folder / UNFINISHED_FILES, ignore_errors=True)
        checkpoint = self.checkpoint_path(entry.key)
        if checkpoint.exists():
            checkpoint.unlink()
            if self.storage:
                self.storage.remove(f"cache/{entry.key}/{CHECKPOINT}")
        return entry

    def _upload(self, entry: CacheEntry) -> None:
        if self.storage:
            for name in entry.manifest.files:
                path = self.root / entry.key / entry.manifest.attempt / name
                self.storage.write(entry.shared_name(name), path)
            try:
                self._confirm_lease(entry.key)
            except LeaseLostError:
                self.storage.remove_folder(f"cache/{entry.key}/{entry.manifest.attempt}")
                raise
            self.storage.write(f"cache/{entry.key}/{MANIFEST}", entry.manifest.to_json().encode())
            self._synced_keys.add(entry.key)

    def discard(self, damaged: CacheEntry) -> None:
        """Remove a damaged entry's manifest, unless the stage was already computed again."""
        key = damaged.key
        self._synced_keys.discard(key)
        local = self._find_local(key)
        if local and local.manifest.attempt == damaged.manifest.attempt:
            (self.root / key / MANIFEST).unlink(missing_ok=True)
        shared = self._shared_manifest(key)
        if self.storage and shared and shared.attempt == damaged.manifest.attempt:
            self.storage.remove(f"cache/{key}/{MANIFEST}")
