"""Reads a user's file, gives its classes their ids, and explains what is wrong with it."""

import sys
import tokenize
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from surg.digests import json_digest
from surg.engine.edits.snapshot import Names, qualified_names
from surg.engine.edits.sources import is_built_in
from surg.engine.user_code.importer import (
    ENTRY_FILE,
    UserFile,
    class_name_of,
    import_class,
    import_file,
    known_classes,
)
from surg.engine.user_code.usage import UsedCode, imports_in
from surg.errors import UserError, suggest
from surg.redact import cause_of

DIGEST_LENGTH = 16
# For each class that was loaded, the dotted names that it uses of surg and of libraries.
_outside_names: dict[type, frozenset[str]] = {}


def names_a_file(name: str) -> bool:
    """Return whether a name has the form `file.py:Class`, or lacks only the class."""
    return name.endswith(".py") or ".py:" in name


def split_reference(reference: str) -> tuple[str, str]:
    """Return the path and the class name of `file.py:Class`."""
    path, _, class_name = reference.rpartition(":")
    if not (path.endswith(".py") and class_name.isidentifier()):
        file = reference.partition(".py")[0]
        raise UserError(f"'{reference}' names no class. Write it as {file}.py:ClassName.")
    return path, class_name


def read_user_file(path: str) -> UserFile:
    """Read a file, and the modules in its folder that it imports, directly or not."""
    entry = Path(path).expanduser().absolute()
    if not entry.is_file():
        raise UserError(
            f"There is no file {entry}. A relative path starts from the folder in which the "
            "command is given."
        )
    sources: dict[str, str] = {}
    pending = [ENTRY_FILE]
    while pending:
        name = pending.pop()
        if name in sources:
            continue
        source_path = entry if name == ENTRY_FILE else entry.parent / name
        sources[name] = _read_source(source_path)
        for imported in imports_in(name, sources[name]):
            neighbours = _neighbours(entry.parent, imported)
            pending += [each for each in neighbours if entry.parent / each != source_path]
    return UserFile(str(entry), dict(sorted(sources.items())))


def _read_source(path: Path) -> str:
    """Return a file's text. Raise UserError unless it is valid Python."""
    try:
        with tokenize.open(path) as file:  # in the encoding that Python would use
            source = file.read()
        compile(source, str(path), "exec", dont_inherit=True)
    except SyntaxError as error:
        line = f", line {error.lineno}" if error.lineno else ""
        raise UserError(f"{path}{line} has a syntax error: {error.msg}.") from error
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {cause_of(error)}.") from error
    return source


def _neighbours(folder: Path, imported: str) -> Iterator[str]:
    """Yield the files in `folder` that importing this dotted name would run."""
    parts = imported.split(".")
    if is_built_in(imported) or parts[0] in sys.stdlib_module_names:
        return
    for length in range(1, len(parts) + 1):
        stem = "/".join(parts[:length])
        for name in (f"{stem}/__init__.py", f"{stem}.py"):
            if (folder / name).is_file():
                yield name
                break


def class_id_of(file: UserFile, class_name: str) -> str:
    """Return an id that changes with the code that the class uses, and with nothing else."""
    digests = sorted(UsedCode(file, class_name).digests().items())
    return f"{class_name}@{json_digest(digests)[:DIGEST_LENGTH]}"


def register_class(file: UserFile, class_name: str) -> str:
    """Import a file, make one of its classes known to this process, and return the class's id."""
    with explain_errors(file, f"{file.path} cannot be imported"):
        module = import_file(file)
    found = getattr(module, class_name, None)
    if not isinstance(found, type):
        defined = [
            name
            for name, value in vars(module).items()
            if isinstance(value, type) and value.__module__ == module.__name__
        ]
        raise UserError(f"{file.path} has no class '{class_name}'. {suggest(class_name, defined)}")
    class_id = class_id_of(file, class_name)
    known_classes[class_id] = file
    if found.__module__.startswith(f"{module.__package__}."):  # not merely imported by the file
        _outside_names[found] = frozenset(UsedCode(file, class_name).outside_names)
    return class_id


def find_user_class(name: str, base: type) -> Any:
    """Return the class with this id. Raise UserError unless it is a subclass of `base`."""
    if name not in known_classes:
        raise UserError(f"'{name}' is the id of a class. Name it as file.py:{class_name_of(name)}.")
    found = import_class(name)
    if not issubclass(found, base):
        raise UserError(
            f"{describe(name)} is not a subclass of {base.__name__}. "
            f"Derive it from {base.__module__}.{base.__name__}."
        )
    return found


def code_roots(classes: Iterable[type]) -> Names:
    """Return the names at which the search for edits to these classes' code starts.

    A user's file counts through its class ids, so the search starts at what the file imports.
    """
    roots: set[str] = set()
    for cls in classes:
        roots |= _outside_names[cls] if cls in _outside_names else qualified_names([cls])
    return frozenset(roots)


def describe(class_id: str) -> str:
    """Return `path/to/file.py:Class` for a known class's id."""
    return f"{known_classes[class_id].path}:{class_name_of(class_id)}"


@contextmanager
def explain_errors(file: UserFile, problem: str) -> Iterator[None]:
    """Turn an error into a UserError that states the problem, and the last line of the user's."""
    try:
        yield
    except UserError:
        raise
    except (Exception, SystemExit) as error:  # a user's code can raise anything
        paths = {file.path_of(name) for name in file.sources}
        frames = traceback.extract_tb(error.__traceback__)
        lines = [
            f" at line {frame.lineno} of {Path(frame.filename).name}"
            for frame in frames
            if frame.filename in paths
        ]
        where = lines[-1] if lines else ""
        cause = f"{type(error).__name__}{where}: {cause_of(error).rstrip('.')}."
        is_missing = isinstance(error, ModuleNotFoundError)
        advice = " Install that module, or put it beside the file." if is_missing else ""
        raise UserError(f"{problem}. {cause}{advice}") from error
