"""Measures the stage cache's disk use, and removes or protects its entries."""

import json
import shutil
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from surg.digests import json_digest
from surg.engine.cache import MANIFEST, StageCache
from surg.engine.entry import CacheEntry, parse_manifest
from surg.engine.shared_files import SHARED_FOLDER
from surg.engine.stage import Plan
from surg.errors import BusyError
from surg.home import state_folder, write_atomically

UNFINISHED = "(unfinished)"
UNUSED = "(unused shared files)"
PROTECTED_FOLDER = "kept"


@dataclass(frozen=True)
class DiskUse:
    key: str
    stage: str
    size: int  # in bytes
    files: Mapping[int, int] = field(default_factory=dict)  # inode → bytes, on a local disk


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


def _file_sizes(folder: Path) -> dict[int, int]:
    """Return the sizes of a folder's files by inode, which all hard links to a file share."""
    sizes = {}
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):  # a running stage renames its files
            status = path.stat()
            if path.is_file():
                sizes[status.st_ino] = status.st_size
    return sizes


def _entry_folders(cache: StageCache) -> list[Path]:
    return [path for path in cache.root.iterdir() if path.is_dir() and path.name != SHARED_FOLDER]


def _read_manifest(folder: Path) -> bytes | None:
    try:
        return (folder / MANIFEST).read_bytes()
    except FileNotFoundError:
        return None


def local_disk_use(cache: StageCache) -> Iterator[DiskUse]:
    """Yield the disk use of each entry in this node's cache folder, then of the shared files."""
    stages = {folder: _stage_name(_read_manifest(folder)) for folder in _entry_folders(cache)}
    stages[cache.root / SHARED_FOLDER] = UNUSED
    for folder, stage in stages.items():
        files = _file_sizes(folder)
        yield DiskUse(folder.name, stage, sum(files.values()), files)


def count_files_once(entries: Iterable[DiskUse], needed: Collection[str]) -> Iterator[DiskUse]:
    """Yield the entries with each file counted in only one, which is a needed one if possible.

    The size of the other entries is then what removing them all would free.
    """
    counted: set[int] = set()
    for entry in sorted(entries, key=lambda entry: entry.key not in needed):
        repeated = sum(size for inode, size in entry.files.items() if inode in counted)
        counted.update(entry.files)
        if entry.key != SHARED_FOLDER or entry.size > repeated:
            yield replace(entry, size=entry.size - repeated)


def remove_unused_files(cache: StageCache) -> None:
    """Remove the shared files to which no entry links.

    In a copied home, links have become copies. Such a file becomes a link to an entry's again.
    """
    shared_files = list((cache.root / SHARED_FOLDER).glob("*/*/*"))  # stage, name and digest
    if not shared_files:
        return
    used_inodes: set[int] = set()
    outputs: dict[tuple[str, str], Path] = {}  # by name and digest
    for folder in _entry_folders(cache):
        used_inodes.update(_file_sizes(folder))
        if manifest := parse_manifest(_read_manifest(folder) or b""):
            for name, digest in manifest.files.items():
                outputs[name, digest] = folder / manifest.attempt / name
    for shared in shared_files:
        with suppress(OSError):  # another process is using or pruning the folder
            if shared.stat().st_ino in used_inodes:
                continue
            shared.unlink()
            if output := outputs.get((shared.parent.name, shared.name)):
                shared.hardlink_to(output)
            else:
                shared.parent.rmdir()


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
