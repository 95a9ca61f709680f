"""What the formats for users' own data share: classes.csv, split names, and telling the videos."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

from surg.data.dataset import IGNORE
from surg.data.files import Locator, Tree
from surg.data.findings import BadFile, Findings, count, examples
from surg.data.masks import Colour, Legend, Value, plain, read_values
from surg.data.names import clean, word_key
from surg.data.source import BACKGROUND, MOST_CLASSES, Options, Sample, Source
from surg.data.tables import read_table, whole_number
from surg.errors import UserError

SPLIT_SPELLINGS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "holdout"), "test"),
}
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


def split_named(text: str) -> str | None:
    return SPLIT_SPELLINGS.get(word_key(text).removesuffix("set"))


def split_among(words: Iterable[str]) -> str | None:
    return next(filter(None, map(split_named, words)), None)


def split_in(name: str) -> str | None:
    """The split among the words of a name, such as `instances_Train` or `val2017`."""
    return split_among(re.findall(r"[A-Za-z]+", name))


def mark_splits(trees: Sequence[Tree]) -> None:
    """`train/ test/` and `train.csv test.csv` state splits. A lone `test` may be just a name."""
    splits = [
        split_named(path.name)
        if path.is_dir()
        else split_in(path.stem) or split_named(path.parent.name)
        for path in (tree.root for tree in trees)
    ]
    if len(set(splits) - {None}) > 1:
        for tree, split in zip(trees, splits, strict=True):
            tree.split = split


def study_of(tree: Tree, folder: Path) -> tuple[Path, str | None]:
    """The source that a folder belongs to, and the split that it stands for, if any."""
    if (split := split_named(folder.name)) and (tree.split or tree.root in folder.parents):
        return folder.parent, split
    return folder, tree.split


class ClassList:
    """Classes as users name them. Names that differ only in case or spacing are one class."""

    def __init__(self) -> None:
        self.names = [BACKGROUND]
        self._places = dict.fromkeys(BACKGROUND_NAMES, 0) | dict.fromkeys(IGNORE_NAMES, IGNORE)

    def place(self, name: str) -> int:
        if word_key(name) not in self._places:
            self._places[word_key(name)] = len(self.names)
            self.names.append(name)
        return self._places[word_key(name)]


def own_source(folder: Path, classes: Sequence[str], samples: list[Sample]) -> Source:
    return Source(name=clean(folder.name), classes=classes, samples=samples, folder=folder)


def check_class_count(path: Path | str, classes: Sequence[str]) -> None:
    if len(classes) > MOST_CLASSES:
        raise BadFile(
            path,
            f"has {len(classes) - 1:,} classes, and the limit is {MOST_CLASSES - 1} besides "
            "background. Give related classes one name.",
        )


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


def tell_videos(samples: Sequence[Sample], options: Options, findings: Findings) -> None:
    """Fill in each sample's video from its name, for formats that do not state one."""
    if not samples:
        return
    if options.video_pattern:
        _match_videos(samples, options.video_pattern, findings)
        return
    paths = [PurePosixPath(sample.name) for sample in samples]
    folders = ["/".join(p for p in path.parent.parts if not split_named(p)) for path in paths]
    in_folders = len(set(folders)) > 1
    videos = folders if in_folders else [_without_frame_number(path.stem) for path in paths]
    all_alike = len(set(videos)) == 1 and not re.search(r"\d", videos[0])
    # With a video for each frame, a name such as `op12_0450_v` still holds the frame's number.
    plainly_named = in_folders or all(re.fullmatch(r"\D*\d+", video) for video in videos)
    if all_alike or (len(set(videos)) == len(videos) > 2 and not plainly_named):
        # Splitting such frames at random would put near copies in training and validation.
        videos = [sample.split or "video" for sample in samples]
        how = "The file names do not tell the videos, so the frames are kept together."
    else:
        videos = [video or "video" for video in videos]
        how = (
            f"Told {count(len(set(videos)), 'video')} from the names of "
            f"{'folders' if in_folders else 'files'}: {samples[0].name} is in '{videos[0]}'."
        )
    findings.note(f"{how} If that is wrong, give --video-pattern; '(.*)' suits unrelated stills.")
    for sample, video in zip(samples, videos, strict=True):
        sample.video = video


def _without_frame_number(stem: str) -> str:
    if match := re.fullmatch(r"(?i)(.*?)[ _.-]*frame[ _.-]*\d+[ _.-]*(.*)", stem):
        # The video may follow the number, as in `frame0450_op12`.
        before, after = match.groups()
        follows = re.search(r"\d", after) and not re.search(r"\d", before)
        return f"{before}_{after}".lstrip("_") if follows else before
    return re.sub(r"(?i)[ _.(-]*(?:img|image)?[ _.-]*\d+\D*$", "", stem)


def _match_videos(samples: Sequence[Sample], text: str, findings: Findings) -> None:
    try:
        pattern = re.compile(text)
    except re.error as error:
        raise UserError(f"--video-pattern {text!r} is no regular expression: {error}.") from error
    for sample in samples:
        match = pattern.search(sample.name)
        sample.video = (match[min(1, pattern.groups)] or "") if match else ""
        if not sample.video:
            findings.problem(sample.image, f"--video-pattern finds no video in '{sample.name}'.")
