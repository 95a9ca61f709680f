"""Finds and reads users' files, wherever they were unpacked."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

from surg.data.checks.findings import BadFile
from surg.data.names import fold_case

IMAGE_SUFFIX = r"\.(?:png|jpe?g|bmp|tiff?|webp)"  # a regular expression
MAX_FILES = 2_000_000
MAX_TEXT_BYTES = 1 << 30


def _is_hidden(name: str) -> bool:
    """Return whether a file is hidden or left by a tool, as .DS_Store and ._frame.png are."""
    return name.startswith(".") or name == "__MACOSX"


def expand_home(path: Path | str) -> Path:
    """Expand a leading `~`. `Path.expanduser` raises on `~$frames.csv`, which Excel leaves."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def check_reachable(path: Path, advice: str) -> None:
    """Raise `BadFile`, ending in `advice`, if a path is missing or cannot be read."""
    try:
        path.stat()
    except FileNotFoundError as error:
        raise BadFile(path, f"does not exist. {advice}") from error
    except OSError as error:
        raise BadFile(path, f"cannot be read: {error.strerror}. {advice}") from error


class FileTree:
    """The files below one or more paths that the user named."""

    def __init__(self, roots: Sequence[Path]) -> None:
        # Links stay unresolved: a link's own name may identify the layout.
        self.roots = [Path(os.path.normpath(expand_home(root).absolute())) for root in roots]
        self.root = self.roots[0]
        self.split: str | None = None  # set if the user gave a path for each split

    @cached_property
    def _files(self) -> list[str]:
        files: set[str] = set()
        for root in self.roots:
            paths = _walk(root, ()) if root.is_dir() else [root.as_posix()]
            for path in paths:
                files.add(path)
                if len(files) > MAX_FILES:
                    raise BadFile(
                        root, f"holds over {MAX_FILES:,} files. Name the dataset's own folder."
                    )
        return sorted(files)

    def find(self, pattern: str) -> Iterator[tuple[Path, re.Match[str]]]:
        """Yield each file whose last path parts match a regular expression, with the match.

        The pattern uses `/` between folders, and case is ignored.
        """
        compiled = re.compile(f"/(?:{pattern})$", re.IGNORECASE)
        for path in self._files:
            if match := compiled.search(path):
                yield Path(path), match

    def has(self, pattern: str) -> bool:
        """Return whether `find` would yield any file."""
        return next(self.find(pattern), None) is not None

    def folders_of(self, path: Path) -> tuple[str, ...]:
        """Return the names of the folders that lead to a file, starting with its root."""
        root = next(root for root in self.roots if path.parts[: len(root.parts)] == root.parts)
        return path.parts[len(root.parts) - 1 : -1]


def _walk(folder: Path, ancestors: tuple[Path, ...]) -> Iterator[str]:
    """Yield the files below a folder, following links but not loops."""
    real = folder.resolve()
    if real in ancestors:  # a link back up the tree
        return
    try:
        with os.scandir(folder) as listing:
            entries = [(e.name, e.is_dir()) for e in listing if not _is_hidden(e.name)]
    except OSError as error:
        raise BadFile(folder, f"cannot be listed: {error.strerror}.") from error
    prefix = folder.as_posix()
    for name, is_folder in entries:
        if is_folder:
            yield from _walk(folder / name, (*ancestors, real))
        else:
            yield f"{prefix}/{name}"


class FileLocator:
    """Finds files from paths that were written on another system.

    They may have backslashes, or differ from the real names in case or in the form of accents.
    """

    def __init__(self) -> None:
        self._listings: dict[Path, dict[str, list[str]]] = {}

    def find(self, folder: Path, relative_path: str) -> Path | None:
        path = folder / relative_path.replace("\\", "/")
        try:
            if path.is_file():
                return path
            found = self._match_spelling(path)
            return found if found and found.is_file() else None
        except (OSError, ValueError):  # text that no file name can hold
            return None

    def _match_spelling(self, path: Path) -> Path | None:
        """Return the one existing path that differs from this only in case or accents."""
        if path.exists():
            return path
        parent = self._match_spelling(path.parent) if path.parent != path else None
        if parent is None or not parent.is_dir():
            return None
        if parent not in self._listings:
            self._listings[parent] = {}
            for entry in parent.iterdir():
                self._listings[parent].setdefault(fold_case(entry.name), []).append(entry.name)
        spellings = self._listings[parent].get(fold_case(path.name), [])
        return parent / spellings[0] if len(spellings) == 1 else None


def read_bytes(path: Path, max_bytes: int) -> bytes:
    try:
        size = path.stat().st_size
        if size > max_bytes:
            raise BadFile(path, f"has {size >> 20:,} MB, and the limit is {max_bytes >> 20:,} MB.")
        return path.read_bytes()
    except OSError as error:
        raise BadFile(path, f"cannot be read: {error.strerror}.") from error


def read_text(path: Path) -> str:
    try:
        return read_bytes(path, MAX_TEXT_BYTES).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadFile(
            path, "is not UTF-8 text. Save it as UTF-8 (in Excel, as 'CSV UTF-8')."
        ) from error
