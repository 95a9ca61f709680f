"""Lists registered models and saves copies of them, for `surg models`."""

import shutil
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from surg.errors import UserError
from surg.registry.versions import TRIAL_TAG, Registry, Version, fetch_model

# The version tags that are listed. MLflow stores each as text.
TAG_TYPES = {"sweep": str, "trial": int, "data": str, "objective": str, "val": float, "test": float}


def list_versions(model: str | None) -> list[dict[str, Any]]:
    """Return a row of plain data for each version of one model, or of all models."""
    registry = Registry()
    if model is not None:
        registry.check_known(model)
    names = registry.names if model is None else [model]
    return [_describe(version) for name in names for version in registry.versions(name)]


def _describe(version: Version) -> dict[str, Any]:
    # Another tool's tags may have the same names and mean other things.
    tags = version.tags if TRIAL_TAG in version.tags else {}
    parsed_tags = {
        name: parse(tags[name]) if name in tags else None for name, parse in TAG_TYPES.items()
    }
    return {
        "model": version.model,
        "version": version.number,
        "aliases": version.aliases,
        **parsed_tags,
        "promoted": datetime.fromtimestamp(version.created, UTC).isoformat(timespec="seconds"),
    }


def save_copy(model: str, out: Path) -> None:
    """Copy a model's files into a new or empty folder."""
    is_empty_folder = out.is_dir() and not any(out.iterdir())
    if out.exists() and not is_empty_folder:
        raise UserError(f"{out} exists, and is not an empty folder. Choose another --out.")
    with fetch_model(model) as folder:
        try:
            out.mkdir(parents=True, exist_ok=True)
            mode = out.stat().st_mode
            shutil.copytree(folder, out, dirs_exist_ok=True)
            out.chmod(mode)  # `copytree` gave it the mode of a private temporary folder
        except OSError as error:
            raise UserError(f"Cannot write {out} ({error}). Choose another --out.") from error
