"""Comparing and ordering names as people mean them."""

import re
import unicodedata


def fold_case(text: str) -> str:
    """The same for names that differ in case, or in how a system composes accents."""
    return unicodedata.normalize("NFKC", text).casefold()


def word_key(text: str) -> str:
    """The same for 'L-hook', 'l_hook' and 'L Hook'."""
    return re.sub(r"[\s_\-‐–]+", "", fold_case(text))


def natural_key(text: str) -> list[str | int]:
    """Puts frame_9 before frame_10."""
    parts = re.split(r"([0-9]{1,18})", fold_case(text))
    return [int(part) if place % 2 else part for place, part in enumerate(parts)]


def clean(text: str) -> str:
    """A name fit to store and show: on one line, with no control or invisible characters."""
    words = " ".join(unicodedata.normalize("NFC", text).split())
    return words if words.isprintable() else "".join(filter(str.isprintable, words))
