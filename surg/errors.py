"""Errors that users can fix, and the wording that their messages share."""

import errno
import os
from collections.abc import Iterable
from difflib import get_close_matches

MAX_CHOICES_SHOWN = 20
FULL_DISK = "No space left on the disk. `surg cache prune` frees some."


class UserError(Exception):
    """A mistake in a command, file or setting. The message names it, and says how to fix it."""


class UnsuitableModelError(UserError):
    """A method cannot train the chosen encoder or decoder."""


class StoppedError(Exception):
    """Work could not continue. What it finished is stored, and the same command resumes."""


class BusyError(Exception):
    """Another process holds the lease."""


def is_disk_full(error: BaseException) -> bool:
    # safetensors and Arrow pass on the system's message, but not its error number.
    return any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT))


def suggest(wrong: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the nearest choice, or lists the choices if none is near."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    if near := get_close_matches(wrong.lower(), by_lower_case, n=1):
        return f"Did you mean '{by_lower_case[near[0]]}'?"
    if not by_lower_case:
        return "There are none yet."
    names = sorted(by_lower_case.values())
    more = ", …" if len(names) > MAX_CHOICES_SHOWN else "."
    return f"Choose from: {', '.join(names[:MAX_CHOICES_SHOWN])}{more}"
