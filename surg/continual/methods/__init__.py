"""Incremental methods. A module here is a method of the same name, whose class is its `METHOD`.

Other packages add methods through the `surg.methods` entry-point group.
"""

import pkgutil
from functools import cache
from importlib import import_module, metadata

from surg.continual.method import Method
from surg.errors import UserError, suggest

ENTRY_POINT_GROUP = "surg.methods"


def _built_in() -> list[str]:
    return [each.name for each in pkgutil.iter_modules(__path__) if not each.name.startswith("_")]


def method_names() -> list[str]:
    return sorted({*_built_in(), *metadata.entry_points(group=ENTRY_POINT_GROUP).names})


def _load(entry: metadata.EntryPoint) -> type[Method]:
    where = f"incremental.method: '{entry.name}' stands for {entry.value}, which"
    try:
        method = entry.load()
    except (ImportError, AttributeError) as error:
        raise UserError(f"{where} cannot be loaded ({error}). Reinstall its package.") from error
    if not (isinstance(method, type) and issubclass(method, Method)):
        raise UserError(f"{where} is no subclass of Method. Point the entry point at the class.")
    return method


@cache
def find_method(name: str) -> tuple[type[Method], str]:
    """The method's class, and the version that its stages' keys carry."""
    if name in _built_in():
        method: type[Method] = import_module(f"{__name__}.{name}").METHOD
        return method, str(method.version)
    for entry in metadata.entry_points(group=ENTRY_POINT_GROUP, name=name):
        method = _load(entry)
        package = f"{entry.dist.name} {entry.dist.version}" if entry.dist else entry.value
        return method, f"{method.version} of {package}"
    raise UserError(f"incremental.method: '{name}' is unknown. {suggest(name, method_names())}")
