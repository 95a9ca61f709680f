"""Imports users' files from their text, so that it does not matter what is on disk now.

Promoted models carry this file, so it imports nothing of surg.
"""

import builtins
import hashlib
import linecache
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

ENTRY_MODULE = "__entry__"  # the file that the user named, whatever it is called
ENTRY_FILE = f"{ENTRY_MODULE}.py"
BUNDLE_FOLDER = "user_code"  # of a promoted model, with a subfolder for each class id
CLASS_ID = re.compile(r"\w+@[0-9a-f]{16}")
# `surg`, or the package that holds a promoted model's copies of surg's modules.
SURG_PACKAGE = __name__.partition(".")[0]
PACKAGE_PREFIX = f"{SURG_PACKAGE}_user_"


@dataclass(frozen=True)
class UserFile:
    """The text of a user's file, and of the modules beside it that it imports."""

    path: str  # where it was when it was read
    sources: dict[str, str]  # by path within its folder; its own is under ENTRY_FILE

    def path_of(self, source_name: str) -> str:
        """Return the full path that one of the sources had."""
        is_entry = source_name == ENTRY_FILE
        return self.path if is_entry else str(Path(self.path).parent / source_name)


known_classes: dict[str, UserFile] = {}  # class id → the file that defines it


def is_class_id(name: str) -> bool:
    return CLASS_ID.fullmatch(name) is not None


def is_from_user_file(instance: object) -> bool:
    return type(instance).__module__.startswith(PACKAGE_PREFIX)


def class_name_of(class_id: str) -> str:
    return class_id.partition("@")[0]


def import_class(class_id: str) -> Any:
    """Return one of the known classes."""
    return getattr(import_file(known_classes[class_id]), class_name_of(class_id))


def import_file(file: UserFile) -> ModuleType:
    """Run a file, unless this process has already run the same text, and return its module."""
    digest = hashlib.sha256(repr(file).encode()).hexdigest()[:16]
    package = PACKAGE_PREFIX + digest  # so that two versions can share a process
    if package not in sys.modules:
        sys.meta_path.insert(0, _TextImporter(package, file))
    return import_module(f"{package}.{ENTRY_MODULE}")


def read_bundled_classes(bundle: Path) -> dict[str, UserFile]:
    """Return the users' classes in a promoted model's folder, by id."""
    classes = {}
    for folder in sorted(bundle.glob(f"{BUNDLE_FOLDER}/*@*")):
        sources = {
            path.relative_to(folder).as_posix(): path.read_text("utf-8")
            for path in sorted(folder.rglob("*.py"))
        }
        classes[folder.name] = UserFile(str(folder / ENTRY_FILE), sources)
    return classes


def module_name(source_name: str) -> str:
    """Return `a.b` for `a/b.py` and for `a/b/__init__.py`."""
    return source_name.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


class _TextImporter:
    """An import finder and loader that makes a user's sources the modules of one package."""

    def __init__(self, package: str, file: UserFile) -> None:
        self._package = package
        self._file = file
        self._source_names = {f"{package}.{module_name(name)}": name for name in file.sources}
        self._top_level = {module_name(name).partition(".")[0] for name in file.sources}

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        has_submodules = any(other.startswith(f"{name}.") for other in self._source_names)
        if not has_submodules and name not in self._source_names:
            return None
        is_package = has_submodules or self._source_names[name].endswith("/__init__.py")
        return ModuleSpec(name, self, is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Let Python create the module."""

    def exec_module(self, module: ModuleType) -> None:
        source_name = self._source_names.get(module.__name__)
        if source_name is None:  # a folder without `__init__.py`
            return
        source = self._file.sources[source_name]
        path = self._file.path_of(source_name)
        # Tracebacks and `inspect` must see this text, and not the file as it is now.
        linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
        module.__file__ = path
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))

    def _import(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] = (),
        level: int = 0,
    ) -> ModuleType:
        """Do what `import` does, but take surg and the file's neighbours from our packages."""
        top_level = name.partition(".")[0]
        if level == 0 and top_level == "surg":
            name = SURG_PACKAGE + name.removeprefix("surg")
        elif level == 0 and top_level in self._top_level:
            module = builtins.__import__(f"{self._package}.{name}", fromlist=fromlist)
            return module if fromlist else sys.modules[f"{self._package}.{top_level}"]
        return builtins.__import__(name, globals, locals, fromlist, level)
