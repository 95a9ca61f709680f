"""Promotion: prove a candidate from the very files to be registered, then register it."""

from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from surg.data.frames import Frames
from surg.data.store import Dataset
from surg.errors import StoppedError
from surg.pipeline.bundle import bundle_facts, native_metrics
from surg.pipeline.cache import Entry
from surg.pipeline.decode import FRAMES_FILE
from surg.pipeline.loader import load_segmenter
from surg.pipeline.recipe import Recipe
from surg.tracking.runs import Experiment, Run
from surg.tracking.stages import StageRuns
from surg.tracking.store import tracking_uri

CHAMPION = "champion"
# In points of the metric. Other devices round differently, which flips a few border pixels.
TOLERANCE = 0.05


@dataclass(frozen=True, kw_only=True)
class Candidate:
    sweep: str
    trial: int
    trial_run_id: str
    recipe: Recipe
    dataset: Dataset
    entries: dict[str, Entry]
    metric: str
    value: float  # as the sweep recorded it


@dataclass(frozen=True)
class Promoted:
    uri: str
    version: int
    trial: int
    metrics: dict[str, float]


def promote(candidate: Candidate, model: str) -> Promoted:
    with TemporaryDirectory() as scratch:
        (bundle := Path(scratch, "bundle")).mkdir()
        candidate.recipe.package(candidate.entries, candidate.dataset, bundle)
        metrics = _prove(candidate, bundle)
        _save_for_mlflow(bundle, Path(scratch, "model"))
        experiment = Experiment(candidate.sweep)
        run = Run(
            identity=f"promotion/{candidate.trial_run_id}",
            name=f"promoted trial {candidate.trial}",
            # Under another name, so that these do not sort among the trials' own.
            metrics={f"promoted/{name}": value for name, value in metrics.items()},
            tags={"trial.run_id": candidate.trial_run_id},
        )
        StageRuns().attach(run, candidate.entries)
        experiment.load(run.identity)
        run_id = experiment.write(run)
        experiment.client.log_artifacts(run_id, str(Path(scratch, "model")), "model")
    client = experiment.client
    if not client.search_registered_models(f"name = '{model}'"):
        client.create_registered_model(model)
    source = f"{client.get_run(run_id).info.artifact_uri}/model"
    version = client.create_model_version(model, source, run_id).version
    client.set_registered_model_alias(model, CHAMPION, version)
    return Promoted(f"models:/{model}@{CHAMPION}", int(version), candidate.trial, metrics)


def _prove(candidate: Candidate, bundle: Path) -> dict[str, float]:
    recipe, dataset, entries = candidate.recipe, candidate.dataset, candidate.entries
    segmenter, frames = load_segmenter(bundle), Frames(entries["data"].path(FRAMES_FILE))
    metrics = recipe.rescore(segmenter, entries, dataset, "val")
    # An objective that describes an earlier stage cannot be had from the final model.
    found = (recipe.metrics(entries) | metrics)[candidate.metric]
    if abs(found - candidate.value) > TOLERANCE:
        raise StoppedError(
            f"Trial {candidate.trial} was recorded with {candidate.metric} {candidate.value:.2f}, "
            f"but its model scores {found:.2f}. Nothing was registered. If its stages were removed "
            "from the cache and trained again on another device, run the sweep under a new name."
        )
    metrics |= native_metrics(segmenter, dataset, frames, "val")
    if len(frames.rows("test")):
        metrics |= recipe.rescore(segmenter, entries, dataset, "test")
        metrics |= native_metrics(segmenter, dataset, frames, "test")
    return metrics


def _save_for_mlflow(bundle: Path, path: Path) -> None:
    import mlflow
    from mlflow.models import ModelSignature
    from mlflow.types import Schema, TensorSpec

    mlflow.set_tracking_uri(tracking_uri())  # it would otherwise make a store in the working folder
    packages = ["mlflow", *bundle_facts(bundle)["requirements"]]
    mlflow.pyfunc.save_model(
        str(path),
        python_model=str(Path(__file__).with_name("served.py")),
        artifacts={"bundle": str(bundle)},
        signature=ModelSignature(
            Schema([TensorSpec(np.dtype(np.uint8), (-1, -1, -1, 3))]),
            Schema([TensorSpec(np.dtype(np.uint8), (-1, -1, -1))]),
        ),
        pip_requirements=[f"{name}=={metadata.version(name).split('+')[0]}" for name in packages],
    )
