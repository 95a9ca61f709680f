"""Promotes a trial: packages its model, scores the packaged files, and registers them."""

import math
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from surg import __version__
from surg.data.phantom import PHANTOM_WARNING, is_phantom
from surg.digests import json_digest
from surg.engine.dotted_keys import recipe_yaml
from surg.errors import UserError
from surg.inference.bundle import open_bundle, read_bundle_metadata
from surg.inference.latency import latency_ms
from surg.inference.native_scores import native_metrics, split_digest
from surg.pipeline.loading import recipe_values
from surg.pipeline.runner import Runner
from surg.progress import ReportProgress, ignore_progress
from surg.recipes.surgcss.base_recipe import ClassIncrementalRecipe
from surg.registry.candidate import Candidate
from surg.registry.guard import reason_to_refuse
from surg.registry.lineage import LINEAGE_FILE, Lineage, ModelForm
from surg.registry.mlflow_model import save_mlflow_model
from surg.registry.model_card import CARD_FILE, model_card
from surg.registry.teaching import store_memory
from surg.registry.versions import (
    CHAMPION,
    TRIAL_TAG,
    Registry,
    Version,
    locked_registry,
)
from surg.tracking.runs import Experiment, Run

# An experiment of its own, so that deleting a sweep's experiment deletes no model.
MODELS_EXPERIMENT = "surg models"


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
    members: list[int]  # of an ensemble: the trial of each model
    forms: list[dict[str, Any]]  # of a cross-validated trial: as promoted, and the alternative
    verdict: dict[str, Any] | None = None  # against the baseline, on the test split


def promote(
    candidate: Candidate,
    model: str,
    alias: str = CHAMPION,
    *,
    force: bool = False,
    alternative: Candidate | None = None,
    report: ReportProgress = ignore_progress,
) -> Promoted:
    """Register a trial's model as a new version of `model`, and give it the alias.

    If the trial has a version already, only the alias moves. The card compares it with
    `alternative`: an ensemble with its single model, or the other way round.

    Raises:
        UserError: It is worse than the version with the alias, or the two cannot be compared.
            Or it predicts only background. `force` skips these checks.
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
            with candidate.packaged() as (bundle, segmenter):
                metrics, objective_scores_model = candidate.validate(segmenter, report, force=force)
                lineage = _build_lineage(candidate, bundle, metrics, objective_scores_model)
                # Before the test split is scored, so that a refused model reveals no test score.
                _check_may_replace(registry, lineage, current, alias)
                lineage.metrics |= _test_scores(candidate, segmenter, report)
                if alternative:
                    lineage.forms = [_describe_form(candidate), _describe_form(alternative)]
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
        members=lineage.members,
        forms=[form.model_dump() for form in lineage.forms],
    )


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
        validation_digest=split_digest(dataset, candidate.frames(), "val"),
        scoring_digest=json_digest([size, evaluate_stage.model_dump(mode="json")]),
        objective=candidate.metric,
        higher_is_better=candidate.higher_is_better,
        objective_scores_model=objective_scores_model,
        metrics=_only_finite(metrics),
        members=candidate.members,
        remarks=phantom_remarks + recipe.remarks(dataset),
    )


def _test_scores(candidate: Candidate, segmenter: Any, report: ReportProgress) -> dict[str, float]:
    """Return the packaged model's test metrics. There are none without a test split."""
    dataset = candidate.dataset
    frames = candidate.frames()
    if not len(frames.rows("test")):
        return {}
    scores, _counts = candidate.score(segmenter, "test")
    return _only_finite(scores | native_metrics(segmenter, dataset, frames, "test", report))


def _describe_form(candidate: Candidate) -> ModelForm:
    """Return the scores and the latency of an ensemble or a single model."""
    has_test = len(candidate.frames().rows("test")) > 0
    with candidate.packaged() as (bundle, segmenter):
        scores = candidate.score(segmenter, "val")[0]
        name = candidate.metric if candidate.metric in scores else "val/miou"
        name = name.removeprefix("val/")
        test_scores = _only_finite(candidate.score(segmenter, "test")[0]) if has_test else {}
        return ModelForm(
            models=len(candidate.members) or 1,
            metric=name,
            validation=scores[f"val/{name}"],
            test=test_scores.get(f"test/{name}"),
            latency_ms=latency_ms(open_bundle(bundle), candidate.dataset),  # which reuses nothing
            device=segmenter.device.type,
        )


def _only_finite(metrics: Mapping[str, float]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if math.isfinite(value)}


def _add_memory(lineage: Lineage, candidate: Candidate, report: ReportProgress) -> None:
    """Store the model's memory and record it in the lineage, or record why it has none."""
    if candidate.members:
        if isinstance(candidate.recipe, ClassIncrementalRecipe):
            lineage.remarks.append("An ensemble cannot be taught. To teach, promote with --single.")
        return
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
