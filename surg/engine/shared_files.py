"""Output files that runs of one stage share, such as a frame's features.

Each entry holds hard links to them, so it is whole, and a file takes its space once. They also
outlast an interrupted run.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from surg.digests import file_digest

SHARED_FOLDER = "shared-files"  # in the cache


class SharedFiles:
    """The files shared by all runs of a stage with equal settings and code, whatever its parents.

    A file's name must therefore cover whatever it takes from them.
    """

    def __init__(self, folder: Path, unfinished: Path | None = None) -> None:
        """`unfinished` is a folder for links to new files, which protect them from a prune."""
        self._folder = folder
        self._unfinished = unfinished
        self._reused_bytes = 0
        self._has_added = False
        # Called at the first new file, with the size of those that were reused before it.
        self.on_first_add: Callable[[int], None] = lambda reused_bytes: None

    def reuse(self, output: Path) -> bool:
        """Make `output` a link to the shared file of that name. Return False if none is intact."""
        for shared in self.versions(output.name):
            with suppress(OSError):  # it was just pruned, or the disk has no hard links
                if file_digest(shared) == shared.name:
                    output.hardlink_to(shared)
                    self._reused_bytes += output.stat().st_size
                    return True
                shared.unlink()
        return False

    def add(self, output: Path) -> None:
        """Share a finished output file."""
        if not self._has_added:
            self._has_added = True
            self.on_first_add(self._reused_bytes)
        if self._unfinished:
            _try_to_link(self._unfinished / output.name, output)
        _try_to_link(self._folder / output.name / file_digest(output), output)

    def size(self) -> int:
        """Return the bytes that these files take."""
        size = 0
        for shared in self._folder.glob("*/*"):
            with suppress(FileNotFoundError):
                size += shared.stat().st_size
        return size

    def versions(self, name: str) -> Iterator[Path]:
        """Yield the files that were shared under this name. Each is named by its digest."""
        return (self._folder / name).glob("*")


def _try_to_link(link: Path, target: Path) -> None:
    """Make a hard link if possible. Without it, a file is only computed again.

    Another run may have made it, a prune may have removed its folder, or the disk may have none.
    """
    with suppress(OSError):
        link.parent.mkdir(parents=True, exist_ok=True)
        link.hardlink_to(target)
