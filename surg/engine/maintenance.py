"""Measures the stage cache's disk use, and removes or protects its entries."""

import json
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from surg.digests import json_digest
from surg.engine.cache import MANIFEST, StageCache
from surg.engine.entry import CacheEntry, parse_manifest
from surg.engine.shared_files import SHARED_FOLDER
from surg.engine.stage import Plan
from surg.errors import BusyError
from surg.home import state_folder, write_atomically

UNFINISHED = "(unfinished)"
PROTECTED_FOLDER = "kept"


@dataclass(frozen=True)
class DiskUse:
    key: str
    stage: str
    size: int  # in bytes


def protect_stages(name: str, keys: Iterable[str]) -> None:
    """Protect these stages from pruning, until others are protected under the same name."""
    path = state_folder(PROTECTED_FOLDER) / f"{json_digest(name)[:32]}.json"
    write_atomically(path, json.dumps(list(keys)))


def protected_keys() -> set[str]:
    files = state_folder(PROTECTED_FOLDER).glob("[!.]*.json")
    return {key for path in files for key in json.loads(path.read_text())}


def known_keys(plan: Plan, cache: StageCache) -> Iterator[str]:
    """Yield the keys of the plan's cached stages, and of those that can be computed next."""
    entries: dict[str, CacheEntry] = {}
    for node in plan:
        if set(node.parents.values()) <= entries.keys():
            key = node.key(node.parent_entries(entries))
            yield key
            if entry := cache.find(key):
                entries[node.name] = entry


def _stage_name(manifest: bytes | None) -> str:
    """Return a manifest's stage without its number, so that all increments are one group."""
    found = parse_manifest(manifest) if manifest else None
    return found.stage.rstrip("-0123456789") if found else UNFINISHED


def _folder_size(folder: Path) -> int:
    """Return the size of a folder's files. One that entries share is divided among them."""
    size = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):  # a running stage renames its files
            status = path.stat()
            entry_count = max(status.st_nlink - 1, 1)  # one link is in the shared folder
            size += status.st_size // entry_count if path.is_file() else 0
    return size


def local_disk_use(cache: StageCache) -> Iterator[DiskUse]:
    """Yield the disk use of each entry in this node's cache folder."""
    for folder in filter(Path.is_dir, cache.root.iterdir()):
        if folder.name == SHARED_FOLDER:
            continue
        manifest = None
        with suppress(FileNotFoundError):
            manifest = (folder / MANIFEST).read_bytes()
        yield DiskUse(folder.name, _stage_name(manifest), _folder_size(folder))


def shared_disk_use(cache: StageCache) -> Iterator[DiskUse]:
    """Yield the size of each entry in shared storage."""
    assert cache.storage is not None
    sizes = Counter[str]()
    for info in cache.storage.list("cache", recursive=True):
        path_in_cache = info.path.rpartition("/cache/")[2]
        key = path_in_cache.partition("/")[0]
        sizes[key] += info.size or 0
    for key, size in sizes.items():
        manifest = cache.storage.read(f"cache/{key}/{MANIFEST}")
        yield DiskUse(key, _stage_name(manifest), size)


def remove(cache: StageCache, key: str, *, shared: bool) -> bool:
    """Remove an entry, or return False if it is being computed.

    A process that was about to read it finds it gone, and computes it again.
    """
    try:
        with cache.lease(key, across_nodes=shared):
            if shared and cache.storage:
                cache.storage.remove(f"cache/{key}/{MANIFEST}")
                cache.storage.remove_folder(f"cache/{key}")
            # Renaming is atomic, so the lease's next holder starts with a new folder.
            renamed = (cache.root / key).rename(state_folder("scratch") / f"pruned-{key}")
    except BusyError:
        return False
    shutil.rmtree(renamed)
    return True
