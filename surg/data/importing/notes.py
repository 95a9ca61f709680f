"""What a researcher should know about frames that passed the checks."""

from collections.abc import Sequence

import numpy as np

from surg.data.findings import Findings, counted, examples
from surg.data.importing.decoding import DecodeTask
from surg.data.readers.masks import MaskFile
from surg.data.store.dataset import SPLITS, UNUSED
from surg.data.store.draft import FrameRecord
from surg.errors import UserError

SPLIT_WORDS = {"train": "training", "val": "validation", "test": "test"}


def review(
    jobs: Sequence[DecodeTask],
    entries: Sequence[FrameRecord],
    classes: Sequence[str],
    splits: Sequence[str],
    folds: Sequence[Sequence[str]],
    findings: Findings,
) -> None:
    if skipped := findings.unmasked:
        findings.note(
            f"Skipped {counted(len(skipped), 'frame')} without a mask: {examples(skipped)}."
        )
    if blank := [job.sample.name for job in jobs if job.blank]:
        findings.note(f"Kept {counted(len(blank), 'blank frame')}: {examples(blank)}.")
    if turned := [job.sample.name for job in jobs if job.turned]:
        findings.note(
            f"Turned {counted(len(turned), 'frame')} upright by the EXIF tag: {examples(turned)}. "
            "Check the overlays with `surg data show`."
        )
    _note_strays(jobs, findings)
    _note_copies(entries, [splits, *folds], findings)
    _note_drawn_splits(jobs, splits, findings)
    _note_gaps(entries, classes, splits, findings)
    for number, fold in enumerate(folds):
        if empty := [SPLIT_WORDS[split] for split in SPLITS if split not in fold]:
            findings.note(f"Fold {number} has no {' or '.join(empty)} frames.")


def _note_strays(jobs: Sequence[DecodeTask], findings: Findings) -> None:
    masks = [(job.source, job.sample.mask) for job in jobs]
    legends = {id(m.legend): (source, m.legend) for source, m in masks if isinstance(m, MaskFile)}
    for source, legend in legends.values():
        if legend.undeclared_seen:
            values = examples(sorted(legend.undeclared_seen, key=str), 8)
            findings.note(
                f"Pixels with stray values in the masks of {source} are ignored: {values}."
            )


def _note_copies(
    entries: Sequence[FrameRecord], layouts: Sequence[Sequence[str]], findings: Findings
) -> None:
    rows_by_image: dict[str, list[int]] = {}
    for row, entry in enumerate(entries):
        rows_by_image.setdefault(entry.image_digest, []).append(row)
    frames, pairs = 0, []
    for rows in (rows for rows in rows_by_image.values() if len(rows) > 1):
        for number, splits in enumerate(layouts):
            by_split = {splits[row]: entries[row].name for row in rows if splits[row] != UNUSED}
            if len(by_split) > 1:
                where = f" in fold {number - 1}" if number else ""
                frames += len(rows)
                pairs.append(" = ".join(f"{n} ({split})" for split, n in by_split.items()) + where)
                break
    if pairs:
        findings.note(
            f"{frames:,} frames are identical across splits, which flatters the scores unless "
            f"they are blank: {examples(pairs)}."
        )


def _note_drawn_splits(
    jobs: Sequence[DecodeTask], splits: Sequence[str], findings: Findings
) -> None:
    stated = {(job.source, job.sample.video, job.sample.split) for job in jobs}
    drawn: dict[tuple[str, str], dict[str, None]] = {}
    for job, split in zip(jobs, splits, strict=True):
        if split != "train" and (job.source, job.sample.video, split) not in stated:
            drawn.setdefault((job.source, split), {})[job.sample.video] = None
    for (source, split), videos in sorted(drawn.items()):
        findings.note(f"Held out for {SPLIT_WORDS[split]} in {source}: {examples(videos, 10)}.")


def _note_gaps(
    entries: Sequence[FrameRecord],
    classes: Sequence[str],
    splits: Sequence[str],
    findings: Findings,
) -> None:
    shows = np.array([entry.class_pixels[1:] > 0 for entry in entries])
    names, anywhere = np.array(classes[1:]), shows.any(axis=0)
    if not anywhere.any():
        raise UserError(
            "Nothing was imported: no mask shows any class. If the masks draw instruments as "
            "255, which otherwise means 'ignore', declare 255 in classes.csv."
        )
    if not anywhere.all():
        findings.note(f"No frame shows: {examples(names[~anywhere], 20)}.")
    for split, word in SPLIT_WORDS.items():
        rows = np.array(splits) == split
        if not rows.any():
            findings.note(
                f"There are no {word} frames: splits are by video, and no video is left for "
                f"{word}. {'Promotion' if split == 'test' else 'A sweep'} needs some: add videos."
            )
        elif (lacking := anywhere & ~shows[rows].any(axis=0)).any():
            findings.note(f"No {word} frame shows: {examples(names[lacking], 20)}.")
