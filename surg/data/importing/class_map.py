"""Reads class maps, and merges the classes of several sources by name."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from surg.data.checks.findings import BadFile, Findings
from surg.data.names import clean_name, name_key
from surg.data.readers.classes import BACKGROUND, check_class_count
from surg.data.readers.files import expand_home
from surg.data.source import DataSource, Options
from surg.data.store.dataset import IGNORE
from surg.engine.yaml_files import read_yaml
from surg.errors import UserError, suggest

BUILT_IN_FOLDER = Path(__file__).parent / "class_maps"
# A class map may have rules for these even when they are not being imported.
PUBLIC_SOURCES = ("endovis2017", "endovis2018", "endovis2018-scene", "cholecseg8k", "sar-rarp50")
FORMAT_ADVICE = "A class map needs a 'classes:' list; `surg data class-map` prints an example."


def _as_list(value: object) -> object:
    """Read a single name as a list of one, and an empty value as an empty list."""
    if not value:
        return []
    return [value] if isinstance(value, str) else value


def _normalise_lacking(value: object) -> str:
    return name_key(str(value or "absent")).replace("unlabeled", "unlabelled")


Lacking = Annotated[Literal["absent", "unlabelled"], BeforeValidator(_normalise_lacking)]
NameList = Annotated[list[str], BeforeValidator(_as_list)]
EmptyAsMapping = BeforeValidator(lambda value: value or {})


class SourceRules(BaseModel):
    """How one source's classes map to the dataset's."""

    model_config = ConfigDict(extra="forbid")

    rename: Annotated[dict[str, str], EmptyAsMapping] = {}
    background: NameList = []
    ignore: NameList = []
    lacking: Lacking = "absent"  # applies to the classes that the source lacks
    unlabelled: NameList = []  # exceptions to `lacking: absent`


class ClassMap(BaseModel):
    """The content of a class map file."""

    model_config = ConfigDict(extra="forbid")

    classes: NameList
    tasks: NameList = []
    sources: Annotated[dict[str, Annotated[SourceRules, EmptyAsMapping]], EmptyAsMapping] = {}


def class_map_path(name: str) -> Path:
    """Return the file of the built-in class map with this name, or else the file that it names."""
    built_in = {path.stem: path for path in BUILT_IN_FOLDER.glob("*.yaml")}
    if name in built_in:
        return built_in[name]
    path = expand_home(name)
    if not os.path.isfile(path):  # noqa: PTH113  (Path.is_file may raise)
        raise UserError(
            f"'{name}' is neither a file nor a built-in class map. {suggest(name, built_in)}"
        )
    return path


def read_class_map(path: Path) -> ClassMap:
    """Read and check a class map. The classes that it returns exclude the background."""
    try:
        content = read_yaml(path, text_only=True)  # a class may be named 'no' or '12'
    except UserError as error:
        raise UserError(f"{error} {FORMAT_ADVICE}") from error
    try:
        class_map = ClassMap.model_validate(content)
    except ValidationError as error:
        raise BadFile(path, " ".join(map(_explain_error, error.errors()))) from error
    names = [clean_name(name) for name in class_map.classes if name_key(name) != BACKGROUND]
    check_class_count(path, [BACKGROUND, *names])
    keys = [name_key(name) for name in names]
    if not keys or "" in keys:
        raise BadFile(path, "'classes' is empty, or has an empty name. Name each class.")
    if repeated := [name for name in names if keys.count(name_key(name)) > 1]:
        raise BadFile(path, f"'classes' lists '{repeated[0]}' twice. Remove one.")
    for task in class_map.tasks:
        match = re.fullmatch(r"([1-9]\d{0,2})-([1-9]\d{0,2})", task)
        if not match or int(match[1]) + int(match[2]) > len(names):
            raise BadFile(
                path,
                f"the task '{task}' does not fit {len(names)} classes. A task x-y starts with x "
                "classes and adds y at each step.",
            )
    return class_map.model_copy(update={"classes": names})


def _explain_error(error: Any) -> str:
    """Return one of pydantic's errors as a sentence that names the key."""
    location = error["loc"]
    key = ".".join(map(str, location))
    if error["type"] != "extra_forbidden":
        return f"'{key}': {error['msg']}."
    section = SourceRules if len(location) > 1 else ClassMap
    return f"'{key}' is not a key of a class map. {suggest(location[-1], section.model_fields)}"


@dataclass(frozen=True)
class MergedClasses:
    classes: list[str]  # in id order, background first
    class_ids: list[NDArray[np.uint8]]  # per source, maps an index into its classes to an id
    unlabelled: dict[str, list[str]]  # by source, the classes that its masks leave out
    tasks: list[str]


def merge_classes(
    sources: Sequence[DataSource], options: Options, findings: Findings
) -> MergedClasses:
    """Return the dataset's classes, and how each source's map to them."""
    if options.class_map:
        path = class_map_path(options.class_map)
        origin, class_map = str(path), read_class_map(path)
    else:
        origin, class_map = "The merged dataset", _default_class_map(sources)
        check_class_count(origin, [BACKGROUND, *class_map.classes])
    classes = [BACKGROUND, *class_map.classes]

    source_names = list(dict.fromkeys(source.name for source in sources))
    rules = {name_key(name): SourceRules() for name in [*source_names, *PUBLIC_SOURCES]}
    for name, source_rules in class_map.sources.items():
        if name_key(name) not in rules:
            findings.problem(origin, f"no source is named '{name}'. {suggest(name, source_names)}")
        rules[name_key(name)] = source_rules
    for option in options.unlabelled:
        _apply_unlabelled_option(option, source_names, rules)

    class_ids = []
    labelled_ids: dict[str, set[int]] = {name: set() for name in source_names}
    for source in sources:
        table = _lookup_table(source, rules[name_key(source.name)], classes, origin, findings)
        class_ids.append(table)
        labelled_ids[source.name].update(table.tolist())
    unlabelled = {}
    for name, ids in labelled_ids.items():
        lacking = [classes[class_id] for class_id in range(len(classes)) if class_id not in ids]
        if marked := _unlabelled_classes(name, rules[name_key(name)], lacking, findings):
            unlabelled[name] = marked
    return MergedClasses(classes, class_ids, unlabelled, class_map.tasks)


def _default_class_map(sources: Sequence[DataSource]) -> ClassMap:
    """Return a map of all the sources' classes, each in its first spelling."""
    spellings: dict[str, str] = {}
    for source in sources:
        for name in source.classes[1:]:
            spellings.setdefault(name_key(name), name)
    return ClassMap(classes=list(spellings.values()))


def _apply_unlabelled_option(
    option: str, source_names: list[str], rules: dict[str, SourceRules]
) -> None:
    """Add one `--unlabelled SOURCE[:CLASS]` to the rules."""
    name, _, class_name = option.partition(":")
    if name_key(name) not in map(name_key, source_names):
        raise UserError(f"--unlabelled: no source is named '{name}'. {suggest(name, source_names)}")
    if class_name:
        rules[name_key(name)].unlabelled.append(class_name)
    else:
        rules[name_key(name)].lacking = "unlabelled"


def _lookup_table(
    source: DataSource, rules: SourceRules, classes: list[str], origin: str, findings: Findings
) -> NDArray[np.uint8]:
    """Return a table of 256 entries that maps an index into the source's classes to a class id."""
    ids_by_name = {name_key(name): class_id for class_id, name in enumerate(classes)}
    section = f"sources.{source.name}"
    targets = [(name, 0) for name in rules.background] + [(name, IGNORE) for name in rules.ignore]
    for name, new_name in rules.rename.items():
        if name_key(new_name) not in ids_by_name:
            hint = suggest(new_name, classes)
            findings.problem(origin, f"{section}: '{new_name}' is not among 'classes'. {hint}")
        targets.append((name, ids_by_name.get(name_key(new_name), 0)))

    source_keys = {name_key(name) for name in source.classes}
    ids_by_rule: dict[str, int] = {}
    for name, class_id in targets:
        if name_key(name) not in source_keys:
            hint = suggest(name, source.classes)
            findings.problem(origin, f"{section}: the source has no class '{name}'. {hint}")
        if ids_by_rule.setdefault(name_key(name), class_id) != class_id:
            findings.problem(origin, f"{section}: '{name}' has two rules. Keep one.")

    ids = ids_by_name | ids_by_rule
    if unmapped := [name for name in source.classes if name_key(name) not in ids]:
        findings.problem(
            origin,
            f"does not map these classes of {source.name}: {', '.join(unmapped)}. Add each to "
            f"'classes', or to 'rename', 'background' or 'ignore' under {section}.",
        )
    table = np.full(IGNORE + 1, IGNORE, np.uint8)
    table[: len(source.classes)] = [ids.get(name_key(name), 0) for name in source.classes]
    return table


def _unlabelled_classes(
    source_name: str, rules: SourceRules, lacking: list[str], findings: Findings
) -> list[str]:
    """Return those of the classes that a source lacks which its rules mark as unlabelled."""
    for name in rules.unlabelled:
        if name_key(name) not in map(name_key, lacking):
            hint = suggest(name, lacking) if lacking else "It labels every class."
            findings.problem(
                source_name,
                f"'{name}' is marked unlabelled, but is not a class that it lacks. {hint}",
            )
    if rules.lacking == "unlabelled":
        return lacking
    marked = set(map(name_key, rules.unlabelled))
    return [name for name in lacking if name_key(name) in marked]
