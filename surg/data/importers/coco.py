"""Imports COCO JSON as CVAT exports it: `annotations/instances_<subset>.json` and `images/`."""

import re
from pathlib import Path

from surg.data.checks.findings import BadFile, Findings, examples
from surg.data.names import clean_name
from surg.data.readers.classes import ClassList, check_class_count
from surg.data.readers.coco import CocoAnnotation, CocoDocument, CocoMask, CocoShape, read_coco
from surg.data.readers.files import MAX_TEXT_BYTES, FileLocator, FileTree, read_bytes
from surg.data.source import DataSource, Importer, Options, Sample
from surg.data.splits.grouping import infer_videos
from surg.data.splits.split_names import parse_split, source_folder_and_split, split_in_words
from surg.data.store.dataset import IGNORE


def _find_coco_files(tree: FileTree) -> list[Path]:
    if tree.root.is_file():
        return [tree.root] if tree.root.suffix.lower() == ".json" else []
    if named_as_usual := [path for path, _ in tree.find(r"instances[^/]*\.json")]:
        return named_as_usual
    json_files = [path for path, _ in tree.find(r"[^/]+\.json")]
    return [path for path in json_files if b'"categories"' in read_bytes(path, MAX_TEXT_BYTES)]


def _export_folder(path: Path) -> Path:
    """Return the top folder of the export that a COCO file belongs to."""
    in_subfolder = path.parent.name.lower() == "annotations" or parse_split(path.parent.name)
    return path.parents[1] if in_subfolder else path.parent


def recognises(tree: FileTree) -> bool:
    return bool(_find_coco_files(tree))


def read(tree: FileTree, options: Options, findings: Findings) -> list[DataSource]:
    paths = _find_coco_files(tree)
    if not paths:
        raise BadFile(tree.root, "holds no COCO file. Export as 'COCO 1.0', with the images.")
    exports: dict[Path, tuple[ClassList, list[Sample]]] = {}
    for path in paths:
        source_folder, _ = source_folder_and_split(tree, _export_folder(path))
        classes, samples = exports.setdefault(source_folder, (ClassList(), []))
        with findings.collecting():
            samples += _list_samples(tree, path, classes, options, findings)
    sources = []
    for source_folder, (classes, samples) in exports.items():
        needing_video = [sample for sample in samples if options.video_pattern or not sample.video]
        infer_videos(needing_video, options, findings)
        sources.append(DataSource.for_folder(source_folder, classes.names, samples))
    return sources


def _list_samples(
    tree: FileTree, path: Path, classes: ClassList, options: Options, findings: Findings
) -> list[Sample]:
    """Return the labelled frames of one COCO file, and add its categories to `classes`."""
    document = read_coco(path)
    categories = sorted(document.categories, key=lambda category: category.id)
    class_indices = {category.id: classes.add(clean_name(category.name)) for category in categories}
    check_class_count(path, classes.names)
    shapes_by_image = _group_shapes(path, document, class_indices, findings)

    export = _export_folder(path)
    subset = re.sub(r"(?i)^instances_?", "", path.stem)
    source_folder, folder_split = source_folder_and_split(tree, export)
    split = split_in_words(subset) or parse_split(path.parent.name) or folder_split
    images_folder = export / "images"
    search_folders = [images_folder / subset, images_folder, path.parent, export / subset, export]
    locator = FileLocator()
    samples = []
    for entry in document.images:
        candidates = (locator.find(folder, entry.file_name) for folder in search_folders)
        image = next(filter(None, candidates), None)
        shapes = shapes_by_image[entry.id]
        has_outline = any(shape.annotation.has_outline for shape in shapes)
        is_known_empty = options.keep_empty and not shapes
        if not (has_outline or is_known_empty):
            findings.frames_without_mask.append(str(image or entry.file_name))
            findings.note("COCO frames with no shapes count as unlabelled, unless --keep-empty.")
        elif image is None:
            findings.problem(
                path,
                f"its image {entry.file_name!r} is not in {images_folder}. Export with images.",
            )
        else:
            # Each subset numbers its frames from 0, so the name includes the subset's folder.
            relative_path = image.as_posix().removeprefix(f"{source_folder.as_posix()}/")
            sample = Sample(
                name=relative_path.removeprefix("images/"),
                video=entry.video_id or "",
                image=image,
                mask=CocoMask(path, entry, shapes),
                split=split,
            )
            samples.append(sample)
    return samples


def _group_shapes(
    path: Path, document: CocoDocument, class_indices: dict[int, int], findings: Findings
) -> dict[str, list[CocoShape]]:
    """Return each image's shapes in drawing order: bare boxes first, then outlines by z-order."""
    shapes: dict[str, list[CocoShape]] = {entry.id: [] for entry in document.images}
    if len(shapes) < len(document.images) or len(class_indices) < len(document.categories):
        raise BadFile(path, "gives one id to two images or categories. Export it again.")

    def drawing_order(annotation: CocoAnnotation) -> tuple[bool, int]:
        return annotation.has_outline, annotation.attributes.z_order

    box_ids = []
    for annotation in sorted(document.annotations, key=drawing_order):
        image_id, category_id = annotation.image_id, annotation.category_id
        if image_id not in shapes:
            findings.problem(
                path, f"annotation {annotation.id} is for image {image_id}, which is not listed."
            )
        elif category_id not in class_indices:
            findings.problem(
                path, f"annotation {annotation.id} has category {category_id}, which is not listed."
            )
        elif annotation.has_outline:
            shapes[image_id].append(CocoShape(annotation, class_indices[category_id]))
        else:
            shapes[image_id].append(CocoShape(annotation, IGNORE))
            box_ids.append(annotation.id)
    if box_ids:
        findings.note(
            f"These annotations in {path.name} have a box but no outline, so the pixels in their "
            f"boxes are ignored: {examples(box_ids)}."
        )
    return shapes


IMPORTER = Importer(name="coco", recognises=recognises, read=read, rank=3, public=False)
