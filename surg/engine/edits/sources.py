"""Finds the source files whose edits count: surg's own, plug-ins, and the user's modules."""

import sys
from collections.abc import Iterator
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

PACKAGE = "surg"
PACKAGE_FOLDER = Path(__file__).parents[2]
# These schedule, store and show results, and never compute one.
IGNORED = frozenset(
    {
        *("api", "cli", "doctor", "engine", "errors", "execution", "extras", "home"),
        *("progress", "quiet", "redact", "registry", "report", "search", "settings_page"),
        *("single_run", "tracking"),
    }
)
INSTALL_FOLDERS = {"site-packages", "dist-packages"}


def is_built_in(name: str) -> bool:
    """Return whether a dotted name belongs to surg itself."""
    return name.partition(".")[0] == PACKAGE


def built_in_modules() -> Iterator[str]:
    """Yield the name of each of surg's modules that a stage could use."""
    for path in sorted(PACKAGE_FOLDER.rglob("*.py")):
        parts = path.relative_to(PACKAGE_FOLDER).with_suffix("").parts
        if parts[0] not in IGNORED:
            yield ".".join([PACKAGE, *parts]).removesuffix(".__init__")


def find_source(module: str) -> Path | None:
    """Return the file of a module whose edits count, without importing it.

    For a package it is `__init__.py`, even if that file does not exist.
    """
    top_level, *parts = module.split(".")
    if top_level == PACKAGE:
        if parts and parts[0] in IGNORED:
            return None
        root: Path | None = PACKAGE_FOLDER
    else:
        root = _find_users_package(top_level)
    if root is None or (parts and not root.is_dir()):
        return None
    path = root.joinpath(*parts)
    if path.is_dir() and not path.with_suffix(".py").is_file():
        return path / "__init__.py"
    path = path.with_suffix(".py")
    return path if path.is_file() else None


def _find_users_package(name: str) -> Path | None:
    """Return the folder or file of a top-level module, or None if it is a library."""
    if name in sys.stdlib_module_names or name == "__main__":
        return None
    try:
        spec = find_spec(name)
    except ValueError:  # a module that was made in memory
        return None
    if spec is None:
        return None
    location = next(iter(spec.submodule_search_locations or []), spec.origin)
    if location is None:
        return None
    path = Path(location)
    is_installed = not INSTALL_FOLDERS.isdisjoint(path.parts)
    return None if is_installed and name not in _installed_user_packages() else path


@cache
def _installed_user_packages() -> set[str]:
    """Return the top-level modules of plug-ins, and of whatever pip installed from a folder."""
    names: set[str] = set()
    for distribution in metadata.distributions():
        groups = distribution.entry_points.groups
        is_plug_in = any(group.startswith(f"{PACKAGE}.") for group in groups)
        is_from_folder = "dir_info" in (distribution.read_text("direct_url.json") or "")
        if is_plug_in or is_from_folder:
            names.update(file.parts[0].removesuffix(".py") for file in distribution.files or [])
    return names
