"""Incremental methods, and the look-up of a method by its name.

Each module here is one method. The module's name is the method's, and its `METHOD` is the class.
Other packages add methods through the `surg.methods` entry-point group. A recipe can also name
one as `file.py:Class`, which arrives here as a class id.
"""

import pkgutil
from functools import cache
from importlib import import_module, metadata
from typing import Any

from surg.continual.method import SELF, Method, TrainingPlan
from surg.engine.user_code.files import find_user_class
from surg.engine.user_code.importer import is_class_id
from surg.errors import UserError, suggest

ENTRY_POINT_GROUP = "surg.methods"


def _built_in_names() -> list[str]:
    modules = pkgutil.iter_modules(__path__)
    return [module.name for module in modules if not module.name.startswith("_")]


def method_names() -> list[str]:
    """Return the names of the built-in methods and of the installed plug-ins."""
    return sorted({*_built_in_names(), *metadata.entry_points(group=ENTRY_POINT_GROUP).names})


def _load_plug_in(entry: metadata.EntryPoint) -> type[Method]:
    where = f"incremental.method: '{entry.name}' points to {entry.value}, which"
    try:
        method = entry.load()
    except (ImportError, AttributeError) as error:
        raise UserError(f"{where} cannot be loaded ({error}). Reinstall its package.") from error
    if not (isinstance(method, type) and issubclass(method, Method)):
        raise UserError(f"{where} is not a subclass of Method. Name the class in the entry point.")
    return method


def resolve_base_step(
    name: str, options: dict[str, Any], plan: TrainingPlan
) -> tuple[str, dict[str, Any]]:
    """Return the name and the options of the method that trains the base step of `name`'s plan.

    A method that trains the base step itself has its own options there, unless its plan states any.
    """
    method, _version = find_method(name)
    base_name = name if plan.base_method == SELF else plan.base_method
    base_method, _version = find_method(base_name)
    base_options = plan.base_options
    if base_method is method and not base_options:
        unused = method.incremental_only_options
        base_options = {option: value for option, value in options.items() if option not in unused}
    return base_name, base_method.Config(**base_options).model_dump(mode="json")


@cache
def find_method(name: str) -> tuple[type[Method], str]:
    """Return the method's class, and the version that goes in its stages' keys."""
    if is_class_id(name):
        own: type[Method] = find_user_class(name, Method)
        return own, str(own.version)
    if name in _built_in_names():
        module = import_module(f"{__name__}.{name}")
        if not hasattr(module, "METHOD"):
            raise UserError(f"{module.__file__} must name its class in a line `METHOD = ...`.")
        method: type[Method] = module.METHOD
        return method, str(method.version)
    for entry in metadata.entry_points(group=ENTRY_POINT_GROUP, name=name):
        method = _load_plug_in(entry)
        package = f"{entry.dist.name} {entry.dist.version}" if entry.dist else entry.value
        return method, f"{method.version} of {package}"
    raise UserError(f"incremental.method: '{name}' is unknown. {suggest(name, method_names())}")
