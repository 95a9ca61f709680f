"""Finding and reading users' files, wherever they were unpacked."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

from surg.data.findings import BadFile
from surg.data.names import fold_case

PICTURE = r"\.(?:png|jpe?g|bmp|tiff?|webp)"
MAX_FILES = 2_000_000
MAX_TEXT_BYTES = 1 << 30


def is_litter(name: str) -> bool:
    """What Finder, zip tools and Jupyter leave behind: .DS_Store, ._frame.png and the like."""
    return name.startswith(".") or name == "__MACOSX"


def expand_home(path: Path | str) -> Path:
    """`Path.expanduser` raises on a name such as `~$frames.csv`, which Excel leaves."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def check_reachable(path: Path, mend: str) -> None:
    try:
        path.stat()
    except FileNotFoundError as error:
        raise BadFile(path, f"does not exist. {mend}") from error
    except OSError as error:
        raise BadFile(path, f"cannot be read: {error.strerror}. {mend}") from error


class Tree:
    """The files below one or more paths that the user named."""

    def __init__(self, roots: Sequence[Path]) -> None:
        # Links stay unresolved: a link's own name is what tells the layout.
        self.roots = [Path(os.path.normpath(expand_home(root).absolute())) for root in roots]
        self.root = self.roots[0]
        self.split: str | None = None  # set where the user named a study's splits one by one

    @cached_property
    def _files(self) -> list[str]:
        files: set[str] = set()
        for root in self.roots:
            for path in _walk(root, ()) if root.is_dir() else [root.as_posix()]:
                files.add(path)
                if len(files) > MAX_FILES:
                    raise BadFile(
                        root, f"holds over {MAX_FILES:,} files. Name the dataset's own folder."
                    )
        return sorted(files)

    def find(self, ending: str) -> Iterator[tuple[Path, re.Match[str]]]:
        """Files whose last path parts match a regular expression, in any case."""
        pattern = re.compile(f"/(?:{ending})$", re.IGNORECASE)
        for path in self._files:
            if match := pattern.search(path):
                yield Path(path), match

    def has(self, ending: str) -> bool:
        return next(self.find(ending), None) is not None

    def folders_of(self, path: Path) -> tuple[str, ...]:
        """The folders that lead to a file, from the one that the user named."""
        root = next(root for root in self.roots if path.parts[: len(root.parts)] == root.parts)
        return path.parts[len(root.parts) - 1 : -1]


def _walk(folder: Path, ancestors: tuple[Path, ...]) -> Iterator[str]:
    if (real := folder.resolve()) in ancestors:  # a link back up the tree
        return
    try:
        with os.scandir(folder) as listing:
            entries = [(e.name, e.is_dir()) for e in listing if not is_litter(e.name)]
    except OSError as error:
        raise BadFile(folder, f"cannot be listed: {error.strerror}.") from error
    prefix = folder.as_posix()
    for name, is_folder in entries:
        if is_folder:
            yield from _walk(folder / name, (*ancestors, real))
        else:
            yield f"{prefix}/{name}"


class FileLocator:
    """Finds the files that a table names, though it was written on another system."""

    def __init__(self) -> None:
        self._listings: dict[Path, dict[str, list[str]]] = {}

    def find(self, folder: Path, written: str) -> Path | None:
        path = folder / written.replace("\\", "/")
        try:
            if path.is_file():
                return path
            found = self._respell(path)
            return found if found and found.is_file() else None
        except (OSError, ValueError):  # text that no file name can hold
            return None

    def _respell(self, path: Path) -> Path | None:
        if path.exists():
            return path
        parent = self._respell(path.parent) if path.parent != path else None
        if parent is None or not parent.is_dir():
            return None
        if parent not in self._listings:
            self._listings[parent] = {}
            for entry in parent.iterdir():
                self._listings[parent].setdefault(fold_case(entry.name), []).append(entry.name)
        spellings = self._listings[parent].get(fold_case(path.name), [])
        return parent / spellings[0] if len(spellings) == 1 else None


def read_bytes(path: Path, most: int) -> bytes:
    try:
        if (size := path.stat().st_size) > most:
            raise BadFile(path, f"has {size >> 20:,} MB, and the limit is {most >> 20:,} MB.")
        return path.read_bytes()
    except OSError as error:
        raise BadFile(path, f"cannot be read: {error.strerror}.") from error


def read_text(path: Path, most: int = MAX_TEXT_BYTES) -> str:
    try:
        return read_bytes(path, most).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadFile(
            path, "is not UTF-8 text. Save it as UTF-8 (in Excel, as 'CSV UTF-8')."
        ) from error
