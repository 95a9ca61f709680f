"""The registry as plain data, for `surg models`."""

import shutil
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from surg.errors import UserError
from surg.registry.versions import TRIAL_TAG, Registry, Version, fetched_model


def list_versions(model: str | None) -> list[dict[str, Any]]:
    registry = Registry()
    if model is not None:
        registry.check_known(model)
    names = registry.names if model is None else [model]
    return [_describe(version) for name in names for version in registry.versions(name)]


def _describe(version: Version) -> dict[str, Any]:
    tags = version.tags if TRIAL_TAG in version.tags else {}  # another tool's mean other things
    kinds = {"sweep": str, "trial": int, "data": str, "objective": str, "val": float, "test": float}
    return {
        "model": version.model,
        "version": version.number,
        "aliases": version.aliases,
        **{name: kind(tags[name]) if name in tags else None for name, kind in kinds.items()},
        "promoted": datetime.fromtimestamp(version.created, UTC).isoformat(timespec="seconds"),
    }


def save_copy(model: str, out: Path) -> None:
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise UserError(f"{out} exists, and is not an empty folder. Choose another --out.")
    with fetched_model(model) as folder:
        try:
            out.mkdir(parents=True, exist_ok=True)
            mode = out.stat().st_mode
            shutil.copytree(folder, out, dirs_exist_ok=True)
            out.chmod(mode)  # `copytree` gave it the mode of a private temporary folder
        except OSError as error:
            raise UserError(f"Cannot write {out} ({error}). Choose another --out.") from error
