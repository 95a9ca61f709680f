"""A trial's best and worst validation frames, from its packaged model. Nothing is trained."""

import io
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from surg.data.run_length import RunLengthMask
from surg.data.store.dataset import IGNORE
from surg.data.store.frames import Frames, Pixels
from surg.data.store.overlay import PALETTE, overlay, sheet
from surg.engine.cache import StageCache
from surg.engine.entry import DamagedEntryError
from surg.errors import UserError
from surg.inference.bundle import open_bundle
from surg.metrics.tally import MetricAccumulator
from surg.recipes.decode import FRAMES_FILE
from surg.report.contents import FrameView, Gallery
from surg.search.definition import Definition
from surg.search.trial import Trial

FRAMES_SHOWN = 4  # at each end
BATCH = 8
SECONDS_FOR_FRAMES = 3.0  # a large model on a CPU must not hold up the report
PICTURE_WIDTH = 960


def gallery_of(definition: Definition, trial: Trial) -> Gallery:
    cache = StageCache()
    entries = {name: e for name, key in trial.outcome.stages.items() if (e := cache.find(key))}
    with TemporaryDirectory() as folder:
        try:
            dataset = definition.dataset()
            definition.recipe(trial.params).package(entries, dataset, Path(folder))
            frames = Frames(entries["data"].path(FRAMES_FILE))
        except (KeyError, DamagedEntryError, UserError):
            return Gallery(
                note="The winner's model or data is no longer here. Rebuild it with the command "
                "below, and write the report again."
            )
        segmenter = open_bundle(Path(folder))
        looked_at = list(_scored(segmenter, frames))

    def view(score: float, row: int, truth: RunLengthMask, predicted: RunLengthMask) -> FrameView:
        (image,), buffer = frames.images(np.array([row])), io.BytesIO()
        picture = sheet(
            [[image, *(overlay(image, runs.to_array()) for runs in (truth, predicted))]]
        )
        picture.thumbnail((PICTURE_WIDTH, PICTURE_WIDTH))
        picture.save(buffer, "JPEG", quality=88)
        name = dataset.index["name"][row].as_py()
        return FrameView(name=name, score=score, picture=buffer.getvalue())

    ranked = sorted((f for f in looked_at if not np.isnan(f[0])), key=lambda frame: frame[:2])
    worst = ranked[: min(FRAMES_SHOWN, len(ranked) // 2)]
    best = ranked[len(worst) :][::-1][:FRAMES_SHOWN]
    total = len(frames.rows("val"))
    among = f"all {total:,}" if len(looked_at) == total else f"{len(looked_at):,} of the {total:,}"
    return Gallery(
        note=f"Among {among} validation frames, by the mean IoU of the instruments that are in a "
        "frame or predicted there.",
        best=[view(*frame) for frame in best],
        worst=[view(*frame) for frame in worst],
        legend={
            frames.classes[at]: f"#{bytes(PALETTE[at]).hex()}" for at in segmenter.class_ids if at
        },
    )


def _scored(
    segmenter: Any, frames: Frames
) -> Iterator[tuple[float, int, RunLengthMask, RunLengthMask]]:
    """Score, row, truth and prediction, in random order. NaN: neither holds an instrument."""
    rows = np.random.default_rng(0).permutation(frames.rows("val"))
    known: Pixels = np.zeros(IGNORE + 1, np.uint8)  # a class that was left out is background
    known[[*segmenter.class_ids, IGNORE]] = [*segmenter.class_ids, IGNORE]
    deadline = time.monotonic() + SECONDS_FOR_FRAMES
    for start in range(0, len(rows), BATCH):
        batch = rows[start : start + BATCH]
        labels = segmenter.segment(list(frames.images(batch)))
        for row, mask, found in zip(batch.tolist(), frames.masks(batch), labels, strict=True):
            video, truth, predicted = (
                frames.video[row],
                RunLengthMask.of(known[mask]),
                RunLengthMask.of(found),
            )
            tally = MetricAccumulator(frames.classes, frames.video[[row]])
            tally.add(video, truth, predicted, frames.unlabelled[video])
            yield tally.frame_metrics().get("isi_iou", np.nan), row, truth, predicted
        if time.monotonic() > deadline:
            return
