"""Finds the part of a user's file that one class uses.

Only that part counts in keys, and only that part goes into a promoted model. So a file can hold a
decoder beside a method, although a method needs surg.
"""

import ast
import sys
from collections.abc import Iterator
from functools import lru_cache

from surg.engine.edits.definitions import (
    MODULE_BODY,
    CodeDefinition,
    Import,
    ParsedModule,
    defined_names,
    imported_names,
    parse_module,
    top_level_statements,
)
from surg.engine.edits.sources import is_built_in
from surg.engine.user_code.importer import (
    BUNDLE_FOLDER,
    ENTRY_FILE,
    ENTRY_MODULE,
    UserFile,
    module_name,
)

MAX_ATTRIBUTES = 8  # of a name that is followed through imports, which may be circular
DYNAMIC_LOOKUPS = ("globals", "eval")  # code that calls these may use any name of its module


def package_of(source_name: str) -> str:
    """Return the package from which a source's relative imports start."""
    return source_name.rpartition("/")[0].replace("/", ".")


def imports_in(source_name: str, source: str) -> Iterator[str]:
    """Yield the dotted name of everything that a source imports, at any depth."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, Import):
            for name in imported_names(node, package_of(source_name)):
                yield name.lstrip(".")


@lru_cache(maxsize=256)
def _parse(source_name: str, source: str) -> ParsedModule:
    return parse_module(source.encode(), module_name(source_name), package_of(source_name))


class UsedCode:
    """The top-level definitions that a class reaches, in its file and the modules beside it."""

    def __init__(self, file: UserFile, class_name: str) -> None:
        self._file = file
        self._modules = {
            module_name(name): _parse(name, source) for name, source in file.sources.items()
        }
        self._top_level = {module.partition(".")[0] for module in self._modules}
        self._used: dict[tuple[str, str], CodeDefinition] = {}  # by module and name
        self.outside_names: set[str] = set()  # what it uses of surg and of libraries

        pending = [f"{ENTRY_MODULE}.{class_name}"]
        seen = set(pending)
        while pending:
            new = set(self._visit(pending.pop().lstrip("."))) - seen
            seen |= new
            pending += new

    def digests(self) -> dict[tuple[str, str], str]:
        """Return the digest of each used definition, by its source's name and its own."""
        source_names = {module_name(name): name for name in self._file.sources}
        return {
            (source_names[module], name): definition.digest
            for (module, name), definition in self._used.items()
            if not definition.is_empty
        }

    def trimmed_file(self) -> UserFile:
        """Return the file without the definitions and imports that the class does not need."""
        sources = {
            name: self._trim(module_name(name), source)
            for name, source in self._file.sources.items()
        }
        # Not the original path: its line numbers differ, and it has no data files beside it.
        return UserFile(f"{BUNDLE_FOLDER}/{ENTRY_FILE}", sources)

    def outside_imports(self) -> set[str]:
        """Return the dotted names that the trimmed file imports from surg and from libraries."""
        return {
            imported
            for name, source in self.trimmed_file().sources.items()
            for imported in imports_in(name, source)
            if not self._is_local(imported)
        }

    def _is_local(self, dotted_name: str) -> bool:
        return dotted_name.partition(".")[0] in self._top_level

    def _visit(self, dotted_name: str) -> Iterator[str]:
        """Record what a dotted name stands for, and yield the names that this uses in turn."""
        if not self._is_local(dotted_name):
            self.outside_names.add(dotted_name)
            return
        for module, parsed in self._modules.items():
            if f"{module}.".startswith(f"{dotted_name}."):  # the module itself is passed around
                yield from (f"{module}.{name}" for name in parsed.definitions)
            elif dotted_name.startswith(f"{module}."):
                name, *attributes = dotted_name.removeprefix(f"{module}.").split(".")
                yield from self._visit_definition(module, name, attributes)

    def _visit_definition(self, module: str, name: str, attributes: list[str]) -> Iterator[str]:
        yield f"{module}.{MODULE_BODY}"
        definition = self._modules[module].definitions.get(name)
        if definition is None:
            if name in DYNAMIC_LOOKUPS:
                yield module
            return
        self._used[module, name] = definition
        yield from definition.uses
        if definition.alias_of:
            yield ".".join([definition.alias_of, *attributes[:MAX_ATTRIBUTES]])
        if name == MODULE_BODY:
            yield from self._run_on_import(module)

    def _run_on_import(self, module: str) -> Iterator[str]:
        """Yield the names of the code that takes effect by being imported along with a module."""
        parsed = self._modules[module]
        for imported in parsed.imports:
            if imported.lstrip(".") in self._modules:
                yield f"{imported}.{MODULE_BODY}"
        for name, definition in parsed.definitions.items():
            if any(_may_register(parsed, decorator) for decorator in definition.decorators):
                yield f"{module}.{name}"

    def _trim(self, module: str, source: str) -> str:
        if (module, MODULE_BODY) not in self._used:
            return ""
        tree = ast.parse(source)
        # Those under `if TYPE_CHECKING:` never run.
        statements = [each for each in top_level_statements(tree.body) if each in tree.body]
        needed: list[ast.stmt] = []
        for statement in statements:
            if isinstance(statement, Import) and statement.names[0].name != "*":
                statement.names = [alias for alias in statement.names if self._needs(module, alias)]
                is_needed = bool(statement.names)
            else:
                names = defined_names(statement) or [MODULE_BODY]
                is_needed = any((module, name) in self._used for name in names)
            if is_needed:
                needed.append(statement)
        return ast.unparse(ast.Module(needed, [])) + "\n"

    def _needs(self, module: str, alias: ast.alias) -> bool:
        """Return whether the class uses an import, or it may be there for its side effects."""
        name = alias.asname or alias.name.partition(".")[0]
        if (module, name) in self._used:
            return True
        definitions = self._modules[module].definitions
        target = (definitions[name].alias_of or alias.name).lstrip(".")
        if self._is_local(target):
            return target in self._modules
        uses = (use for definition in definitions.values() for use in definition.uses)
        serves_other_code = any(f"{use}.".startswith(f"{module}.{name}.") for use in uses)
        return not serves_other_code and not is_built_in(target)


def _may_register(parsed: ParsedModule, decorator: str) -> bool:
    """Return whether a decorator may put what it decorates in a registry, as timm's does."""
    definition = parsed.definitions.get(decorator)
    if definition is None:  # one of Python's built-in functions
        return False
    library = (definition.alias_of or "").partition(".")[0]
    return library != "torch" and library not in sys.stdlib_module_names
