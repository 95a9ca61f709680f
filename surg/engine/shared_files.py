"""Output files that runs of one stage share, such as a frame's features.

Each entry holds hard links to them, so it is whole, and a file takes its space once. They also
outlast an interrupted run.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from surg.digests import file_digest

SHARED_FOLDER = "shared-files"  # in the cache


class SharedFiles:
    """The files shared by all runs of a stage with equal settings and code, whatever its parents.

    A file's name must therefore cover whatever it takes from them.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def reuse(self, output: Path) -> bool:
        """Make `output` a link to the shared file of that name. Return False if none is intact."""
        for shared in self._versions(output.name):
            with suppress(FileNotFoundError):  # it may just have been pruned
                if file_digest(shared) == shared.name:
                    output.hardlink_to(shared)
                    return True
                shared.unlink()
        return False

    def add(self, output: Path) -> None:
        """Share a finished output file."""
        folder = self._folder / output.name
        # Another run may have added the same file, or a prune may have removed the empty folder.
        with suppress(FileExistsError, FileNotFoundError):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / file_digest(output)).hardlink_to(output)

    def size(self) -> int:
        """Return the bytes that these files take."""
        size = 0
        for shared in self._folder.glob("*/*"):
            with suppress(FileNotFoundError):
                size += shared.stat().st_size
        return size

    def _versions(self, name: str) -> Iterator[Path]:
        """Yield the files that were shared under this name. Each is named by its digest."""
        return (self._folder / name).glob("*")


def remove_unused_files(cache_root: Path) -> None:
    """Remove the shared files to which no entry or attempt links."""
    for shared in list((cache_root / SHARED_FOLDER).glob("*/*/*")):
        with suppress(OSError):  # another process is using or pruning the folder
            if shared.stat().st_nlink == 1:
                shared.unlink()
                shared.parent.rmdir()
