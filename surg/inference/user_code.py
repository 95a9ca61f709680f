"""Puts a user's encoder or decoder into a bundle, which must load without surg and the file."""

import pkgutil
import sys
from dataclasses import dataclass
from functools import cache
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from surg.engine.edits.sources import is_built_in
from surg.engine.user_code.files import describe
from surg.engine.user_code.importer import BUNDLE_FOLDER, UserFile, class_name_of, known_classes
from surg.engine.user_code.usage import UsedCode, imports_in
from surg.errors import UserError
from surg.models import cpu_ops, decoders, encoders, network


@dataclass(frozen=True)
class StandaloneClass:
    """A user's class, with all that it needs in a promoted model."""

    class_id: str
    file: UserFile  # without the code that the class does not use
    surg_modules: list[ModuleType]
    requirements: list[str]  # the installed packages that it imports
    uninstalled: list[str]  # the modules that it imports from elsewhere on `sys.path`

    def write(self, bundle: Path) -> None:
        for name, source in self.file.sources.items():
            path = bundle / BUNDLE_FOLDER / self.class_id / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(source, "utf-8")


def standalone_class(class_id: str) -> StandaloneClass:
    """Return what a promoted model must hold for a known class.

    Raises:
        UserError: The class uses a part of surg that promoted models cannot carry.
    """
    used = UsedCode(known_classes[class_id], class_name_of(class_id))
    imports = used.outside_imports()
    surg_modules = _surg_modules(class_id, set(filter(is_built_in, imports)))
    for module in surg_modules:
        imports |= _imports_of(module)

    libraries = {name.partition(".")[0] for name in imports if not is_built_in(name)}
    requirements: set[str] = set()
    uninstalled = []
    for library in sorted(libraries - sys.stdlib_module_names):
        if library in _packages_by_module():
            requirements.update(_packages_by_module()[library])
        elif find_spec(library):  # otherwise its import is optional
            uninstalled.append(library)
    file = used.trimmed_file()
    return StandaloneClass(class_id, file, surg_modules, sorted(requirements), uninstalled)


def _surg_modules(class_id: str, imported: set[str]) -> list[ModuleType]:
    """Return the modules that these names are imported from, and those that they import."""
    allowed = [network.__name__, cpu_ops.__name__]
    for package in (encoders, decoders):
        listed = pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
        allowed += [module.name for module in listed]

    modules: dict[str, ModuleType] = {}
    pending = sorted(imported)
    while pending:
        name = pending.pop()
        module_name = name if name in allowed else name.rpartition(".")[0]
        if module_name not in allowed:
            raise UserError(
                f"{describe(class_id)} uses {name}, which a promoted model does not have. Of "
                f"surg, it can use {network.__name__} and the built-in encoders and decoders. "
                "Copy any other code into the file."
            )
        if module_name not in modules:
            modules[module_name] = import_module(module_name)
            pending += filter(is_built_in, _imports_of(modules[module_name]))
    return list(modules.values())


def _imports_of(module: ModuleType) -> set[str]:
    source = Path(str(module.__file__)).read_text("utf-8")
    return set(imports_in(f"{module.__name__.replace('.', '/')}.py", source))


@cache
def _packages_by_module() -> dict[str, list[str]]:
    return dict(metadata.packages_distributions())
