"""Scoring class maps on a split, with counts kept per video."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from surg.data.run_length import RunLengthMask
from surg.data.store.dataset import IGNORE, Dataset
from surg.data.store.frames import Frames, Pixels, Rows
from surg.data.store.overlay import overlay, sheet
from surg.metrics.frame_iou import RATIOS, Rules
from surg.metrics.tally import MetricAccumulator
from surg.rosis.model.combine import Rule, class_maps, decide, label_map
from surg.rosis.model.prompter import Prompter
from surg.rosis.prompts import Texts

SHEET_FRAMES = 6
MOST_QUICK_FRAMES = 100
THREE_METRICS = ("challenge_iou", "isi_iou", "mc_iou")


@dataclass(frozen=True)
class PromptScores:
    metrics: dict[str, float]
    counts: dict[str, NDArray[Any]]  # each with a row per video
    sheet: Image.Image  # truth above prediction


def annotations(dataset: Dataset, rows: Rows) -> list[RunLengthMask]:
    return [RunLengthMask.of(np.asarray(dataset.mask(row))) for row in rows.tolist()]


def metric_names(classes: Sequence[str]) -> list[str]:
    names = [*RATIOS, "mc_iou", "miou", "miou_instruments"]
    names += ["existence_precision", "existence_recall"]
    names += [f"oracle/{name}" for name in THREE_METRICS]
    names += [f"class_iou/{name}" for name in classes[1:]]
    return names + [f"{kind}/{name}" for kind in ("iou", "share") for name in classes]


def score(
    assessed: Iterable[tuple[Tensor, Tensor]],
    truths: Sequence[RunLengthMask],
    frames: Frames,
    rows: Rows,
    *,
    class_ids: Sequence[int],
    threshold: float,
    rules: Rules,
) -> PromptScores:
    """`assessed` gives each row's class maps and found classes, in the order of `class_ids`.

    The EndoVis metrics are taken at the size of `truths`, and mIoU at that of `frames`. Pixels of
    classes that are not prompted are ignored.
    """
    ids, class_count = np.array(class_ids), len(frames.classes)
    native, oracle, pooled = (
        MetricAccumulator(frames.classes, frames.video[rows], rules) for _ in range(3)
    )
    verdicts = np.zeros((len(native.videos), 2, 2), np.int64)  # present × found
    kept = np.full(IGNORE + 1, IGNORE, np.uint8)
    kept[[0, *ids]] = [0, *ids]
    shown = rows[np.unique(np.linspace(0, len(rows) - 1, SHEET_FRAMES).astype(int))]
    examples: list[Pixels] = []

    def predict(maps: Tensor, size: tuple[int, int]) -> RunLengthMask:
        return RunLengthMask.of(label_map(maps, class_ids, threshold, size))

    for row, truth, (maps, found) in zip(rows, truths, assessed, strict=True):
        video = frames.video[row]
        unlabelled, truth = frames.unlabelled[video], truth.with_values(kept[truth.values])
        present = (truth.pixels_per_class(class_count)[ids] > 0) | (ids == 0)
        predicted = predict(maps, truth.shape)
        native.add(video, truth, predicted, unlabelled)
        if not np.isin(predicted.values, [0, *ids[present]]).all():
            predicted = predict(maps * maps.new_tensor(present)[:, None, None], truth.shape)
        oracle.add(video, truth, predicted, unlabelled)

        small = predict(maps, frames.size)
        pooled.add(
            video, RunLengthMask.of(kept[frames.masks(np.array([row]))[0]]), small, unlabelled
        )
        examples += [small.to_array()] if row in shown else []
        judged = (ids > 0) & ~unlabelled[ids]
        cells = np.bincount((2 * present + found.numpy())[judged], minlength=4)
        verdicts[np.searchsorted(native.videos, video)] += cells.reshape(2, 2)

    metrics = native.frame_metrics() | pooled.pooled_metrics() | _existence(verdicts.sum(0))
    metrics |= {f"oracle/{k}": v for k, v in oracle.frame_metrics().items() if k in THREE_METRICS}
    counts = {
        "videos": native.videos,
        "confusion": pooled.confusion,
        "terms": native.terms,
        "oracle_terms": oracle.terms,
        "existence": verdicts,
    }
    images, pictures = frames.images(shown), (frames.masks(shown), np.stack(examples))
    return PromptScores(metrics, counts, sheet([overlay(images, labels) for labels in pictures]))


def quick_score(
    prompter: Prompter, frames: Frames, texts: Texts, class_ids: Sequence[int]
) -> float:
    """ISINet IoU of one kind of prompt, in one pass, at the network's size: enough to prune by."""
    rows, text, rule = frames.rows("val"), prompter.read(texts.flat()), Rule()
    tally = MetricAccumulator(frames.classes, frames.video[rows])
    for row in rows[:: math.ceil(len(rows) / MOST_QUICK_FRAMES), None]:
        answers = prompter.ask_all(prompter.look(torch.from_numpy(frames.images(row))), text)
        first = answers.each(lambda part: part.transpose(0, 1))
        maps = class_maps(first, decide(first, None, rule, frames.size), frames.size)
        labels = label_map(maps, class_ids, rule.mask_threshold, frames.size)
        video = frames.video[row[0]]
        tally.add(
            video,
            RunLengthMask.of(frames.masks(row)[0]),
            RunLengthMask.of(labels),
            frames.unlabelled[video],
        )
    return tally.frame_metrics().get("isi_iou", 0.0)


def _existence(verdicts: NDArray[np.int64]) -> dict[str, float]:
    """A model that finds nothing has a precision of 0, so that a sweep can still rank it."""
    totals = {"existence_precision": verdicts[:, 1].sum(), "existence_recall": verdicts[1].sum()}
    return {name: float(100 * verdicts[1, 1] / max(total, 1)) for name, total in totals.items()}
