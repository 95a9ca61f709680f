"""Follows names from a stage's class to all the code that it uses, and finds the edits in it.

A definition is known by its dotted name, such as `surg.training.loop.fit`. It is an edit if it
differs from surg's checksums, so all of a plug-in's code is.
"""

import uuid
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

import surg
from surg.digests import json_digest
from surg.engine.edits.checksums import package_of, shipped_checksums
from surg.engine.edits.definitions import MODULE_BODY, ParsedModule, parse_module
from surg.engine.edits.sources import built_in_modules, find_source, is_built_in

Names = frozenset[str]
Edits = dict[str, str]  # a definition's name → its digest

MAX_ATTRIBUTES = 8  # of a name that is followed through imports, which may be circular
# Python keeps running the code that it imported. If a file may have changed since, this goes in
# the key too, so that no other process takes the result for that of the new code.
PROCESS_ID = uuid.uuid4().hex
_digests_at_first_read: dict[Path, dict[str, str] | None] = {}  # None: it had changed already


def qualified_names(classes: Iterable[type]) -> Names:
    """Return the names of the top-level definitions that hold these classes."""
    return frozenset(f"{cls.__module__}.{cls.__qualname__.partition('.')[0]}" for cls in classes)


def _file_state(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_mtime_ns, status.st_ctime_ns, status.st_size


class Search(NamedTuple):
    """Where a search for used code starts, and where it does not go."""

    roots: Names
    excluded: Names = frozenset()  # definitions and modules
    enters_surg: bool = True  # parsing surg's files takes time, and is needless without an edit

    def allows(self, module: str, name: str = "") -> bool:
        return module not in self.excluded and f"{module}.{name}" not in self.excluded


class SourceFile:
    """A module's source, as it was when read. It is parsed only when that is needed."""

    def __init__(self, module: str, path: Path) -> None:
        self.module = module
        self.path = path
        self.state = _file_state(path)
        self._source = path.read_bytes() if self.state else b""
        self._shipped = shipped_checksums().get(module)
        if path not in _digests_at_first_read:
            is_recent = self.state is not None and self.state[0] > surg.IMPORTED_AT_NS
            _digests_at_first_read[path] = None if is_recent and self.edited else self.digests

    @cached_property
    def parsed(self) -> ParsedModule:
        return parse_module(self._source, self.module, package_of(self.module, self.path))

    @cached_property
    def digests(self) -> dict[str, str]:
        """The digest of each definition, by its name within the module."""
        if self._shipped and self._shipped["file"] == xxh3_64_hexdigest(self._source):
            return self._shipped["definitions"]
        return {name: each.digest for name, each in self.parsed.definitions.items()}

    @cached_property
    def edited(self) -> set[str]:
        """The definitions that differ from the checksums."""
        shipped = self._shipped["definitions"] if self._shipped else {}
        edited = {name for name, digest in self.digests.items() if shipped.get(name) != digest}
        if not self._shipped and self.parsed.definitions[MODULE_BODY].is_empty:
            edited.discard(MODULE_BODY)  # merely importing a new module changes nothing
        return edited

    @cached_property
    def maybe_stale(self) -> set[str]:
        """The definitions of which this process may have imported another version."""
        first = _digests_at_first_read[self.path]
        if first is None:
            return self.edited
        return {name for name, digest in self.digests.items() if first.get(name) != digest}


class CodeSnapshot:
    """The source files at one moment, each read when it is first needed."""

    def __init__(self) -> None:
        self._files: dict[str, SourceFile | None] = {}
        self._used: dict[Search, set[tuple[SourceFile, str]]] = {}
        built_in = [file for module in built_in_modules() if (file := self._file(module))]
        self._is_surg_edited = any(file.edited or file.maybe_stale for file in built_in)

    def is_current(self) -> bool:
        """Return whether no file that was read has changed since."""
        files = filter(None, list(self._files.values()))
        return all(file.state == _file_state(file.path) for file in files)

    def edits(self, roots: Names) -> Edits:
        """Return the edited definitions that the roots use, directly or not."""
        return {
            f"{file.module}.{name}": file.digests[name]
            for file, name in self._used_by(Search(roots, enters_surg=self._is_surg_edited))
            if name in file.edited
        }

    def digest_of_edits(self, roots: Names) -> str | None:
        """Return what a stage's key needs to know of its code: nothing, unless that is edited."""
        edits = self.edits(roots)
        used = self._used_by(Search(roots, enters_surg=self._is_surg_edited))
        if any(name in file.maybe_stale for file, name in used):
            edits["process"] = PROCESS_ID
        return json_digest(edits) if edits else None

    def changes_since(
        self, earlier: Mapping[str, str], roots: Names, excluded: Names = frozenset()
    ) -> set[tuple[Path, str]]:
        """Return the file and name of each used definition whose edits differ from earlier ones.

        An upgrade is no change, even if it made an earlier edit part of surg.
        """
        enters_surg = self._is_surg_edited or any(map(is_built_in, earlier))
        changes = set()
        for file, name in self._used_by(Search(roots, excluded, enters_surg)):
            earlier_digest = earlier.get(f"{file.module}.{name}")
            if earlier_digest is None:
                has_changed = name in file.edited
            else:
                has_changed = earlier_digest != file.digests[name]
            if has_changed:
                changes.add((file.path, name))
        return changes

    def _file(self, module: str) -> SourceFile | None:
        if module not in self._files:
            path = find_source(module)
            self._files[module] = SourceFile(module, path) if path else None
        return self._files[module]

    def _used_by(self, search: Search) -> set[tuple[SourceFile, str]]:
        """Return every definition that the search reaches, as its file and its name there."""
        if search in self._used:
            return self._used[search]
        used: set[tuple[SourceFile, str]] = set()
        pending = list(search.roots)
        seen = set(search.roots)
        while pending:
            dotted_name = pending.pop()
            if is_built_in(dotted_name) and not search.enters_surg:
                continue
            for file, rest in self._resolve(dotted_name):
                if not search.allows(file.module, *rest[:1]):
                    continue
                if rest:
                    used.add((file, rest[0]))
                new = set(self._names_used(file, rest)) - seen
                seen |= new
                pending += new
        self._used[search] = used
        return used

    def _resolve(self, dotted_name: str) -> Iterator[tuple[SourceFile, list[str]]]:
        """Yield the file that a name leads to, and the rest of the name, starting at a definition.

        There are two if a package defines a name that is also one of its modules.
        """
        module, *rest = dotted_name.split(".")
        while file := self._file(module):
            if not rest:
                yield file, []
                return
            # `from a import b` runs the body of `b` only if that is a module.
            is_body_of_another = MODULE_BODY in rest[1:]
            if rest[0] in file.digests and not is_body_of_another:
                yield file, rest
            module, rest = f"{module}.{rest[0]}", rest[1:]

    def _names_used(self, file: SourceFile, rest: list[str]) -> list[str]:
        """Return the names to look up after a result of `_resolve`."""
        if not rest:  # the module itself is passed around, so any of it may be used
            return [f"{file.module}.{name}" for name in file.digests]
        name, *attributes = rest
        definition = file.parsed.definitions[name]
        names = [*definition.uses, f"{file.module}.{MODULE_BODY}"]
        if definition.alias_of:
            names.append(".".join([definition.alias_of, *attributes[:MAX_ATTRIBUTES]]))
        if name == MODULE_BODY:
            names += self._run_on_import(file)
        return names

    def _run_on_import(self, file: SourceFile) -> Iterator[str]:
        """Yield the names of the code that takes effect by being imported along with a module."""
        for imported in (file.module, *file.parsed.imports):
            parts = imported.split(".")
            for length in range(1, len(parts) + 1):
                yield ".".join([*parts[:length], MODULE_BODY])
        for name, definition in file.parsed.definitions.items():
            if any(self._is_tracked(file, decorator) for decorator in definition.decorators):
                yield f"{file.module}.{name}"  # the decorator may put it in a registry

    def _is_tracked(self, file: SourceFile, global_name: str) -> bool:
        """Return whether a global of the file is defined in code whose edits count."""
        definition = file.parsed.definitions.get(global_name)
        if definition is None or definition.alias_of is None:
            return definition is not None
        return self._file(definition.alias_of.partition(".")[0]) is not None


_snapshot: CodeSnapshot | None = None


def current_code() -> CodeSnapshot:
    """Return a snapshot of the files as they are now."""
    global _snapshot
    if _snapshot is None or not _snapshot.is_current():
        _snapshot = CodeSnapshot()
    return _snapshot
