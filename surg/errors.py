"""Errors that users can mend, and the wording that they share."""

import errno
import os
from collections.abc import Iterable
from difflib import get_close_matches

MOST_CHOICES_SHOWN = 20
FULL_DISK = "No space left on the disk. `surg cache prune` frees some."


class UserError(Exception):
    """A mistake in a command, file or setting. The message names it, and says how to mend it."""


class StoppedError(Exception):
    """Work could not go on. What it finished is kept, and the same command continues it."""


class BusyError(Exception):
    """Someone else holds the lease."""


def is_disk_full(error: BaseException) -> bool:
    # safetensors and Arrow pass on the system's words, but not its number.
    return any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT))


def suggest(wrong: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice or, failing that, lists the choices."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    if near := get_close_matches(wrong.lower(), by_lower_case, n=1):
        return f"Did you mean '{by_lower_case[near[0]]}'?"
    if not by_lower_case:
        return "There are none yet."
    names = sorted(by_lower_case.values())
    more = ", …" if len(names) > MOST_CHOICES_SHOWN else "."
    return f"Choose from: {', '.join(names[:MOST_CHOICES_SHOWN])}{more}"
