"""Finds a trial's best and worst validation frames with its cached model. It trains nothing."""

import io
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from surg.data.store.dataset import IGNORE
from surg.data.store.frames import Frames, Pixels
from surg.data.store.overlay import PALETTE, overlay, sheet
from surg.data.store.run_length import RunLengthMask
from surg.engine.cache import StageCache
from surg.engine.entry import DamagedEntryError
from surg.errors import UserError
from surg.inference.bundle import open_bundle
from surg.metrics.accumulator import MetricAccumulator
from surg.recipes.decode import open_frames
from surg.report.contents import Gallery, GalleryFrame
from surg.search.definition import Definition
from surg.search.trial import Trial

FRAMES_SHOWN = 4  # of the best, and as many of the worst
BATCH_SIZE = 8
MAX_SCORING_SECONDS = 3.0  # a large model on a CPU must not hold up the report
PICTURE_WIDTH = 960


class _ScoredFrame(NamedTuple):
    score: float  # NaN if neither mask holds an instrument
    row: int
    truth: RunLengthMask
    predicted: RunLengthMask


def build_gallery(definition: Definition, trial: Trial) -> Gallery:
    """Return the trial's best and worst frames, or only a note if its model or data is gone."""
    cache = StageCache()
    found = {name: cache.find(key) for name, key in trial.outcome.stages.items()}
    entries = {name: entry for name, entry in found.items() if entry}
    with TemporaryDirectory() as folder:
        try:
            dataset = definition.dataset()
            recipe = definition.recipe(definition.fold_params(trial.params)[0])
            recipe.package(entries, dataset, Path(folder))
            frames = open_frames(entries)
        except (KeyError, DamagedEntryError, UserError):
            return Gallery(
                note="The winner's model or data is no longer here. Rebuild it with the command "
                "below, and write the report again."
            )
        segmenter = open_bundle(Path(folder))
        scored = list(_score_frames(segmenter, frames))

    def render(frame: _ScoredFrame) -> GalleryFrame:
        name = dataset.index["name"][frame.row].as_py()
        return GalleryFrame(name=name, score=frame.score, jpeg=_side_by_side(frames, frame))

    ranked = [frame for frame in scored if not np.isnan(frame.score)]
    ranked.sort(key=lambda frame: (frame.score, frame.row))
    worst_count = min(FRAMES_SHOWN, len(ranked) // 2)
    worst = ranked[:worst_count]
    others_best_first = ranked[worst_count:][::-1]
    best = others_best_first[:FRAMES_SHOWN]

    total = len(frames.rows("val"))
    among = f"all {total:,}" if len(scored) == total else f"{len(scored):,} of the {total:,}"
    legend = {
        frames.classes[class_id]: f"#{bytes(PALETTE[class_id]).hex()}"
        for class_id in segmenter.class_ids
        if class_id
    }
    return Gallery(
        note=f"Among {among} validation frames, by the mean IoU of the instruments that are in a "
        "frame or predicted there.",
        best=[render(frame) for frame in best],
        worst=[render(frame) for frame in worst],
        legend=legend,
    )


def _side_by_side(frames: Frames, frame: _ScoredFrame) -> bytes:
    """Return a JPEG of the frame, its ground truth and the prediction."""
    (image,) = frames.images(np.array([frame.row]))
    overlays = [overlay(image, mask.to_array()) for mask in (frame.truth, frame.predicted)]
    picture = sheet([[image, *overlays]])
    picture.thumbnail((PICTURE_WIDTH, PICTURE_WIDTH))
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=88)
    return buffer.getvalue()


def _score_frames(segmenter: Any, frames: Frames) -> Iterator[_ScoredFrame]:
    """Segment and score validation frames in random order, until time runs out."""
    rows = np.random.default_rng(0).permutation(frames.rows("val"))
    # A class that the model was not trained on counts as background.
    known_labels = [*segmenter.class_ids, IGNORE]
    label_lookup: Pixels = np.zeros(IGNORE + 1, np.uint8)
    label_lookup[known_labels] = known_labels
    deadline = time.monotonic() + MAX_SCORING_SECONDS
    for start in range(0, len(rows), BATCH_SIZE):
        batch = rows[start : start + BATCH_SIZE]
        label_maps = segmenter.segment(list(frames.images(batch)))
        for row, mask, labels in zip(batch.tolist(), frames.masks(batch), label_maps, strict=True):
            video = frames.video[row]
            truth = RunLengthMask.of(label_lookup[mask])
            predicted = RunLengthMask.of(labels)
            accumulator = MetricAccumulator(frames.classes, frames.video[[row]])
            accumulator.add(video, truth, predicted, frames.unlabelled[video])
            score = accumulator.frame_metrics().get("isi_iou", np.nan)
            yield _ScoredFrame(score, row, truth, predicted)
        if time.monotonic() > deadline:
            return
