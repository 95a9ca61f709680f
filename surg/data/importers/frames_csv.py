"""Imports a table of frames, `image,mask,video,split`, with `classes.csv` beside it."""

from pathlib import Path
from typing import NamedTuple

from surg.data.checks.findings import BadFile, Findings
from surg.data.readers.classes import find_classes_file, read_classes
from surg.data.readers.files import FileLocator, FileTree
from surg.data.readers.masks import MaskFile
from surg.data.readers.tables import TableRow, read_table
from surg.data.source import DataSource, Importer, Options, Sample
from surg.data.splits.grouping import infer_videos, unify_spellings
from surg.data.splits.split_names import parse_split, source_folder_and_split

COLUMN_HEADINGS = {
    "image": ("images", "image path", "image file", "img", "frame path", "file name"),
    "mask": ("masks", "mask path", "mask file", "label", "label path", "annotation"),
    "video": ("videos", "video id", "video name", "sequence", "case", "case id"),
    "split": ("splits", "set", "subset", "partition"),
}
EMPTY_CELLS = {"", "-", "na", "n/a", "#n/a", "nan", "null", "none"}


class _ListedFrame(NamedTuple):
    image: Path
    mask: Path
    video: str
    split: str | None


def _find_table(tree: FileTree) -> Path | None:
    return FileLocator().find(tree.root, "frames.csv") if tree.root.is_dir() else tree.root


def recognises(tree: FileTree) -> bool:
    table = _find_table(tree)
    return table is not None and table.suffix.lower() in (".csv", ".tsv", ".txt")


def read(tree: FileTree, options: Options, findings: Findings) -> list[DataSource]:
    table = _find_table(tree)
    if table is None:
        raise BadFile(tree.root, "holds no frames.csv. Name the table itself.")
    rows = read_table(table, COLUMN_HEADINGS, ["image", "mask"], findings)
    frames = _parse_rows(table, rows, findings)

    source_folder, table_split = source_folder_and_split(tree, table.parent)
    masks = [frame.mask for frame in frames]
    classes_file = options.classes or find_classes_file([table.parent, source_folder], masks)
    classes, legend = read_classes(classes_file, findings)
    videos = unify_spellings([frame.video for frame in frames])
    samples = [
        Sample(
            name=frame.image.as_posix().removeprefix(f"{source_folder.as_posix()}/"),
            video=video,
            image=frame.image,
            mask=MaskFile(frame.mask, legend),
            split=frame.split or table_split,
        )
        for frame, video in zip(frames, videos, strict=True)
    ]
    has_video_column = any("video" in cells for _, cells in rows)
    if options.video_pattern or not has_video_column:
        infer_videos(samples, options, findings)
    return [DataSource.for_folder(source_folder, classes, samples)]


def _parse_rows(table: Path, rows: list[TableRow], findings: Findings) -> list[_ListedFrame]:
    """Return the frames that have an image and a mask, and record the mistakes in each row."""
    locator = FileLocator()
    frames = []
    for line, raw_cells in rows:
        cells = {
            key: "" if cell.lower() in EMPTY_CELLS else cell for key, cell in raw_cells.items()
        }
        image = locator.find(table.parent, cells["image"])
        mask = locator.find(table.parent, cells["mask"])
        split = parse_split(cells.get("split", ""))
        problems = []
        if image is None:
            problems.append(f"no image is at {cells['image']!r}. Paths start from {table.parent}.")
        if cells.get("split") and not split:
            problems.append(f"the split {cells['split']!r} is not train, val or test.")
        if mask and cells.get("video") == "":
            problems.append("the video is empty. Name the video that the frame comes from.")
        for problem in problems:
            findings.problem(table, f"line {line}: {problem}")
        if image and mask:
            frames.append(_ListedFrame(image, mask, cells.get("video", ""), split))
        elif image:
            findings.frames_without_mask.append(str(image))
    return frames


IMPORTER = Importer(name="csv", recognises=recognises, read=read, rank=0, public=False)
