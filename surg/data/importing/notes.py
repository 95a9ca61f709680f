"""Writes the notes of an import: warnings about frames and splits that passed the checks."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from surg.data.checks.findings import Findings, counted, examples
from surg.data.checks.leaks import find_leaks
from surg.data.importing.decoding import DecodeJob
from surg.data.readers.masks import MaskFile
from surg.data.store.dataset import SPLITS
from surg.data.store.draft import FrameRecord

SPLIT_WORDS = {"train": "training", "val": "validation", "test": "test"}


def add_notes(
    jobs: Sequence[DecodeJob],
    records: Sequence[FrameRecord],
    classes: Sequence[str],
    present: NDArray[np.bool_],
    splits: Sequence[str],
    folds: Sequence[Sequence[str]],
    findings: Findings,
) -> None:
    """Add the notes to `findings`. `present` is (frames, classes), without background."""
    if skipped := findings.frames_without_mask:
        findings.note(
            f"Skipped {counted(len(skipped), 'frame')} without a mask: {examples(skipped)}."
        )
    if blank := [job.sample.name for job in jobs if job.blank]:
        findings.note(f"Kept {counted(len(blank), 'blank frame')}: {examples(blank)}.")
    if rotated := [job.sample.name for job in jobs if job.rotated]:
        findings.note(
            f"Rotated {counted(len(rotated), 'frame')} by the EXIF tag: {examples(rotated)}. "
            "Check the overlays with `surg data show`."
        )
    _note_undeclared_values(jobs, findings)
    _note_identical_frames(records, splits, folds, findings)
    _note_drawn_splits(jobs, splits, findings)
    _note_missing_classes(classes, present, splits, findings)
    for number, fold in enumerate(folds):
        if empty := [SPLIT_WORDS[split] for split in SPLITS if split not in fold]:
            findings.note(f"Fold {number} has no {' or '.join(empty)} frames.")


def _note_undeclared_values(jobs: Sequence[DecodeJob], findings: Findings) -> None:
    legends = {}  # by identity: many masks share one, and it is not hashable
    for job in jobs:
        mask = job.sample.mask
        if isinstance(mask, MaskFile):
            legends[id(mask.legend)] = (job.source, mask.legend)
    for source, legend in legends.values():
        if legend.undeclared_seen:
            values = examples(sorted(legend.undeclared_seen, key=str), 8)
            findings.note(
                f"Pixels with undeclared values in the masks of {source} are ignored: {values}."
            )


def _note_identical_frames(
    records: Sequence[FrameRecord],
    splits: Sequence[str],
    folds: Sequence[Sequence[str]],
    findings: Findings,
) -> None:
    digests = [record.image_digest for record in records]
    splits_by_suffix = {"": splits} | {f" in fold {k}": fold for k, fold in enumerate(folds)}
    frame_count = 0
    descriptions: dict[int, str] = {}  # by first row, so that each image is reported once
    for suffix, frame_splits in splits_by_suffix.items():
        for leak in find_leaks(digests, frame_splits):
            if leak.rows[0] in descriptions:
                continue
            frame_count += len(leak.rows)
            copies = [
                f"{records[rows[-1]].name} ({split})" for split, rows in leak.rows_by_split.items()
            ]
            descriptions[leak.rows[0]] = " = ".join(copies) + suffix
    if descriptions:
        listed = examples(descriptions[row] for row in sorted(descriptions))
        findings.note(
            f"{frame_count:,} frames are identical across splits, which inflates the scores "
            f"unless they are blank: {listed}."
        )


def _note_drawn_splits(
    jobs: Sequence[DecodeJob], splits: Sequence[str], findings: Findings
) -> None:
    """List the videos that were drawn for validation or test, rather than given."""
    given = {(job.source, job.sample.video, job.sample.split) for job in jobs}
    drawn: dict[tuple[str, str], list[str]] = {}
    for job, split in zip(jobs, splits, strict=True):
        if split != "train" and (job.source, job.sample.video, split) not in given:
            drawn.setdefault((job.source, split), []).append(job.sample.video)
    for (source, split), videos in sorted(drawn.items()):
        listed = examples(dict.fromkeys(videos), 10)
        findings.note(f"Held out for {SPLIT_WORDS[split]} in {source}: {listed}.")


def _note_missing_classes(
    classes: Sequence[str], present: NDArray[np.bool_], splits: Sequence[str], findings: Findings
) -> None:
    names = np.array(classes[1:])
    in_dataset = present.any(axis=0)  # (classes,)
    if not in_dataset.all():
        findings.note(f"No frame shows: {examples(names[~in_dataset], 20)}.")
    for split, word in SPLIT_WORDS.items():
        in_split = np.array(splits) == split  # (frames,)
        missing = in_dataset & ~present[in_split].any(axis=0)  # (classes,)
        if not in_split.any():
            needed_by = "Promotion" if split == "test" else "A sweep"
            findings.note(
                f"There are no {word} frames: splits are by video, and no video is left for "
                f"{word}. {needed_by} needs some: add videos."
            )
        elif missing.any():
            findings.note(f"No {word} frame shows: {examples(names[missing], 20)}.")
