"""The `diagnose` stage: figures and tables that say why a model scores as it does."""

import copy

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.numpy import load_file

from surg.continual.plots import (
    Classes,
    draw_confusion,
    draw_feature_tsne,
    draw_forgetting,
    draw_head_bias,
    draw_weight_tsne,
)
from surg.continual.scoring import SCORING_BATCH
from surg.data.readers.tables import write_table
from surg.data.store.dataset import Dataset
from surg.data.store.frames import Rows
from surg.engine.stage import Plan
from surg.metrics.confusion import Counts, iou_metrics
from surg.metrics.counts import COUNTS_FILE
from surg.metrics.embedding import Points, separation, tsne
from surg.metrics.forgetting import forgetting
from surg.models.deeplab import Head
from surg.pipeline.stage import Node, Stage, StageJob
from surg.rebalance.regions import choose_regions, region_features
from surg.recipes.decode import load_frames
from surg.recipes.surgcss.evaluate import Evaluate
from surg.recipes.surgcss.incremental import LearnStep
from surg.recipes.surgcss.parents import fresh_head, head_alone
from surg.training.device import exact_inference

SOURCE_COLUMNS = {
    "miou_old": "Old",
    "miou_new": "New",
    "miou": "All",
    "miou_instruments": "All without background",
}


class Diagnose(Stage):
    """Its parents are those of `evaluate`, that stage itself, and `step-0`, `step-1` and so on."""

    version = 1
    light = True

    split: str
    channels: tuple[int, ...]
    base_count: int
    step_count: int
    rebalanced: bool
    video_sources: tuple[str, ...]  # by the videos' numbers in `Frames`

    def run(self, job: StageJob) -> None:
        names = load_frames(job).classes
        classes = Classes(self.channels, [names[c] for c in self.channels], self.base_count)
        heads = {"before rebalancing": fresh_head(job, "model")} if self.rebalanced else {}
        heads["after rebalancing" if self.rebalanced else "as learned"] = fresh_head(job, "head")
        counts = load_file(job.parents["evaluate"].path(COUNTS_FILE))
        self._sources(job, counts["videos"], counts["confusion"])
        self._confusion(job, classes, counts["confusion"].sum(0))
        self._forgetting(job, classes)
        self._head_bias(job, classes, heads)
        self._features(job, classes, heads)

    def _sources(self, job: StageJob, videos: Rows, confusion: Counts) -> None:
        sources = np.array(self.video_sources)[videos]
        old, new = self.channels[1 : 1 + self.base_count], self.channels[1 + self.base_count :]
        rows = []
        for source in sorted(set(sources.tolist())):
            scored = confusion[sources == source]
            scores = iou_metrics(scored.sum(0), load_frames(job).classes, old, new)
            job.metrics |= {
                f"{self.split}/source/{source}/{name}": scores[name]
                for name in SOURCE_COLUMNS
                if name in scores
            }
            rows.append([source, len(scored), *(scores.get(n, np.nan) for n in SOURCE_COLUMNS)])
        write_table(job.view("sources.csv"), ["source", "videos", *SOURCE_COLUMNS.values()], rows)

    def _confusion(self, job: StageJob, classes: Classes, confusion: Counts) -> None:
        learned = confusion[np.ix_(self.channels, self.channels)]
        draw_confusion(job.view("confusion.png"), classes, learned)
        rows = ([name, *row] for name, row in zip(classes.names, learned.tolist(), strict=True))
        write_table(job.view("confusion.csv"), ["true \\ predicted", *classes.names], rows)

    def _forgetting(self, job: StageJob, classes: Classes) -> None:
        roles = {f"step {number}": f"step-{number}" for number in range(self.step_count)}
        if self.rebalanced:
            roles["rebalanced"] = "evaluate"
        instruments = classes.names[1:]
        recorded = [job.parents[role].metrics for role in roles.values()]
        scores = np.array(
            [[step.get(f"val/iou/{name}", np.nan) for name in instruments] for step in recorded]
        )
        lost = forgetting(scores)
        for name, track in zip(instruments, lost.T.tolist(), strict=True):
            if curve := [(step, value) for step, value in enumerate(track) if not np.isnan(value)]:
                job.curves[f"val/forgetting_by_step/{name}"] = curve
                job.metrics[f"val/forgetting/{name}"] = curve[-1][1]
        # The last step's classes have had no later step in which to be forgotten.
        if (earlier := ~np.isnan(lost[self.step_count - 1])).any():
            job.metrics["val/mean_forgetting"] = float(lost[-1, earlier].mean())
        draw_forgetting(job.view("forgetting.png"), classes, list(roles), scores, lost)
        header = ["class", *(f"IoU, {step}" for step in roles), "points lost"]
        table = np.vstack([scores, lost[-1]]).T.tolist()
        rows = ([name, *row] for name, row in zip(instruments, table, strict=True))
        write_table(job.view("forgetting.csv"), header, rows)

    def _head_bias(self, job: StageJob, classes: Classes, heads: dict[str, Head]) -> None:
        stored = {name: head.classifier.state_dict() for name, head in heads.items()}
        weights = {name: _array(one["weight"].flatten(1)) for name, one in stored.items()}
        quantities = {
            "mean weight": {name: rows.mean(1) for name, rows in weights.items()},
            "weight norm": {name: np.linalg.norm(rows, axis=1) for name, rows in weights.items()},
            "bias": {name: _array(one["bias"]) for name, one in stored.items()},
        }
        draw_head_bias(job.view("head_bias.png"), classes, quantities)
        columns = {
            f"{quantity}, {name}": values.tolist()
            for quantity, by_head in quantities.items()
            for name, values in by_head.items()
        }
        rows = zip(classes.names, *columns.values(), strict=True)
        write_table(job.view("head_bias.csv"), ["class", *columns], rows)
        # One embedding for both heads, since places in separate ones do not compare.
        points = tsne(np.concatenate(list(weights.values()))).reshape(len(heads), -1, 2)
        draw_weight_tsne(job.view("head_tsne.png"), classes, points)

    def _features(self, job: StageJob, classes: Classes, heads: dict[str, Head]) -> None:
        chosen = choose_regions(load_frames(job), self.split, self.channels[1:])
        if not chosen.any():
            return
        channels = np.array([self.channels.index(class_id) for class_id in chosen.nonzero()[1]])
        panels = {}
        suffixes = ["_before_rebalance", ""][-len(heads) :]
        for (name, head), suffix in zip(heads.items(), suffixes, strict=True):
            points = tsne(_region_vectors(job, head, chosen))
            scores = separation(points, channels)
            job.metrics |= {f"{self.split}/tsne_{k}{suffix}": v for k, v in scores.items()}
            summary = "   ".join(f"{key.upper()} {value:,.2f}" for key, value in scores.items())
            panels[f"{name}\n{summary}".strip()] = points
        draw_feature_tsne(job.view("feature_tsne.png"), classes, channels, panels)


def _array(tensor: torch.Tensor) -> Points:
    return tensor.double().cpu().numpy()


def _region_vectors(job: StageJob, head: Head, chosen: NDArray[np.bool_]) -> Points:
    frames, device = load_frames(job), job.workspace.device
    headless = copy.deepcopy(head)
    headless.set_submodule("classifier", torch.nn.Identity())  # its "logits" are the features
    features_of = head_alone(job, headless)
    rows, vectors = np.flatnonzero(chosen.any(1)), []
    with exact_inference():
        for start in range(0, len(rows), SCORING_BATCH):
            batch = rows[start : start + SCORING_BATCH]
            labels = (torch.from_numpy(a).to(device) for a in (frames.masks(batch), chosen[batch]))
            vectors.append(region_features(features_of(batch), *labels))
    return _array(torch.cat(vectors))


def diagnosis_plan(dataset: Dataset, plan: Plan) -> Plan:
    evaluate = next(node for node in plan if node.name == "evaluate")
    assert isinstance(evaluate.stage, Evaluate)
    steps = [node.name for node in plan if isinstance(node.stage, LearnStep)]
    videos = zip(*(dataset.index[name].to_pylist() for name in ("source", "video")), strict=True)
    stage = Diagnose(
        split=evaluate.stage.split,
        channels=evaluate.stage.channels,
        base_count=evaluate.stage.base_count,
        step_count=len(steps),
        rebalanced=evaluate.parents["head"] != evaluate.parents["model"],
        video_sources=tuple(source for source, _ in dict.fromkeys(videos)),
    )
    parents = evaluate.parents | {"evaluate": "evaluate"}
    parents |= {f"step-{number}": name for number, name in enumerate(steps)}
    return [Node("diagnose", stage, parents)]
