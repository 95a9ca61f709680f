"""Merging sources' classes by name, and the class maps that say how."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import yaml
from numpy.typing import NDArray
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from surg.data.findings import BadFile, Findings
from surg.data.names import clean, word_key
from surg.data.readers.classes import BACKGROUND, check_class_count
from surg.data.readers.files import expand_home, read_text
from surg.data.source import DataSource, Options
from surg.data.store.dataset import IGNORE
from surg.errors import UserError, suggest

BUILT_IN = Path(__file__).parent / "class_maps"
MOST_MAP_BYTES = 1 << 20
PUBLIC_SOURCES = ("endovis2017", "endovis2018", "endovis2018-scene", "cholecseg8k", "sar-rarp50")


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) and value else value or []


def _one_spelling(mark: object) -> str:
    return word_key(str(mark or "absent")).replace("unlabeled", "unlabelled")


Mark = Annotated[Literal["absent", "unlabelled"], BeforeValidator(_one_spelling)]
Names = Annotated[list[str], BeforeValidator(_as_list)]
EmptyAsMapping = BeforeValidator(lambda value: value or {})


class SourceRules(BaseModel):
    model_config = ConfigDict(extra="forbid")

    rename: Annotated[dict[str, str], EmptyAsMapping] = {}
    background: Names = []
    ignore: Names = []
    lacking: Mark = "absent"  # for the classes that the source lacks
    unlabelled: Names = []  # exceptions to `lacking: absent`


class ClassMap(BaseModel):
    model_config = ConfigDict(extra="forbid")

    classes: Names
    tasks: Names = []
    sources: Annotated[dict[str, Annotated[SourceRules, EmptyAsMapping]], EmptyAsMapping] = {}


class _TextLoader(yaml.BaseLoader):
    """Reads every scalar as text, so that a class may be named 'no', and refuses repeated keys."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(None, None, f"'{key.value}' is repeated", key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def class_map_path(name: str) -> Path:
    built_in = {path.stem: path for path in BUILT_IN.glob("*.yaml")}
    if name in built_in:
        return built_in[name]
    if not os.path.isfile(path := expand_home(name)):  # noqa: PTH113  (Path.is_file may raise)
        raise UserError(
            f"'{name}' is neither a file nor a built-in class map. {suggest(name, built_in)}"
        )
    return path


def read_class_map(path: Path) -> ClassMap:
    try:
        document = yaml.load(read_text(path, MOST_MAP_BYTES), _TextLoader)
        if not isinstance(document, dict):
            raise BadFile(path, "needs a 'classes:' list. `surg data class-map` prints an example.")
        class_map = ClassMap.model_validate(document)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        mend = "Indent and separate with plain spaces, and quote names that hold ':' or '#'."
        raise BadFile(path, f"line {line} is not valid YAML: {error.problem}. {mend}") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise BadFile(path, "is not YAML text. Save it as plain UTF-8.") from error
    except ValidationError as error:
        raise BadFile(path, " ".join(_explain(each) for each in error.errors())) from error
    names = [clean(name) for name in class_map.classes if word_key(name) != BACKGROUND]
    check_class_count(path, [BACKGROUND, *names])
    keys = [word_key(name) for name in names]
    if not (keys and all(keys)):
        raise BadFile(path, "'classes' is empty, or has an empty name. Name each class.")
    if repeated := [name for name in names if keys.count(word_key(name)) > 1]:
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


def _explain(error: Any) -> str:
    key = ".".join(map(str, error["loc"]))
    if error["type"] != "extra_forbidden":
        return f"'{key}': {error['msg']}."
    known = (SourceRules if len(error["loc"]) > 1 else ClassMap).model_fields
    return f"'{key}' is not a key of a class map. {suggest(error['loc'][-1], known)}"


@dataclass(frozen=True)
class Merge:
    classes: list[str]
    class_ids: list[NDArray[np.uint8]]  # per source: place in its classes → id
    unlabelled: dict[str, list[str]]
    tasks: list[str]


def merge_classes(sources: Sequence[DataSource], options: Options, findings: Findings) -> Merge:
    names = list(dict.fromkeys(source.name for source in sources))
    if options.class_map:
        origin = str(path := class_map_path(options.class_map))
        class_map = read_class_map(path)
    else:
        origin = "The merged dataset"
        every = [name for source in sources for name in source.classes[1:]]
        first_spelling = {word_key(name): name for name in reversed(every)}
        class_map = ClassMap(
            classes=[first_spelling[k] for k in dict.fromkeys(map(word_key, every))]
        )
        check_class_count(origin, [BACKGROUND, *class_map.classes])
    classes = [BACKGROUND, *class_map.classes]
    ids = {word_key(name): number for number, name in enumerate(classes)}
    rules = {word_key(name): SourceRules() for name in [*names, *PUBLIC_SOURCES]}
    for name, given in class_map.sources.items():
        if word_key(name) not in rules:
            findings.problem(origin, f"no source is named '{name}'. {suggest(name, names)}")
        rules[word_key(name)] = given
    for mark in options.unlabelled:
        _mark_unlabelled(mark, names, rules)

    class_ids = [
        _class_ids(source, rules[word_key(source.name)], classes, ids, origin, findings)
        for source in sources
    ]
    unlabelled = {}
    for name in names:
        tables = [t for source, t in zip(sources, class_ids, strict=True) if source.name == name]
        labelled = set(np.concatenate(tables).tolist())
        lacked = [each for number, each in enumerate(classes) if number not in labelled]
        if marked := _unlabelled(name, rules[word_key(name)], lacked, findings):
            unlabelled[name] = marked
    return Merge(classes, class_ids, unlabelled, class_map.tasks)


def _mark_unlabelled(mark: str, names: list[str], rules: dict[str, SourceRules]) -> None:
    name, _, class_name = mark.partition(":")
    if word_key(name) not in map(word_key, names):
        raise UserError(f"--unlabelled: no source is named '{name}'. {suggest(name, names)}")
    if class_name:
        rules[word_key(name)].unlabelled.append(class_name)
    else:
        rules[word_key(name)].lacking = "unlabelled"


def _class_ids(
    source: DataSource,
    rules: SourceRules,
    classes: list[str],
    ids: dict[str, int],
    origin: str,
    findings: Findings,
) -> NDArray[np.uint8]:
    own = {word_key(name) for name in source.classes}
    where = f"sources.{source.name}"
    given: list[tuple[str, int]] = [(name, 0) for name in rules.background]
    given += [(name, IGNORE) for name in rules.ignore]
    for name, target in rules.rename.items():
        if word_key(target) not in ids:
            hint = suggest(target, classes)
            findings.problem(origin, f"{where}: '{target}' is not among 'classes'. {hint}")
        given.append((name, ids.get(word_key(target), 0)))
    ruled: dict[str, int] = {}
    for name, number in given:
        if word_key(name) not in own:
            hint = suggest(name, source.classes)
            findings.problem(origin, f"{where}: the source has no class '{name}'. {hint}")
        if ruled.setdefault(word_key(name), number) != number:
            findings.problem(origin, f"{where}: '{name}' has two rules. Keep one.")
    meanings = ids | ruled
    if unplaced := [name for name in source.classes if word_key(name) not in meanings]:
        findings.problem(
            origin,
            f"has no place for these classes of {source.name}: {', '.join(unplaced)}. Add each to "
            f"'classes', or to 'rename', 'background' or 'ignore' under {where}.",
        )
    table = np.full(IGNORE + 1, IGNORE, np.uint8)
    table[: len(source.classes)] = [meanings.get(word_key(name), 0) for name in source.classes]
    return table


def _unlabelled(name: str, rules: SourceRules, lacked: list[str], findings: Findings) -> list[str]:
    for marked in rules.unlabelled:
        if word_key(marked) not in map(word_key, lacked):
            hint = suggest(marked, lacked) if lacked else "It labels every class."
            findings.problem(
                name, f"'{marked}' is marked unlabelled, but is no class that it lacks. {hint}"
            )
    keys = set(map(word_key, rules.unlabelled))
    return [each for each in lacked if rules.lacking == "unlabelled" or word_key(each) in keys]
