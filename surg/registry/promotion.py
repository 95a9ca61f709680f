"""Promotion: prove a candidate from the very files to be registered, then register it."""

import math
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from surg import __version__
from surg.data.phantom import PHANTOM_REMARK, is_phantom
from surg.data.store.dataset import Dataset
from surg.data.store.frames import Frames
from surg.digests import json_digest
from surg.engine.dotted_keys import recipe_yaml
from surg.engine.entry import CacheEntry
from surg.errors import StoppedError, UserError
from surg.inference.bundle import open_bundle, read_bundle_metadata
from surg.inference.native_scores import native_metrics, split_digest
from surg.pipeline.loading import recipe_values
from surg.pipeline.recipe import Recipe
from surg.pipeline.runner import Runner
from surg.progress import ReportProgress, ignore_progress
from surg.recipes.decode import FRAMES_FILE
from surg.recipes.teach.memory_store import store_memory
from surg.registry.guard import reason_to_refuse
from surg.registry.lineage import LINEAGE_FILE, Lineage
from surg.registry.mlflow_model import save_for_mlflow
from surg.registry.model_card import CARD_FILE, model_card
from surg.registry.versions import (
    BUNDLE_PATH,
    CHAMPION,
    TRIAL_TAG,
    Registry,
    Version,
    changing_registry,
)
from surg.tracking.runs import Experiment, Run
from surg.training.device import Precision

# Apart from the sweeps' experiments, so that deleting a sweep takes no model with it.
MODELS_EXPERIMENT = "surg models"
# In points of the metric. Other devices round differently, which flips a few border pixels.
TOLERANCE = 0.05


@dataclass(frozen=True, kw_only=True)
class Candidate:
    identity: str  # of the trial, though sweeps of one name come and go
    sweep: str
    trial: int
    trial_run_id: str | None
    params: dict[str, Any]
    recipe: Recipe
    precision: Precision
    data: str
    dataset: Dataset
    stages: dict[str, str]  # name → key
    entries: Mapping[str, CacheEntry]
    metric: str
    higher_is_better: bool
    recorded: dict[str, float]  # the trial's metrics, as the sweep has them


@dataclass(frozen=True, kw_only=True)
class Promoted:
    uri: str
    version: int
    trial: int
    metrics: dict[str, float]
    new_version: bool
    replaced: int | None  # the version that lost the alias
    remarks: list[str]
    verdict: dict[str, Any] | None = None  # against the published setting, on the test split


def promote(
    candidate: Candidate,
    model: str,
    alias: str = CHAMPION,
    *,
    force: bool = False,
    report: ReportProgress = ignore_progress,
) -> Promoted:
    """A trial that is registered already keeps its version, and only the alias moves."""
    with changing_registry() as registry:
        holder = None if force else registry.holder(model, alias)
        if known := _registered(registry, model, candidate):
            version, lineage = known
            if holder != version:
                _guard(registry, lineage, holder, alias)
        else:
            with packaged(candidate) as (bundle, segmenter):
                lineage = _prove(candidate, segmenter, bundle, report)
                _guard(registry, lineage, holder, alias)  # first, so that a refusal shows no test
                lineage.metrics |= _test_scores(candidate, segmenter, report)
                _remember(candidate, lineage, report)
                version = _register(registry, model, candidate, lineage, bundle, segmenter)
        replaced = registry.move(alias, version)
    return Promoted(
        uri=f"models:/{model}@{alias}",
        version=version.number,
        trial=candidate.trial,
        metrics=lineage.metrics,
        new_version=known is None,
        replaced=replaced.number if replaced else None,
        remarks=lineage.remarks,
    )


@contextmanager
def packaged(candidate: Candidate) -> Iterator[tuple[Path, Any]]:
    """The candidate's bundle, and the segmenter that the bundle's own code makes of it."""
    with TemporaryDirectory() as scratch:
        (bundle := Path(scratch, Path(BUNDLE_PATH).name)).mkdir()  # MLflow keeps the name
        candidate.recipe.package(candidate.entries, candidate.dataset, bundle)
        yield bundle, open_bundle(bundle)


def _registered(
    registry: Registry, model: str, candidate: Candidate
) -> tuple[Version, Lineage] | None:
    for version in registry.versions(model):
        same = version.tags.get(TRIAL_TAG) == candidate.identity
        if same and (lineage := registry.lineage(version)):
            return version, lineage
    return None


def _guard(registry: Registry, lineage: Lineage, holder: Version | None, alias: str) -> None:
    if holder and (reason := reason_to_refuse(lineage, registry.lineage(holder))):
        raise UserError(
            f"Trial {lineage.trial} of '{lineage.sweep}' does not replace version {holder.number} "
            f"as models:/{holder.model}@{alias}: {reason}. Nothing was changed. Promote it under "
            "another --model or --alias, or add --force."
        )


def _frames(candidate: Candidate) -> Frames:
    return Frames(candidate.entries["data"].path(FRAMES_FILE))


def _prove(candidate: Candidate, segmenter: Any, bundle: Path, report: ReportProgress) -> Lineage:
    recipe, dataset, frames = candidate.recipe, candidate.dataset, _frames(candidate)
    scores, _counts = recipe.score_packaged(segmenter, candidate.entries, dataset, "val")
    _check_reproduced(candidate, scores)
    metrics = scores | native_metrics(segmenter, dataset, frames, "val", report)
    # The guard ranks by the recorded objective, as the sweep did, whichever device promotes.
    metrics[candidate.metric] = candidate.recorded[candidate.metric]
    scoring = recipe.plan(dataset, "float32")[-1].stage.model_dump(mode="json")
    return Lineage(
        surg_version=__version__,
        sweep=candidate.sweep,
        trial=candidate.trial,
        trial_run_id=candidate.trial_run_id,
        params=candidate.params,
        pipeline=recipe.pipeline,
        recipe=recipe_values(recipe),
        stages=candidate.stages,
        data=candidate.data,
        data_digest=dataset.digest,
        validation_digest=split_digest(dataset, frames, "val"),
        scoring_digest=json_digest([read_bundle_metadata(bundle)["size"], scoring]),
        objective=candidate.metric,
        higher_is_better=candidate.higher_is_better,
        objective_scores_model=candidate.metric in scores,
        metrics=_finite(metrics),
        remarks=[PHANTOM_REMARK] * is_phantom(dataset) + recipe.remarks(dataset),
    )


def _check_reproduced(candidate: Candidate, scores: Mapping[str, float]) -> None:
    names = [candidate.metric]
    if candidate.metric not in scores:  # it describes an earlier stage, so the summaries stand in
        names = [name for name in scores if name.count("/") == 1 and name in candidate.recorded]
    for name in names:
        if not abs(scores[name] - candidate.recorded[name]) <= TOLERANCE:
            raise StoppedError(
                f"Trial {candidate.trial} was recorded with {name} {candidate.recorded[name]:.2f}, "
                f"but its model scores {scores[name]:.2f}. Nothing was registered. If its weights "
                "were lost and trained again on another device, run the sweep under a new name."
            )


def _test_scores(candidate: Candidate, segmenter: Any, report: ReportProgress) -> dict[str, float]:
    dataset, frames = candidate.dataset, _frames(candidate)
    if not len(frames.rows("test")):
        return {}
    scores, _counts = candidate.recipe.score_packaged(segmenter, candidate.entries, dataset, "test")
    return _finite(scores | native_metrics(segmenter, dataset, frames, "test", report))


def _remember(candidate: Candidate, lineage: Lineage, report: ReportProgress) -> None:
    recipe, runner = candidate.recipe, Runner(report=report)
    try:
        lineage.memory = store_memory(recipe, candidate.dataset, candidate.precision, runner)
    except UserError as error:  # a recipe that never rebalanced has not met this before
        lineage.remarks.append(f"It has no memory, so it cannot be taught: {error}")


def _finite(metrics: Mapping[str, float]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if math.isfinite(value)}


def _register(
    registry: Registry,
    model: str,
    candidate: Candidate,
    lineage: Lineage,
    bundle: Path,
    segmenter: Any,
) -> Version:
    card = model_card(lineage, read_bundle_metadata(bundle), segmenter.class_ids)
    experiment = Experiment(MODELS_EXPERIMENT)
    origin = {"sweep": lineage.sweep, "trial": str(lineage.trial), "data": lineage.data}
    run = Run(
        identity=f"promotion/{uuid.uuid4().hex}",
        name=f"{model} from {lineage.sweep}, trial {lineage.trial}",
        params=lineage.params,
        metrics=lineage.metrics,
        tags=origin | {"trial.run_id": lineage.trial_run_id or "", "mlflow.note.content": card},
    )
    with TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        save_for_mlflow(bundle, folder, reads_text=hasattr(segmenter, "find"))
        (folder / CARD_FILE).write_text(card, "utf-8")
        (folder / LINEAGE_FILE).write_text(lineage.model_dump_json(indent=2), "utf-8")
        (folder / "recipe.yaml").write_text(recipe_yaml(lineage.pipeline, lineage.recipe), "utf-8")
        run_id = experiment.write(run)
        # Before the version exists: the registry would accept one whose files do not.
        experiment.client.log_artifacts(run_id, str(folder), "model")
    tags = origin | {TRIAL_TAG: candidate.identity, "objective": lineage.objective}
    tags["val"] = str(lineage.metrics[lineage.objective])
    on_test = f"test/{lineage.objective.removeprefix('val/')}"
    if on_test in lineage.metrics:
        tags["test"] = str(lineage.metrics[on_test])
    return registry.add(model, run_id, tags, card)
