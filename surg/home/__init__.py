"""Locates SURG_HOME, checks names that become paths, and writes files atomically."""

import os
import re
import uuid
from pathlib import Path

from surg.errors import UserError
from surg.home.claims import claim_home

NAME_PATTERN = re.compile(r"\w[\w.-]{0,99}")


def surg_home() -> Path:
    if chosen := os.environ.get("SURG_HOME"):
        return Path(chosen).expanduser().resolve()
    from platformdirs import user_data_path

    return user_data_path("surg")


def state_folder(name: str) -> Path:
    """Return a folder of SURG_HOME, which is created if it is missing.

    Raises:
        UserError: It cannot be created, or another machine uses the home without shared locks.
    """
    folder = unclaimed_folder(name)
    claim_home(folder.parent)
    return folder


def unclaimed_folder(name: str) -> Path:
    """Return a folder of SURG_HOME, as `state_folder` does, without claiming the home."""
    folder = surg_home() / name
    try:
        # Only the owner may enter a home that we create: it holds patient frames.
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(exist_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot create {folder}: {error.strerror}. Point SURG_HOME at a writable folder."
        ) from error
    return folder


def check_name(name: str, kind: str) -> str:
    """Return the name if it is safe in a path and a model URI, or raise UserError."""
    if not NAME_PATTERN.fullmatch(name):
        raise UserError(
            f"'{name}' cannot name a {kind}. Use up to 100 letters, digits, '_', '-' and '.', "
            "starting with a letter or digit."
        )
    return name


def write_atomically(path: Path, text: str) -> None:
    """Write a file so that readers see the old or the new text, even if the writer is killed."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)
