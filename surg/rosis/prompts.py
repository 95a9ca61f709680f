"""The prompts of each class: built-in wording, which prompt files and settings can override."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict
from tokenizers import Tokenizer

from surg.data.importers._endovis import TYPES
from surg.data.names import clean_name, name_key
from surg.digests import json_digest
from surg.engine.validation import validate
from surg.engine.yaml_files import format_yaml, read_yaml
from surg.errors import UserError, suggest
from surg.rosis.model.combine import QUADRANTS
from surg.rosis.model.text import PromptError, tokenise
from surg.settings import Settings

BUILT_IN_FILE = Path(__file__).with_name("prompts.yaml")

# `label` is the bare class name. Only TP-SIS trains on it by default.
PromptKind = Literal["label", "name", "description", "location"]


def _validate_text(text: str) -> str:
    if not any(character.isalnum() for character in text):
        raise ValueError("it is empty. Write the text, or remove the line.")
    return clean_name(text)


def _template_validator(*fields: str) -> AfterValidator:
    """Return a validator for a format string that has exactly these fields."""
    placeholders = ["{" + field + "}" for field in fields]

    def check(template: str) -> str:
        found = re.findall(r"\{[^{}]*\}|[{}]", template)  # placeholders and stray braces
        if set(found) != set(placeholders):
            expected = " and ".join(placeholders)
            raise ValueError(f"'{template}' must hold {expected}, and no other braces.")
        return clean_name(template)

    return AfterValidator(check)


NonEmptyText = Annotated[str, AfterValidator(_validate_text)]
NameTemplate = Annotated[str, _template_validator("name")]
LocationTemplate = Annotated[str, _template_validator("name", "side", "level")]
# Absolute, since workers run in other folders.
AbsolutePath = Annotated[str, AfterValidator(lambda name: str(Path(name).expanduser().absolute()))]


class PromptSettings(Settings):
    file: AbsolutePath | None = None
    """A YAML file of templates, names and descriptions; `surg prompts` prints one."""
    name: NameTemplate | None = None
    """The template of name prompts, such as `The {name}`. It overrides the file's."""
    location: LocationTemplate | None = None
    """The same for location prompts, such as `The {name} on the {side} {level}`."""


class ClassWording(Settings):
    """A class's entry in a prompt file."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    name: NonEmptyText | None = None
    description: NonEmptyText | None = None


def _expand_bare_description(entry: object) -> object:
    """Read `hook: A thin wire` as `hook: {description: A thin wire}`."""
    return entry if isinstance(entry, dict | ClassWording) else {"description": entry}


class PromptFile(Settings):
    """The content of a prompt file. It may leave anything out."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    name: NameTemplate | None = None
    location: LocationTemplate | None = None
    classes: Annotated[
        dict[str, Annotated[ClassWording, BeforeValidator(_expand_bare_description)]],
        BeforeValidator(lambda classes: {} if classes is None else classes),
    ] = {}  # noqa: RUF012 (pydantic copies it)

    def check_classes(self, known: Sequence[str], path: str) -> None:
        """Raise UserError if the file names a class twice, or one that is not in `known`."""
        known_keys = {name_key(name) for name in known}
        seen_keys = set()
        for name in self.classes:
            key = name_key(name)
            if key not in known_keys:
                raise UserError(f"{path}: the data has no class '{name}'. {suggest(name, known)}")
            if key in seen_keys:
                raise UserError(f"{path}: the class '{name}' appears twice. Remove one.")
            seen_keys.add(key)

    def entry(self, class_name: str) -> ClassWording:
        """Return a class's entry, ignoring case and hyphens, or an empty one."""
        for name, wording in self.classes.items():
            if name_key(name) == name_key(class_name):
                return wording
        return ClassWording()


@cache
def built_in_prompts() -> PromptFile:
    return PromptFile.model_validate(read_yaml(BUILT_IN_FILE))


def default_prompts(*class_lists: Sequence[str]) -> PromptFile:
    """Return the wording that depends on the datasets, each of which is given by its classes.

    Papers call EndoVis2017's `Other` the ultrasound probe, which is EndoVis2018's name for it. The
    first dataset that has an `Other` decides whether that applies.
    """
    first_with_other = next((names for names in class_lists if "other" in map(name_key, names)), ())
    if tuple(first_with_other) == TYPES[2017]:
        return PromptFile(classes={"other": ClassWording(name="ultrasound probe")})
    return PromptFile()


class ClassPrompts(Settings):
    """The prompts of one kind. Each class's row has one text, or one for each quadrant.

    This is not an `ExternalInput`: those must not change during a sweep, and trials vary prompts.
    """

    digest: str
    rows: tuple[tuple[str, ...], ...]

    @classmethod
    def from_rows(cls, rows: Sequence[Sequence[str]]) -> Self:
        return cls(rows=tuple(map(tuple, rows)), digest=json_digest(rows))

    def flat(self) -> list[str]:
        """Return all the texts, class by class."""
        return [text for row in self.rows for text in row]


class PromptSet:
    """Several prompt files, merged. Later ones override earlier ones, and the built-in file."""

    def __init__(self, *files: PromptFile) -> None:
        self._files = [*reversed(files), built_in_prompts()]  # highest priority first
        self._name_template = next(file.name for file in self._files if file.name)
        self._location_template = next(file.location for file in self._files if file.location)

    def prompt_name(self, class_name: str) -> str:
        """Return the name that prompts use for a class."""
        for file in self._files:
            if name := file.entry(class_name).name:
                return name
        return clean_name(class_name.replace("_", " ").lower())

    def description(self, class_name: str) -> str | None:
        """Return a class's description. One renamed to a built-in class gets that class's."""
        *overrides, built_in = self._files
        entries = [file.entry(class_name) for file in overrides]
        entries += [built_in.entry(self.prompt_name(class_name)), built_in.entry(class_name)]
        return next((entry.description for entry in entries if entry.description), None)

    def class_prompts(self, class_names: Sequence[str], kind: PromptKind) -> ClassPrompts:
        """Return the classes' prompts of one kind. Raise UserError if two have the same prompt."""
        rows = [self._texts(name, kind) for name in class_names]
        class_by_prompt: dict[str, str] = {}
        for name, row in zip(class_names, rows, strict=True):
            first_name = class_by_prompt.setdefault(row[0].casefold(), name)
            if first_name != name:
                raise UserError(
                    f"The classes '{first_name}' and '{name}' have the same prompt, '{row[0]}'. "
                    "Tell them apart in a prompt file: `surg prompts` prints one."
                )
        return ClassPrompts.from_rows(rows)

    def first_pass_prompts(
        self, class_names: Sequence[str], kinds: Sequence[PromptKind]
    ) -> list[tuple[str, ...]]:
        """Return a row per class, with its text of each kind."""
        by_kind = [self.class_prompts(class_names, kind).flat() for kind in kinds]
        return list(zip(*by_kind, strict=True))

    def as_yaml(self, class_names: Sequence[str]) -> str:
        """Return the text of a prompt file with the merged wording of these classes."""
        classes = {
            name: {"name": self.prompt_name(name), "description": self.description(name)}
            for name in class_names
        }
        templates = {"name": self._name_template, "location": self._location_template}
        return format_yaml({**templates, "classes": classes}, width=200)

    def _texts(self, class_name: str, kind: PromptKind) -> list[str]:
        name = self.prompt_name(class_name)
        if kind == "label":
            return [name]
        if kind == "location":
            template = self._location_template
            return [template.format(name=name, side=side, level=level) for side, level in QUADRANTS]
        if kind == "description" and (description := self.description(class_name)):
            return [description]
        # A missing description repeats the name prompt, which leaves the first pass's mean as is.
        return [self._name_template.format(name=name)]


def read_prompt_set(
    sections: Sequence[PromptSettings], class_lists: Sequence[Sequence[str]]
) -> PromptSet:
    """Merge the files and templates of some recipe sections. Later sections override earlier ones.

    `class_lists` holds each dataset's classes, which are all that a file may name.
    """
    known_classes = [name for names in class_lists for name in names]
    files = [default_prompts(*class_lists)]
    for section in sections:
        if section.file:
            file = validate(PromptFile, read_yaml(Path(section.file)), f"{section.file}: ")
            file.check_classes(known_classes, section.file)
            files.append(file)
        files.append(PromptFile(name=section.name, location=section.location))
    return PromptSet(*files)


def check_prompts_readable(
    prompts: ClassPrompts,
    class_names: Sequence[str],
    kind: PromptKind,
    tokenizer: Tokenizer,
    sections: Sequence[PromptSettings],
) -> None:
    """Raise UserError if a prompt cannot be tokenised. The message names the sections' files."""
    files = [section.file for section in sections if section.file]
    where = " or ".join(files) or "a prompt file; `surg prompts` prints one"
    for name, row in zip(class_names, prompts.rows, strict=True):
        try:
            for text in row:
                tokenise(tokenizer, text)
        except PromptError as error:
            raise UserError(f"The {kind} of '{name}' (set it in {where}): {error}") from error


def default_prompts_yaml(classes: Sequence[str]) -> str:
    """Return a prompt file with the default wording for a dataset's classes, for users to edit."""
    instruments = classes[1:]  # class 0 is the background
    return PromptSet(default_prompts(classes)).as_yaml(instruments)
