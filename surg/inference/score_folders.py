"""Scores a folder of label maps against another, whatever tool made them."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from surg.cores import usable_cores
from surg.data.checks.findings import BadFile, Findings, counted, examples
from surg.data.checks.mask_values import Legend
from surg.data.names import fold_case
from surg.data.readers.classes import read_classes
from surg.data.readers.files import IMAGE_SUFFIX, FileTree
from surg.data.readers.masks import MaskFile
from surg.data.readers.pictures import format_size
from surg.data.store.dataset import IGNORE
from surg.data.store.run_length import RunLengthMask
from surg.errors import UserError
from surg.metrics.accumulator import run_length_confusion
from surg.metrics.confusion import Counts, pooled_metrics
from surg.metrics.frame_iou import ScoringRules, frame_metrics, frame_terms, overlaps
from surg.metrics.surface_distance import DEFAULT_TOLERANCE, frame_nsd, nsd_metrics
from surg.progress import ReportProgress, ignore_progress

MAX_PROBLEMS_SHOWN = 10
MAX_THREADS = 32
IDENTITY_LEGEND = Legend(
    {value: value for value in range(IGNORE + 1)},
    "Say what the values mean with --classes, a table of 'id,name' or 'colour,name'.",
)


def score_folders(
    truth: Path,
    predicted: Path,
    *,
    classes: Path | None = None,
    rules: ScoringRules = "isinet",
    only_predicted: bool = False,
    tolerance: float = DEFAULT_TOLERANCE,
    report: ReportProgress = ignore_progress,
) -> dict[str, Any]:
    """Return the per-frame and pooled metrics of the predicted label maps.

    Files are matched by their path within the folder, without the extension. `tolerance` is
    that of the normalised surface distance, in pixels.
    """
    if not tolerance >= 0:
        raise UserError(f"--tolerance must be a number of pixels, 0 or more, not {tolerance}.")
    names, legend = _read_classes(classes) if classes else (None, IDENTITY_LEGEND)
    pairs = _pair_files(truth, predicted, only_predicted)
    class_count = len(names) if names else IGNORE

    def compare(pair: tuple[Path, Path]) -> tuple[Counts, dict[int, float]] | BadFile:
        try:
            true_runs, predicted_runs = _read_pair(*pair, legend)
            confusion = _confusion(true_runs, predicted_runs, pair[1], class_count)
        except BadFile as problem:
            return problem
        return confusion, frame_nsd(true_runs.to_array(), predicted_runs.to_array(), tolerance)

    pooled = np.zeros((class_count, class_count), np.int64)
    frame_overlaps = []
    surface_scores = []
    problems = []
    with ThreadPoolExecutor(min(usable_cores(), MAX_THREADS)) as pool:
        for done, result in enumerate(pool.map(compare, pairs), 1):
            if isinstance(result, BadFile):
                problems.append(str(result))
            else:
                confusion, nsd_by_class = result
                pooled += confusion
                frame_overlaps.append(overlaps(confusion))
                surface_scores.append(nsd_by_class)
            report("score", done, len(pairs))
    _raise_if_any(problems)
    if not pooled[1:].any():
        raise UserError(
            f"No label map in {truth} shows an instrument: they hold only 0 (background) and "
            f"{IGNORE} (ignored). If {IGNORE} is a class, name it in a table given with --classes."
        )
    if names is None:
        highest_id = np.flatnonzero(pooled.sum(0) + pooled.sum(1)).max()
        names = ["background", *map(str, range(1, highest_id + 1))]
    all_overlaps = np.stack(frame_overlaps)[..., : len(names)]  # frames × 3 × classes
    terms = frame_terms(all_overlaps, rules).sum(0)
    pooled_scores = pooled_metrics(pooled[: len(names), : len(names)], names)
    return {
        "frames": len(pairs),
        **frame_metrics(terms, names),
        **{name: value for name, value in pooled_scores.items() if not name.startswith("share/")},
        **nsd_metrics(surface_scores, names),
    }


def _read_classes(path: Path) -> tuple[list[str], Legend]:
    findings = Findings()
    with findings.collecting():
        names_and_legend = read_classes(path, findings)
    _raise_if_any(findings.problems)
    return names_and_legend


def _raise_if_any(problems: list[str]) -> None:
    if problems:
        heading = f"Nothing was scored, because of {counted(len(problems), 'problem')}"
        if len(problems) > MAX_PROBLEMS_SHOWN:
            heading += f"; the first {MAX_PROBLEMS_SHOWN}"
        raise UserError("\n  ".join([f"{heading}:", *problems[:MAX_PROBLEMS_SHOWN]]))


def _find_label_maps(folder: Path) -> dict[str, Path]:
    """Return the folder's pictures by relative path, without extension and ignoring case."""
    tree = FileTree([folder])
    if not tree.root.is_dir():
        raise UserError(f"{folder} is not a folder. Give a folder of label maps.")
    files: dict[str, Path] = {}
    for path, _ in tree.find(f"[^/]*{IMAGE_SUFFIX}"):
        name = fold_case(path.relative_to(tree.root).with_suffix("").as_posix())
        if files.setdefault(name, path) != path:
            raise UserError(f"{files[name]} and {path} name the same frame. Remove one of them.")
    if not files:
        raise UserError(f"{folder} holds no label maps. Give a folder of PNG files.")
    return files


def _pair_files(truth: Path, predicted: Path, only_predicted: bool) -> list[tuple[Path, Path]]:
    """Return the true and the predicted file of each frame. Raise UserError if one is missing."""
    true_files = _find_label_maps(truth)
    predicted_files = _find_label_maps(predicted)
    problems = []
    extra = [path for name, path in predicted_files.items() if name not in true_files]
    if extra:
        problems.append(
            f"{truth} has no file for {counted(len(extra), 'prediction')}: {examples(extra)}. "
            "Files are matched by name and subfolder; rename or remove them."
        )
    missing = [path for name, path in true_files.items() if name not in predicted_files]
    if missing and not only_predicted:
        problems.append(
            f"{predicted} has no file for {counted(len(missing), 'true label map')}: "
            f"{examples(missing)}. Predict them too, or leave them out with --only-predicted."
        )
    _raise_if_any(problems)
    return [(true_files[name], path) for name, path in predicted_files.items()]


def _read_pair(truth: Path, predicted: Path, legend: Legend) -> tuple[RunLengthMask, RunLengthMask]:
    """Read one frame's label maps. Raise BadFile if their sizes differ."""
    true_runs = MaskFile(truth, legend).read()
    predicted_runs = MaskFile(predicted, legend).read()
    if true_runs.shape != predicted_runs.shape:
        true_size = format_size(true_runs.shape[::-1])
        predicted_size = format_size(predicted_runs.shape[::-1])
        raise BadFile(
            predicted,
            f"is {predicted_size}, but {truth} is {true_size}. Predict at the annotation's size.",
        )
    return true_runs, predicted_runs


def _confusion(
    truth: RunLengthMask, predicted: RunLengthMask, predicted_path: Path, class_count: int
) -> Counts:
    """Return one frame's confusion matrix, as true classes × predicted classes."""
    confusion = run_length_confusion(truth, predicted)[:class_count]
    if confusion[:, IGNORE].any():
        raise BadFile(
            predicted_path,
            f"leaves out pixels that the truth labels ({IGNORE} means ignored). Give each pixel a "
            f"class or, if {IGNORE} is one, name it in a table given with --classes.",
        )
    return confusion[:, :class_count]
