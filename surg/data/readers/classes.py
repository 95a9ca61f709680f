"""Reads classes.csv, which names a user's classes and gives their values in the masks."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from surg.data.checks.findings import BadFile, Findings, examples
from surg.data.checks.mask_values import Colour, Legend, MaskValue, collapse_grey
from surg.data.names import clean_name, name_key
from surg.data.readers.files import FileLocator
from surg.data.readers.masks import read_values
from surg.data.readers.tables import parse_whole_number, read_table
from surg.data.store.dataset import IGNORE

BACKGROUND = "background"
MAX_CLASSES = 255  # with background; ids are bytes, and 255 means ignore
COLUMN_HEADINGS = {
    "id": ("class id", "label id", "value", "pixel value", "index"),
    "name": ("class", "class name", "label", "label name"),
    "colour": ("color", "rgb", "hex"),
    "r": ("red",),
    "g": ("green",),
    "b": ("blue",),
}
BACKGROUND_NAMES = {BACKGROUND, "bg"}
IGNORE_NAMES = {"ignore", "ignored", "void"}
MASKS_TO_SAMPLE = 20


class ClassList:
    """A growing list of class names. Names that differ only in case or spacing are one class."""

    def __init__(self) -> None:
        self.names = [BACKGROUND]
        self._indices = dict.fromkeys(BACKGROUND_NAMES, 0) | dict.fromkeys(IGNORE_NAMES, IGNORE)

    def add(self, name: str) -> int:
        """Add a class unless it is already listed, and return its index."""
        key = name_key(name)
        if key not in self._indices:
            self._indices[key] = len(self.names)
            self.names.append(name)
        return self._indices[key]


class _ClassRow(NamedTuple):
    line: int
    name: str
    values: list[MaskValue]  # the id, the colour, or both in that order


def check_class_count(path: Path | str, classes: Sequence[str]) -> None:
    if len(classes) > MAX_CLASSES:
        raise BadFile(
            path,
            f"has {len(classes) - 1:,} classes, and the limit is {MAX_CLASSES - 1} besides "
            "background. Give related classes one name.",
        )


def find_classes_file(folders: Sequence[Path], masks: Sequence[Path]) -> Path:
    """Return the classes.csv of the first folder that has one.

    Raises:
        BadFile: There is none. The message lists the values in some of the masks.
    """
    for folder in folders:
        if path := FileLocator().find(folder, "classes.csv"):
            return path
    seen: set[MaskValue] = set()
    for mask in masks[:: max(1, len(masks) // MASKS_TO_SAMPLE)]:
        _, mask_values, _ = read_values(mask, Legend({}))
        seen.update(map(collapse_grey, mask_values))
    values = sorted(seen, key=lambda value: (isinstance(value, tuple), value))
    hint = f" Some of the masks hold: {examples(values, 20)}." if values else ""
    raise BadFile(
        folders[-1] / "classes.csv",
        "is missing. Write it with the header 'id,name' ('colour,name' for coloured masks) and a "
        f"row per class, or name another file with --classes.{hint}",
    )


def read_classes(path: Path, findings: Findings) -> tuple[list[str], Legend]:
    """Return the class names in id order, background first, and the legend of the masks."""
    rows, errors = [], []
    for line, cells in read_table(path, COLUMN_HEADINGS, ["name"], findings):
        try:
            rows.append(_parse_row(line, cells))
        except ValueError as error:
            errors.append(BadFile(path, f"line {line}: {error}"))
    if all(isinstance(row.values[0], int) for row in rows):
        rows.sort(key=lambda row: row.values[0])

    names_background = any(name_key(row.name) in BACKGROUND_NAMES for row in rows)
    classes = ClassList()
    indices: dict[MaskValue, int] = {}
    for line, name, values in rows:
        is_zero = values[0] in (0, (0, 0, 0))
        if is_zero and not names_background and name_key(name) not in IGNORE_NAMES:
            findings.note(f"Value 0, '{name}' in {path.name}, is taken as the background.")
            name = BACKGROUND
        index = classes.add(name)
        for value in values:
            if indices.setdefault(value, index) != index:
                errors.append(BadFile(path, f"line {line}: {value} already names another class."))
    if errors:
        raise ExceptionGroup("bad classes", errors)
    if len(classes.names) == 1:
        raise BadFile(path, "names no class besides the background. Add a row per class.")
    check_class_count(path, classes.names)

    defaults: dict[MaskValue, int] = {0: 0, 255: IGNORE}
    # Only a row's first value overrides a default: a colour beside an id may be just for display.
    for row in rows:
        defaults.pop(collapse_grey(row.values[0]), None)
    advice = f"Add them to {path.name}; the name 'ignore' leaves a value out of loss and score."
    return classes.names, Legend(defaults | indices, advice)


def _parse_row(line: int, cells: dict[str, str]) -> _ClassRow:
    values: list[MaskValue] = []
    if cells.get("id"):
        number = parse_whole_number(cells["id"])
        if number is None or number > 65535:
            raise ValueError(f"the id {cells['id']!r} is not a whole number from 0 to 65535.")
        values.append(number)
    channels = " ".join(cells.get(channel, "") for channel in "rgb").strip()
    if colour := cells.get("colour") or channels:
        values.append(_parse_colour(colour))
    if not values:
        raise ValueError("there is neither an 'id' nor a 'colour'. Give the class one.")
    name = clean_name(cells["name"])
    if not name:
        raise ValueError("the name is empty. Give the class one.")
    return _ClassRow(line, name, values)


def _parse_colour(text: str) -> Colour:
    if match := re.fullmatch(r"#?([0-9a-fA-F]{6})", text):
        channels = list(bytes.fromhex(match[1]))
    else:
        channels = [int(digits) for digits in re.findall(r"[0-9]{1,9}", text)]
    if len(channels) != 3 or max(channels) > 255:
        raise ValueError(f"the colour {text!r} is neither like '#00ff7f' nor like '0 255 127'.")
    return channels[0], channels[1], channels[2]
