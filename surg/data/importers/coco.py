"""COCO JSON, as CVAT exports it: `annotations/instances_<subset>.json` beside `images/`."""

import re
from pathlib import Path

from surg.data.findings import BadFile, Findings, examples
from surg.data.names import clean
from surg.data.readers.classes import ClassList, check_class_count
from surg.data.readers.coco import Annotation, CocoMask, CocoShape, Document, read_document
from surg.data.readers.files import MAX_TEXT_BYTES, FileLocator, Tree, read_bytes
from surg.data.source import DataSource, Importer, Options, Sample
from surg.data.splits.grouping import tell_videos
from surg.data.splits.stated import own_source, split_in, split_named, study_of
from surg.data.store.dataset import IGNORE


def _documents(tree: Tree) -> list[Path]:
    if tree.root.is_file():
        return [tree.root] if tree.root.suffix.lower() == ".json" else []
    return [path for path, _ in tree.find(r"instances[^/]*\.json")] or [
        path
        for path, _ in tree.find(r"[^/]+\.json")
        if b'"categories"' in read_bytes(path, MAX_TEXT_BYTES)
    ]


def _export_folder(path: Path) -> Path:
    inner = path.parent.name.lower() == "annotations" or split_named(path.parent.name)
    return path.parents[1] if inner else path.parent


def read(tree: Tree, options: Options, findings: Findings) -> list[DataSource]:
    if not (paths := _documents(tree)):
        raise BadFile(tree.root, "holds no COCO file. Export as 'COCO 1.0', with the images.")
    exports: dict[Path, tuple[ClassList, list[Sample]]] = {}
    for path in paths:
        study, _ = study_of(tree, _export_folder(path))
        classes, samples = exports.setdefault(study, (ClassList(), []))
        with findings.collecting():
            samples += _samples(tree, path, classes, options, findings)
    for _, samples in exports.values():
        unknown = [sample for sample in samples if options.video_pattern or not sample.video]
        tell_videos(unknown, options, findings)
    return [own_source(folder, each.names, samples) for folder, (each, samples) in exports.items()]


def _samples(
    tree: Tree, path: Path, classes: ClassList, options: Options, findings: Findings
) -> list[Sample]:
    document = read_document(path)
    categories = sorted(document.categories, key=lambda category: category.id)
    places = {category.id: classes.add(clean(category.name)) for category in categories}
    check_class_count(path, classes.names)
    shapes = _shapes(path, document, places, findings)
    folder, locator = _export_folder(path), FileLocator()
    subset = re.sub(r"(?i)^instances_?", "", path.stem)
    study, split = study_of(tree, folder)
    split = split_in(subset) or split_named(path.parent.name) or split
    homes = [folder / "images" / subset, folder / "images", path.parent, folder / subset, folder]
    samples = []
    for entry in document.images:
        image = next(filter(None, (locator.find(home, entry.file_name) for home in homes)), None)
        drawn = shapes[entry.id]
        outlined = any(shape.annotation.is_outlined for shape in drawn)
        if not outlined and (drawn or not options.keep_empty):
            findings.frames_without_mask.append(str(image or entry.file_name))
            findings.note("COCO frames with no shapes count as unlabelled, unless --keep-empty.")
        elif image is None:
            findings.problem(
                path, f"its image {entry.file_name!r} is not in {homes[1]}. Export with images."
            )
        else:
            # Each subset numbers its frames anew, so the name includes the subset's folder.
            name = image.as_posix().removeprefix(f"{study.as_posix()}/").removeprefix("images/")
            sample = Sample(
                name=name,
                video=entry.video_id or "",
                image=image,
                mask=CocoMask(path, entry, drawn),
                split=split,
            )
            samples.append(sample)
    return samples


def _shapes(
    path: Path, document: Document, places: dict[int, int], findings: Findings
) -> dict[str, list[CocoShape]]:
    """Each image's shapes, from the bottom up."""
    shapes: dict[str, list[CocoShape]] = {entry.id: [] for entry in document.images}
    if len(shapes) < len(document.images) or len(places) < len(document.categories):
        raise BadFile(path, "gives one id to two images or categories. Export it again.")
    boxes: list[Annotation] = []
    for each in sorted(document.annotations, key=lambda a: (a.is_outlined, a.attributes.z_order)):
        if each.image_id not in shapes:
            findings.problem(
                path, f"annotation {each.id} is for image {each.image_id}, not listed."
            )
        elif each.category_id not in places:
            findings.problem(
                path, f"annotation {each.id} has category {each.category_id}, which is not listed."
            )
        elif each.is_outlined:
            shapes[each.image_id].append(CocoShape(each, places[each.category_id]))
        else:
            shapes[each.image_id].append(CocoShape(each, IGNORE))
            boxes.append(each)
    if boxes:
        findings.note(
            f"These annotations in {path.name} have a box but no outline, so the pixels in their "
            f"boxes are ignored: {examples(box.id for box in boxes)}."
        )
    return shapes


IMPORTER = Importer(
    name="coco", recognises=lambda tree: bool(_documents(tree)), read=read, rank=3, public=False
)
