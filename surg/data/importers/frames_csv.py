"""A table of frames: `image,mask,video,split`, with `classes.csv` beside it."""

from pathlib import Path

from surg.data.findings import BadFile, Findings
from surg.data.readers.classes import find_classes_file, read_classes
from surg.data.readers.files import FileLocator, Tree
from surg.data.readers.masks import MaskFile
from surg.data.readers.tables import read_table
from surg.data.source import DataSource, Importer, Options, Sample
from surg.data.splits.grouping import one_spelling, tell_videos
from surg.data.splits.stated import own_source, split_named, study_of

COLUMNS = {
    "image": ("images", "image path", "image file", "img", "frame path", "file name"),
    "mask": ("masks", "mask path", "mask file", "label", "label path", "annotation"),
    "video": ("videos", "video id", "video name", "sequence", "case", "case id"),
    "split": ("splits", "set", "subset", "partition"),
}
NO_VALUE = {"", "-", "na", "n/a", "#n/a", "nan", "null", "none"}


def _table(tree: Tree) -> Path | None:
    return FileLocator().find(tree.root, "frames.csv") if tree.root.is_dir() else tree.root


def recognises(tree: Tree) -> bool:
    table = _table(tree)
    return table is not None and table.suffix.lower() in (".csv", ".tsv", ".txt")


def read(tree: Tree, options: Options, findings: Findings) -> list[DataSource]:
    if (table := _table(tree)) is None:
        raise BadFile(tree.root, "holds no frames.csv. Name the table itself.")
    folder, locator = table.parent, FileLocator()
    rows = read_table(table, COLUMNS, ["image", "mask"], findings)
    found = []
    for line, cells in rows:
        cells = {name: "" if cell.lower() in NO_VALUE else cell for name, cell in cells.items()}
        image, mask = locator.find(folder, cells["image"]), locator.find(folder, cells["mask"])
        split = split_named(cells.get("split", ""))
        problems = []
        if image is None:
            problems.append(f"no image is at {cells['image']!r}. Paths start from {folder}.")
        if cells.get("split") and not split:
            problems.append(f"the split {cells['split']!r} is none of train, val and test.")
        if mask and cells.get("video") == "":
            problems.append("the video is empty. Name the video that the frame comes from.")
        for problem in problems:
            findings.problem(table, f"line {line}: {problem}")
        if image and mask:
            found.append((image, mask, cells.get("video", ""), split))
        elif image:
            findings.frames_without_mask.append(str(image))

    study, table_split = study_of(tree, folder)
    masks = [mask for _, mask, _, _ in found]
    classes_file = options.classes or find_classes_file([folder, study], masks)
    classes, legend = read_classes(classes_file, findings)
    videos = one_spelling([video for _, _, video, _ in found])
    samples = [
        Sample(
            name=image.as_posix().removeprefix(f"{study.as_posix()}/"),
            video=video,
            image=image,
            mask=MaskFile(mask, legend),
            split=split or table_split,
        )
        for (image, mask, _, split), video in zip(found, videos, strict=True)
    ]
    if options.video_pattern or (rows and "video" not in rows[0][1]):
        tell_videos(samples, options, findings)
    return [own_source(study, classes, samples)]


IMPORTER = Importer(name="csv", recognises=recognises, read=read, rank=0, public=False)
