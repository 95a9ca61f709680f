"""What an import finds: problems, which stop it, and notes, which do not."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from surg.data.names import natural_key
from surg.errors import UserError

MOST_EXAMPLES = 3


class BadFile(UserError):
    """A problem with one file, which need not stop the checking of the others."""

    def __init__(self, path: Path | str, problem: str) -> None:
        super().__init__(f"{path}: {problem}")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def examples(items: Iterable[object], most: int = MOST_EXAMPLES) -> str:
    names = [str(item) for item in items]
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


class Findings:
    def __init__(self) -> None:
        self.problems: list[str] = []
        self.notes: list[str] = []
        self.unmasked: list[str] = []  # frames skipped for want of a mask

    def problem(self, path: Path | str, problem: str) -> None:
        self.problems.append(str(BadFile(path, problem)))

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Record the bad files that the block raises, and carry on after it."""
        try:
            yield
        except* BadFile as group:
            self.problems += [str(error) for error in group.exceptions]

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def stop_on_problems(self) -> None:
        if problems := sorted(set(self.problems), key=natural_key):
            heading = f"Nothing was imported, because of {counted(len(problems), 'problem')}:"
            raise UserError("\n  ".join([heading, *problems]))
