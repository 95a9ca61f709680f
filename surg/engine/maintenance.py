"""The stage cache's disk use, and freeing it."""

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
from surg.engine.stage import Plan
from surg.errors import BusyError
from surg.home import state_folder, write_atomically

UNFINISHED = "(unfinished)"


@dataclass(frozen=True)
class DiskUse:
    key: str
    stage: str
    size: int  # in bytes


def protect_stages(name: str, keys: Iterable[str]) -> None:
    """Protect these stages from pruning, until another result is kept under the name."""
    write_atomically(state_folder("kept") / f"{json_digest(name)[:32]}.json", json.dumps([*keys]))


def protected_keys() -> set[str]:
    files = state_folder("kept").glob("[!.]*.json")
    return {key for path in files for key in json.loads(path.read_text())}


def known_keys(plan: Plan, cache: StageCache) -> Iterator[str]:
    """Of the cached stages, and of those that can be computed next."""
    entries: dict[str, CacheEntry] = {}
    for node in plan:
        if set(node.parents.values()) <= entries.keys():
            yield (key := node.key(node.parent_entries(entries)))
            if entry := cache.find(key):
                entries[node.name] = entry


def _stage(manifest: bytes | None) -> str:
    found = parse_manifest(manifest) if manifest else None
    return found.stage.rstrip("-0123456789") if found else UNFINISHED


def _size(folder: Path) -> int:
    size = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):  # a running stage renames its files
            size += path.stat().st_size if path.is_file() else 0
    return size


def on_this_node(cache: StageCache) -> Iterator[DiskUse]:
    for folder in filter(Path.is_dir, cache.root.iterdir()):
        manifest = None
        with suppress(FileNotFoundError):
            manifest = (folder / MANIFEST).read_bytes()
        yield DiskUse(folder.name, _stage(manifest), _size(folder))


def in_shared_storage(cache: StageCache) -> Iterator[DiskUse]:
    assert cache.storage is not None
    sizes = Counter[str]()
    for info in cache.storage.list("cache", recursive=True):
        sizes[info.path.rpartition("/cache/")[2].partition("/")[0]] += info.size or 0
    for key, size in sizes.items():
        yield DiskUse(key, _stage(cache.storage.read(f"cache/{key}/{MANIFEST}")), size)


def remove(cache: StageCache, key: str, *, shared: bool) -> bool:
    """False if it is being computed. Whoever was about to read it finds it gone, and recomputes."""
    try:
        with cache.lease(key, across_nodes=shared):
            if shared and cache.storage:
                cache.storage.remove(f"cache/{key}/{MANIFEST}")
                cache.storage.remove_folder(f"cache/{key}")
            # In one step, so that the next holder of the lease starts with a new folder.
            doomed = (cache.root / key).rename(state_folder("scratch") / f"pruned-{key}")
    except BusyError:
        return False
    shutil.rmtree(doomed)
    return True
