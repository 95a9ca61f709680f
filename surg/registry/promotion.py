"""Promotes a trial: packages its model, scores the packaged files, and registers them."""

import math
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import Tensor
from xxhash import xxh3_128_hexdigest

from surg import __version__
from surg.data.phantom import PHANTOM_WARNING, is_phantom
from surg.data.store.dataset import Dataset
from surg.data.store.frames import Frames, Pixels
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
from surg.recipes.decode import open_frames
from surg.registry.guard import reason_to_refuse
from surg.registry.lineage import LINEAGE_FILE, Lineage
from surg.registry.mlflow_model import save_mlflow_model
from surg.registry.model_card import CARD_FILE, model_card
from surg.registry.teaching import store_memory
from surg.registry.versions import (
    BUNDLE_PATH,
    CHAMPION,
    TRIAL_TAG,
    Registry,
    Version,
    locked_registry,
)
from surg.tracking.runs import Experiment, Run
from surg.training.device import Precision

# An experiment of its own, so that deleting a sweep's experiment deletes no model.
MODELS_EXPERIMENT = "surg models"
# In points of the metric. Other devices round differently, which flips a few border pixels.
SCORE_TOLERANCE = 0.05
MAX_KEPT_LOGITS_BYTES = 2**30


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """A finished trial or run, with all that promotion needs to know about it."""

    identity: str  # unique, even if a sweep is deleted and its name is used again
    sweep: str | None  # None for the result of `surg run`, as is `trial`
    trial: int | None
    trial_run_id: str | None
    params: dict[str, Any]
    recipe: Recipe
    precision: Precision
    data: str  # the dataset's name
    dataset: Dataset
    stages: dict[str, str]  # name → key
    entries: Mapping[str, CacheEntry]
    metric: str  # the sweep's objective
    higher_is_better: bool
    recorded: dict[str, float]  # the trial's metrics, as the sweep has them


@dataclass(frozen=True, kw_only=True)
class Promoted:
    """The result of a promotion."""

    uri: str
    version: int
    trial: int | None
    metrics: dict[str, float]
    new_version: bool  # false if the trial had been registered before
    replaced: int | None  # the version that lost the alias
    remarks: list[str]
    verdict: dict[str, Any] | None = None  # against the baseline, on the test split


def promote(
    candidate: Candidate,
    model: str,
    alias: str = CHAMPION,
    *,
    force: bool = False,
    report: ReportProgress = ignore_progress,
) -> Promoted:
    """Register a trial's model as a new version of `model`, and give it the alias.

    If the trial has a version already, only the alias moves.

    Raises:
        UserError: It is worse than the version with the alias, or the two cannot be compared.
            `force` skips this check.
        StoppedError: The packaged model does not reproduce the trial's score.
    """
    with locked_registry() as registry:
        current = None if force else registry.version_with_alias(model, alias)
        existing = _find_existing_version(registry, model, candidate)
        if existing:
            version, lineage = existing
            if current != version:
                _check_may_replace(registry, lineage, current, alias)
        else:
            with package_candidate(candidate) as (bundle, segmenter):
                metrics, objective_scores_model = _validation_scores(candidate, segmenter, report)
                lineage = _build_lineage(candidate, bundle, metrics, objective_scores_model)
                # Before the test split is scored, so that a refused model reveals no test score.
                _check_may_replace(registry, lineage, current, alias)
                lineage.metrics |= _test_scores(candidate, segmenter, report)
                _add_memory(lineage, candidate, report)
                version = _register(registry, model, candidate, lineage, bundle, segmenter)
        replaced = registry.move_alias(alias, version)
    return Promoted(
        uri=f"models:/{model}@{alias}",
        version=version.number,
        trial=candidate.trial,
        metrics=lineage.metrics,
        new_version=existing is None,
        replaced=replaced.number if replaced else None,
        remarks=lineage.remarks,
    )


@contextmanager
def package_candidate(candidate: Candidate) -> Iterator[tuple[Path, Any]]:
    """Package a candidate in a temporary folder. Yield it, and the segmenter loaded from it."""
    with TemporaryDirectory() as temp:
        bundle = Path(temp, Path(BUNDLE_PATH).name)  # MLflow stores it under this name
        bundle.mkdir()
        candidate.recipe.package(candidate.entries, candidate.dataset, bundle)
        segmenter = open_bundle(bundle)
        if hasattr(segmenter, "run_network"):
            _reuse_logits(segmenter)
        yield bundle, segmenter


def _reuse_logits(segmenter: Any) -> None:
    """Keep each batch's logits for one more use, since a split is scored at two resolutions."""
    run_network = segmenter.run_network
    kept: dict[str, Tensor] = {}

    def run_once(images: Pixels) -> Tensor:
        digest = xxh3_128_hexdigest(images)
        if digest in kept:
            return kept.pop(digest)
        logits: Tensor = run_network(images)
        if len(kept) * logits.nbytes < MAX_KEPT_LOGITS_BYTES:
            kept[digest] = logits
        return logits

    segmenter.run_network = run_once


def _find_existing_version(
    registry: Registry, model: str, candidate: Candidate
) -> tuple[Version, Lineage] | None:
    """Return the version that an earlier promotion made of the same trial, with its lineage."""
    for version in registry.versions(model):
        is_same_trial = version.tags.get(TRIAL_TAG) == candidate.identity
        if is_same_trial and (lineage := registry.lineage(version)):
            return version, lineage
    return None


def _check_may_replace(
    registry: Registry, lineage: Lineage, current: Version | None, alias: str
) -> None:
    """Raise UserError if the model of this lineage may not take the alias from `current`."""
    if current and (reason := reason_to_refuse(lineage, registry.lineage(current))):
        subject = f"Trial {lineage.trial} of '{lineage.sweep}'" if lineage.sweep else "This run"
        raise UserError(
            f"{subject} does not replace version {current.number} "
            f"as models:/{current.model}@{alias}: {reason}. Nothing was changed. Promote it under "
            f"another {'--model' if lineage.sweep else 'name'} or --alias, or add --force."
        )


def _load_frames(candidate: Candidate) -> Frames:
    return open_frames(candidate.entries)


def _validation_scores(
    candidate: Candidate, segmenter: Any, report: ReportProgress
) -> tuple[dict[str, float], bool]:
    """Return the packaged model's validation metrics, and whether the objective is one of them."""
    dataset = candidate.dataset
    scores, _counts = candidate.recipe.score_packaged(segmenter, candidate.entries, dataset, "val")
    _check_scores_reproduced(candidate, scores)
    metrics = scores | native_metrics(segmenter, dataset, _load_frames(candidate), "val", report)
    # Versions are compared by the recorded objective, so the device that promotes does not matter.
    metrics[candidate.metric] = candidate.recorded[candidate.metric]
    return _only_finite(metrics), candidate.metric in scores


def _check_scores_reproduced(candidate: Candidate, scores: Mapping[str, float]) -> None:
    """Raise StoppedError if the packaged model's scores differ from the trial's."""
    if candidate.metric in scores:
        names = [candidate.metric]
    else:  # the objective scores an earlier stage, so compare the means, such as val/miou
        names = [name for name in scores if name.count("/") == 1 and name in candidate.recorded]
    for name in names:
        difference = abs(scores[name] - candidate.recorded[name])
        if math.isnan(difference) or difference > SCORE_TOLERANCE:
            subject = f"Trial {candidate.trial}" if candidate.sweep else "The run"
            fix = "run the sweep under a new name" if candidate.sweep else "run with another --seed"
            raise StoppedError(
                f"{subject} was recorded with {name} {candidate.recorded[name]:.2f}, "
                f"but its model scores {scores[name]:.2f}. Nothing was registered. If its weights "
                f"were lost and trained again on another device, {fix}."
            )


def _build_lineage(
    candidate: Candidate, bundle: Path, metrics: dict[str, float], objective_scores_model: bool
) -> Lineage:
    recipe = candidate.recipe
    dataset = candidate.dataset
    size = read_bundle_metadata(bundle)["size"]
    evaluate_stage = recipe.plan(dataset, "float32")[-1].stage
    phantom_remarks = [PHANTOM_WARNING] if is_phantom(dataset) else []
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
        validation_digest=split_digest(dataset, _load_frames(candidate), "val"),
        scoring_digest=json_digest([size, evaluate_stage.model_dump(mode="json")]),
        objective=candidate.metric,
        higher_is_better=candidate.higher_is_better,
        objective_scores_model=objective_scores_model,
        metrics=metrics,
        remarks=phantom_remarks + recipe.remarks(dataset),
    )


def _test_scores(candidate: Candidate, segmenter: Any, report: ReportProgress) -> dict[str, float]:
    """Return the packaged model's test metrics. There are none without a test split."""
    dataset = candidate.dataset
    frames = _load_frames(candidate)
    if not len(frames.rows("test")):
        return {}
    scores, _counts = candidate.recipe.score_packaged(segmenter, candidate.entries, dataset, "test")
    return _only_finite(scores | native_metrics(segmenter, dataset, frames, "test", report))


def _only_finite(metrics: Mapping[str, float]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if math.isfinite(value)}


def _add_memory(lineage: Lineage, candidate: Candidate, report: ReportProgress) -> None:
    """Store the model's memory and record it in the lineage, or record why it has none."""
    try:
        lineage.memory = store_memory(
            candidate.recipe, candidate.dataset, candidate.precision, Runner(report=report)
        )
    except UserError as error:  # a trial without rebalancing has never run these stages
        lineage.remarks.append(f"It has no memory, so it cannot be taught: {error}")


def _register(
    registry: Registry,
    model: str,
    candidate: Candidate,
    lineage: Lineage,
    bundle: Path,
    segmenter: Any,
) -> Version:
    """Log the model's files in a new MLflow run, and register them as a version."""
    card = model_card(lineage, read_bundle_metadata(bundle), segmenter.class_ids)
    experiment = Experiment.named(MODELS_EXPERIMENT)
    origin = {"data": lineage.data}
    if lineage.sweep:
        origin |= {"sweep": lineage.sweep, "trial": str(lineage.trial)}
    run = Run(
        identity=f"promotion/{uuid.uuid4().hex}",
        name=f"{model} from {lineage.origin}",
        params=lineage.params,
        metrics=lineage.metrics,
        tags=origin | {"trial.run_id": lineage.trial_run_id or "", "mlflow.note.content": card},
    )
    with TemporaryDirectory() as temp:
        folder = Path(temp, "model")
        save_mlflow_model(bundle, folder, accepts_prompt=hasattr(segmenter, "find"))
        (folder / CARD_FILE).write_text(card, "utf-8")
        (folder / LINEAGE_FILE).write_text(lineage.model_dump_json(indent=2), "utf-8")
        (folder / "recipe.yaml").write_text(recipe_yaml(lineage.pipeline, lineage.recipe), "utf-8")
        run_id = experiment.write(run)
        # The files go first, since the registry would accept a version without them.
        experiment.client.log_artifacts(run_id, str(folder), "model")

    tags = origin | {
        TRIAL_TAG: candidate.identity,
        "objective": lineage.objective,
        "val": str(lineage.metrics[lineage.objective]),
    }
    test_objective = f"test/{lineage.objective.removeprefix('val/')}"
    if test_objective in lineage.metrics:
        tags["test"] = str(lineage.metrics[test_objective])
    return registry.add(model, run_id, tags, card)
