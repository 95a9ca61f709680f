"""Collects what the checks find: problems, which stop an import, and notes, which do not."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from surg.data.names import natural_key
from surg.errors import UserError

MAX_EXAMPLES = 3


class BadFile(UserError):
    """A problem with one file. The other files can still be checked."""

    def __init__(self, path: Path | str, problem: str) -> None:
        super().__init__(f"{path}: {problem}")


def counted(number: int, noun: str) -> str:
    """Return a number with its noun, as in '1 frame' or '1,200 frames'."""
    ending = "" if number == 1 else "s"
    return f"{number:,} {noun}{ending}"


def examples(items: Iterable[object], limit: int = MAX_EXAMPLES) -> str:
    """Return the first few items as text, as in 'a, b, c and 5 more'."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


class Findings:
    """The problems and notes of one import, so that the user sees them all at once."""

    def __init__(self) -> None:
        self.problems: list[str] = []
        self.notes: list[str] = []
        self.frames_without_mask: list[str] = []  # these are skipped

    def problem(self, path: Path | str, problem: str) -> None:
        """Record a problem with a file. The import goes on checking, and then fails."""
        self.problems.append(str(BadFile(path, problem)))

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Record each `BadFile` that the block raises, and continue after the block."""
        try:
            yield
        except* BadFile as group:
            self.problems += [str(error) for error in group.exceptions]

    def note(self, text: str) -> None:
        """Record a warning, which is printed and stored with the dataset."""
        if text not in self.notes:
            self.notes.append(text)

    def raise_if_problems(self) -> None:
        if problems := sorted(set(self.problems), key=natural_key):
            heading = f"Nothing was imported, because of {counted(len(problems), 'problem')}:"
            raise UserError("\n  ".join([heading, *problems]))
