"""Classes as users name them, and the classes.csv that says what their masks' values mean."""

import re
from collections.abc import Sequence
from pathlib import Path

from surg.data.findings import BadFile, Findings, examples
from surg.data.names import clean, word_key
from surg.data.readers.files import Locator
from surg.data.readers.masks import Colour, Legend, Value, plain, read_values
from surg.data.readers.tables import read_table, whole_number
from surg.data.source import BACKGROUND, Options, check_class_count
from surg.data.store.dataset import IGNORE

CLASS_COLUMNS = {
    "id": ("class id", "label id", "value", "pixel value", "index"),
    "name": ("class", "class name", "label", "label name"),
    "colour": ("color", "rgb", "hex"),
    "r": ("red",),
    "g": ("green",),
    "b": ("blue",),
}
BACKGROUND_NAMES = {BACKGROUND, "bg"}
IGNORE_NAMES = {"ignore", "ignored", "void"}
MASKS_TO_PEEK_AT = 20


class ClassList:
    """Names that differ only in case or spacing are one class."""

    def __init__(self) -> None:
        self.names = [BACKGROUND]
        self._places = dict.fromkeys(BACKGROUND_NAMES, 0) | dict.fromkeys(IGNORE_NAMES, IGNORE)

    def place(self, name: str) -> int:
        if word_key(name) not in self._places:
            self._places[word_key(name)] = len(self.names)
            self.names.append(name)
        return self._places[word_key(name)]


def find_classes(
    folders: Sequence[Path], masks: Sequence[Path], options: Options, findings: Findings
) -> tuple[list[str], Legend]:
    beside = (Locator()(folder, "classes.csv") for folder in folders)
    if path := options.classes or next(filter(None, beside), None):
        return read_classes(path, findings)
    seen: set[Value] = set()
    for mask in masks[:: max(1, len(masks) // MASKS_TO_PEEK_AT)]:
        seen.update(map(plain, read_values(mask, Legend({}))[1]))
    values = sorted(seen, key=lambda value: (isinstance(value, tuple), value))
    raise BadFile(
        folders[-1] / "classes.csv",
        "is missing. Write it with the header 'id,name' ('colour,name' for coloured masks) and a "
        "row per class, or name another file with --classes."
        + (f" Some of the masks hold: {examples(values, 20)}." if values else ""),
    )


def read_classes(path: Path, findings: Findings) -> tuple[list[str], Legend]:
    """The classes in id order, background first, and what each mask value means."""
    rows, errors = [], []
    for line, cells in read_table(path, CLASS_COLUMNS, ["name"], findings):
        try:
            rows.append((line, *_class_row(cells)))
        except ValueError as error:
            errors.append(BadFile(path, f"line {line}: {error}"))
    if all(isinstance(values[0], int) for _, _, values in rows):
        rows.sort(key=lambda row: row[2][0])

    named_background = any(word_key(name) in BACKGROUND_NAMES for _, name, _ in rows)
    class_list = ClassList()
    classes = class_list.names
    meanings: dict[Value, int] = {}
    for line, name, values in rows:
        is_zero = values[0] in (0, (0, 0, 0))
        if is_zero and not named_background and word_key(name) not in IGNORE_NAMES:
            findings.note(f"Value 0, '{name}' in {path.name}, is taken as the background.")
            name = BACKGROUND
        place = class_list.place(name)
        for value in values:
            if meanings.setdefault(value, place) != place:
                errors.append(BadFile(path, f"line {line}: {value} already names another class."))
    if errors:
        raise ExceptionGroup("bad classes", errors)
    if len(classes) == 1:
        raise BadFile(path, "names no class besides the background. Add a row per class.")
    check_class_count(path, classes)
    defaults: dict[Value, int] = {0: 0, 255: IGNORE}
    # A row's first value is how masks spell it. A colour beside an id may be just for display.
    for _, _, values in rows:
        defaults.pop(plain(values[0]), None)
    mend = f"Add them to {path.name}; the name 'ignore' leaves a value out of loss and score."
    return classes, Legend(defaults | meanings, mend)


def _class_row(cells: dict[str, str]) -> tuple[str, list[Value]]:
    values: list[Value] = []
    if cells.get("id"):
        if (number := whole_number(cells["id"])) is None or number > 65535:
            raise ValueError(f"the id {cells['id']!r} is not a whole number from 0 to 65535.")
        values.append(number)
    if colour := cells.get("colour") or " ".join(cells.get(part, "") for part in "rgb").strip():
        values.append(_colour(colour))
    if not values:
        raise ValueError("there is neither an 'id' nor a 'colour'. Give the class one.")
    if not (name := clean(cells["name"])):
        raise ValueError("the name is empty. Give the class one.")
    return name, values


def _colour(text: str) -> Colour:
    if match := re.fullmatch(r"#?([0-9a-fA-F]{6})", text):
        parts = list(bytes.fromhex(match[1]))
    else:
        parts = [int(part) for part in re.findall(r"[0-9]{1,9}", text)]
    if len(parts) != 3 or max(parts) > 255:
        raise ValueError(f"the colour {text!r} is neither like '#00ff7f' nor like '0 255 127'.")
    return parts[0], parts[1], parts[2]
