"""The texts that ask for each class: built-in wording, under whatever the user's file says."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict

from surg.data.importers._endovis import TYPES
from surg.data.names import clean, word_key
from surg.digests import json_digest
from surg.engine.yaml_files import format_yaml, read_yaml
from surg.errors import UserError, suggest
from surg.rosis.model.combine import QUADRANTS
from surg.settings import Settings

BUILT_IN_FILE = Path(__file__).with_name("prompts.yaml")

# `label` is the bare class name, which only TP-SIS's mixture uses.
Kind = Literal["label", "name", "description", "location"]


def _text(text: str) -> str:
    if not any(character.isalnum() for character in text):
        raise ValueError("it is empty. Write the text, or remove the line.")
    return clean(text)


def _template(*fields: str) -> AfterValidator:
    def check(template: str) -> str:
        if set(re.findall(r"\{[^{}]*\}|[{}]", template)) != {f"{{{name}}}" for name in fields}:
            wanted = " and ".join(f"{{{name}}}" for name in fields)
            raise ValueError(f"'{template}' must hold {wanted}, and no other braces.")
        return clean(template)

    return AfterValidator(check)


Text = Annotated[str, AfterValidator(_text)]
NameTemplate = Annotated[str, _template("name")]
LocationTemplate = Annotated[str, _template("name", "side", "level")]


class ClassWording(Settings):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    name: Text | None = None
    description: Text | None = None


def _class_entry(entry: object) -> object:
    return entry if isinstance(entry, dict | ClassWording) else {"description": entry}


class PromptFile(Settings):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    name: NameTemplate | None = None
    location: LocationTemplate | None = None
    classes: Annotated[
        dict[str, Annotated[ClassWording, BeforeValidator(_class_entry)]],
        BeforeValidator(lambda classes: {} if classes is None else classes),
    ] = {}  # noqa: RUF012 (pydantic copies it)

    def check_classes(self, known: Sequence[str], path: str) -> None:
        keys, seen = {word_key(name) for name in known}, set()
        for name in self.classes:
            if word_key(name) not in keys:
                raise UserError(f"{path}: the data has no class '{name}'. {suggest(name, known)}")
            if word_key(name) in seen:
                raise UserError(f"{path}: the class '{name}' stands twice. Remove one.")
            seen.add(word_key(name))

    def entry(self, class_name: str) -> ClassWording:
        matches = (v for name, v in self.classes.items() if word_key(name) == word_key(class_name))
        return next(matches, ClassWording())


@cache
def built_in() -> PromptFile:
    return PromptFile.model_validate(read_yaml(BUILT_IN_FILE))


def default_prompts(*datasets: Sequence[str]) -> PromptFile:
    """Papers call EndoVis 2017's `Other` the ultrasound probe, as 2018 calls its own.

    Each dataset is given by its classes. The first that has an `Other` decides.
    """
    owner = next((classes for classes in datasets if "other" in map(word_key, classes)), ())
    probe = {"other": ClassWording(name="ultrasound probe")}
    return PromptFile(classes=probe if tuple(owner) == TYPES[2017] else {})


class Texts(Settings):
    """Prompts of one kind: a row per class, with a text for each quadrant or a single one.

    It is no `Source`: those must stay the same throughout a sweep, and trials vary the wording.
    """

    digest: str
    rows: tuple[tuple[str, ...], ...]

    @classmethod
    def of(cls, rows: Sequence[Sequence[str]]) -> Self:
        return cls(rows=tuple(map(tuple, rows)), digest=json_digest(rows))

    def flat(self) -> list[str]:
        return [text for row in self.rows for text in row]


class PromptSet:
    """Later files win over earlier ones, and all of them over the built-in one."""

    def __init__(self, *files: PromptFile) -> None:
        self._files = [*reversed(files), built_in()]
        self._name = next(file.name for file in self._files if file.name)
        self._location = next(file.location for file in self._files if file.location)

    def called(self, class_name: str) -> str:
        names = (file.entry(class_name).name for file in self._files)
        return next(filter(None, names), clean(class_name.replace("_", " ").lower()))

    def description(self, class_name: str) -> str | None:
        """A class that is called by a built-in class's name borrows its description."""
        *own, shipped = self._files
        entries = [file.entry(class_name) for file in own]
        entries += [shipped.entry(self.called(class_name)), shipped.entry(class_name)]
        return next(filter(None, (entry.description for entry in entries)), None)

    def _row(self, class_name: str, kind: Kind) -> list[str]:
        name = self.called(class_name)
        if kind == "location":
            return [self._location.format(name=name, side=x, level=y) for x, y in QUADRANTS]
        if kind == "label":
            return [name]
        # Asking the name twice is the same as leaving the description out of the first pass.
        described = self.description(class_name) if kind == "description" else None
        return [described or self._name.format(name=name)]

    def texts(self, class_names: Sequence[str], kind: Kind) -> Texts:
        rows = [self._row(name, kind) for name in class_names]
        owners: dict[str, str] = {}
        for name, row in zip(class_names, rows, strict=True):
            if (other := owners.setdefault(row[0].casefold(), name)) != name:
                raise UserError(
                    f"The classes '{other}' and '{name}' have the same prompt, '{row[0]}'. Tell "
                    "them apart in a prompt file: `surg prompts` prints one."
                )
        return Texts.of(rows)

    def as_yaml(self, class_names: Sequence[str]) -> str:
        classes = {
            name: {"name": self.called(name), "description": self.description(name)}
            for name in class_names
        }
        content = {"name": self._name, "location": self._location, "classes": classes}
        return format_yaml(content, width=200)
