"""Normalises the names of files, classes and videos, for matching, sorting and display."""

import re
import unicodedata


def fold_case(text: str) -> str:
    """Return a key that ignores case, and how a file system composes accents."""
    return unicodedata.normalize("NFKC", text).casefold()


def name_key(text: str) -> str:
    """Return a key that ignores case and separators: 'L-hook' and 'l_Hook' give 'lhook'."""
    return re.sub(r"[\s_\-‐–]+", "", fold_case(text))


def natural_key(text: str) -> list[str | int]:
    """Return a sort key that puts frame_9 before frame_10."""
    parts = re.split(r"([0-9]{1,18})", fold_case(text))  # the odd positions hold the numbers
    return [int(part) if position % 2 else part for position, part in enumerate(parts)]


def clean_name(text: str) -> str:
    """Return a name on one line, without control or invisible characters."""
    one_line = " ".join(unicodedata.normalize("NFC", text).split())
    return one_line if one_line.isprintable() else "".join(filter(str.isprintable, one_line))
