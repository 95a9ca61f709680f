"""Splits a Python file into top-level definitions, and finds the names that each one uses."""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from xxhash import xxh3_64_hexdigest

# The name given to the statements that define nothing, and run when the module is imported.
MODULE_BODY = "<module>"
Import = ast.Import | ast.ImportFrom


@dataclass(frozen=True)
class CodeDefinition:
    """A top-level function, class, constant or imported name."""

    digest: str  # of the syntax tree, so comments, docstrings and layout do not count
    uses: frozenset[str] = frozenset()  # fully dotted names
    decorators: frozenset[str] = frozenset()  # the module's globals that they start with
    alias_of: str | None = None  # for an imported name, what it stands for
    is_empty: bool = False


@dataclass(frozen=True)
class ParsedModule:
    definitions: dict[str, CodeDefinition]
    imports: frozenset[str]


def parse_module(source: bytes, module: str, package: str) -> ParsedModule:
    """Parse the source of `module`, whose relative imports start from `package`."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # a half-written file matters only to stages that use it
        return ParsedModule({MODULE_BODY: CodeDefinition(xxh3_64_hexdigest(source))}, frozenset())

    statements: dict[str, list[ast.stmt]] = defaultdict(list, {MODULE_BODY: []})
    aliases: dict[str, str] = {}
    imports = set()
    for statement in top_level_statements(tree.body):
        if isinstance(statement, Import) and statement.names[0].name != "*":
            aliases |= _aliases(statement, package)
            imports.update(imported_names(statement, package))
        else:
            for name in defined_names(statement) or [MODULE_BODY]:
                statements[name].append(statement)

    definitions = {
        name: CodeDefinition(xxh3_64_hexdigest(target.encode()), alias_of=target)
        for name, target in aliases.items()
    }
    for name, group in statements.items():
        uses = set(_used_names(group, module, package))
        if name in aliases:  # imported, and then replaced by a wrapper of the import
            uses.add(aliases[name])
        code = _plain_tree(group)
        definitions[name] = CodeDefinition(
            digest=xxh3_64_hexdigest(repr([code, aliases.get(name)]).encode()),
            uses=frozenset(uses),
            decorators=frozenset(_decorator_names(group)),
            is_empty=not code,
        )
    return ParsedModule(definitions, frozenset(imports))


def top_level_statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yield the statements, with `if TYPE_CHECKING:` unpacked and a script's main block dropped."""
    for statement in body:
        if not isinstance(statement, ast.If):
            yield statement
        elif ast.unparse(statement.test) == "TYPE_CHECKING":
            yield from statement.body + statement.orelse
        elif ast.unparse(statement.test) != "__name__ == '__main__'":
            yield statement


def defined_names(statement: ast.stmt) -> list[str]:
    """Return the names that a `def`, a `class`, a `type` or a plain assignment binds."""
    if isinstance(statement, ast.TypeAlias):
        return [statement.name.id]
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return [statement.name]
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        parts = [part for target in targets for part in getattr(target, "elts", [target])]
        names = [part.id for part in parts if isinstance(part, ast.Name)]
        return names if len(names) == len(parts) else []
    return []


def imported_names(statement: Import, package: str) -> list[str]:
    """Return the fully dotted name of everything that the statement imports."""
    if isinstance(statement, ast.Import):
        return [alias.name for alias in statement.names]
    parents = [package.rsplit(".", statement.level - 1)[0]] if statement.level else []
    source = ".".join(filter(None, [*parents, statement.module]))
    return [f"{source}.{alias.name}".removesuffix(".*") for alias in statement.names]


def _aliases(statement: Import, package: str) -> dict[str, str]:
    """Return the local names that an import binds, each with what it stands for."""
    aliases = {}
    for alias, target in zip(statement.names, imported_names(statement, package), strict=True):
        if isinstance(statement, ast.Import) and not alias.asname:
            target = target.partition(".")[0]  # `import a.b` binds `a`
        aliases[alias.asname or target.rpartition(".")[2]] = target
    return aliases


def _used_names(nodes: Iterable[ast.AST], module: str, package: str) -> Iterator[str]:
    """Yield each name or chain of attributes in the code, as if it were a global of `module`."""
    for node in nodes:
        if isinstance(node, Import):
            yield from imported_names(node, package)
        elif dotted := _dotted_name(node):
            yield f"{module}.{dotted}"
        else:
            yield from _used_names(ast.iter_child_nodes(node), module, package)


def _dotted_name(node: ast.AST) -> str | None:
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute) and (owner := _dotted_name(node.value)):
        return f"{owner}.{node.attr}"
    return None


def _decorator_names(statements: list[ast.stmt]) -> Iterator[str]:
    """Yield `registry` for `@registry.add("name")`, and so on."""
    for statement in statements:
        for decorator in getattr(statement, "decorator_list", []):
            callee = decorator.func if isinstance(decorator, ast.Call) else decorator
            if dotted := _dotted_name(callee):
                yield dotted.partition(".")[0]


def _plain_tree(node: Any) -> Any:
    """Return a syntax tree as plain data, without docstrings.

    `ast.dump` would differ between Python versions, which add fields that are usually empty.
    """
    if isinstance(node, list):
        return [_plain_tree(item) for item in node if not _does_nothing(item)]
    if not isinstance(node, ast.AST):
        return node
    fields = {name: _plain_tree(value) for name, value in ast.iter_fields(node)}
    filled = {name: value for name, value in fields.items() if value not in (None, [])}
    return [type(node).__name__, filled]


def _does_nothing(node: object) -> bool:
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_docstring or isinstance(node, ast.Pass)
