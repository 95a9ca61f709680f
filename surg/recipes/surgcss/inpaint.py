"""The `inpaint` settings, and the stages that make and score backgrounds.

A source's trainings run first, as `inpaint-<training>`, then `inpaint`, then `inpaint-score`.
"""

import json
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from pydantic import Field, SerializeAsAny, create_model
from safetensors.torch import load_file

from surg.continual.protocol import Step
from surg.digests import derive_seed
from surg.engine.stage import Plan
from surg.errors import UserError
from surg.extras import require_extra
from surg.models.weights import fetch_pretrained, save_weights
from surg.pipeline.stage import Node, Stage, StageJob
from surg.rebalance.backgrounds import find_sources
from surg.rebalance.backgrounds.painting import before_and_after, make_backgrounds
from surg.rebalance.backgrounds.quality import (
    FeatureExtractor,
    find_classifier_weights,
    score_backgrounds,
)
from surg.rebalance.backgrounds.source import BackgroundSource, Files, Paint, Painter, Training
from surg.rebalance.base_frames import BaseFrames
from surg.recipes.decode import load_frames
from surg.settings import ExternalInput, Settings
from surg.training.device import Precision

BACKGROUNDS_FILE = "backgrounds.safetensors"
GENERATOR_FILE = "generator.safetensors"
SCORE_NODE = "inpaint-score"
SHEET_COLUMNS = 6  # how many examples a contact sheet in MLflow shows
TRAINED_ROLE = "trained/"  # a parent's role: this, followed by the training's name

SOURCES = find_sources()


class ScoreSettings(Settings):
    enabled: bool = False
    """Score the backgrounds by FID, IS and PSNR."""
    network: str = "resnet18.a1_in1k"
    """The timm classifier for FID and IS. Scores from different networks are not comparable."""
    weights: str | None = None
    """The network's weights: a safetensors file, a folder or a hub name. By default timm's."""
    frames: int = Field(100, ge=2)
    """The maximum number of validation frames to use as FID's reference and to measure PSNR on."""

    def metric_names(self) -> list[str]:
        return _score_names(self.network) if self.enabled else []


def _score_names(network: str) -> list[str]:
    return [f"backgrounds/fid/{network}", f"backgrounds/is/{network}", "backgrounds/psnr"]


class BaseInpaintSettings(Settings):
    """The settings that all sources share. `InpaintSettings` adds a section for each source."""

    source: str = "classical"
    count: int = Field(50, ge=1, le=10_000)
    """How many backgrounds to store, at most one from each frame of the base step."""
    margin: float = Field(0.03, ge=0, le=0.25)
    """The margin removed around each instrument, as a share of the frame's height."""
    score: ScoreSettings = ScoreSettings()

    def chosen_source(self) -> BackgroundSource:
        """Return the source that `source` names, with its settings if it has any."""
        return getattr(self, self.source, None) or SOURCES[self.source]()

    def check_installed(self) -> None:
        """Raise UserError if the chosen source or the scores need an extra that is missing."""
        self.chosen_source().check_installed()
        if self.score.enabled:
            require_extra("backgrounds", "inpaint.score", "torchmetrics")


def _create_inpaint_settings() -> type[BaseInpaintSettings]:
    """Create the settings class that has a section for each source with settings.

    All sections exist at once, so that a sweep can switch between sources under one preset.
    """
    fields: dict[str, Any] = {
        name: (source_class, source_class())
        for name, source_class in SOURCES.items()
        if source_class.model_fields
    }
    description = "Where instrument-free backgrounds come from."
    fields["source"] = (Literal[tuple(SOURCES)], Field("classical", description=description))
    return create_model(
        "InpaintSettings", __base__=BaseInpaintSettings, __module__=__name__, **fields
    )


if TYPE_CHECKING:
    InpaintSettings = BaseInpaintSettings
else:
    InpaintSettings = _create_inpaint_settings()


def _trained_files(job: StageJob) -> Files:
    """Return the weights of the trainings among the job's parents, by training name."""
    return {
        role.removeprefix(TRAINED_ROLE): entry.path(GENERATOR_FILE)
        for role, entry in job.parents.items()
        if role.startswith(TRAINED_ROLE)
    }


class TrainGenerator(Stage):
    """Runs one of a source's trainings.

    A generator can reproduce its training frames, so its weights are not logged to MLflow.
    """

    version = 1
    data_parallel = True

    kind: str  # the source's name, and the training's name and version
    training: SerializeAsAny[Training]
    step: Step
    margin: float
    seed: int
    precision: Precision

    def run(self, job: StageJob) -> None:
        base_frames = BaseFrames(load_frames(job), self.step, self.margin)
        context = job.training_context(self.seed, self.precision)
        trained = self.training.train(base_frames, _trained_files(job), context)
        save_weights(job.folder / GENERATOR_FILE, trained.weights, trained.facts)
        job.curves = trained.curves
        if trained.sheet is not None:
            job.show("before_and_after", trained.sheet)


class PainterStage(Stage):
    """The base of the stages that run a source's painter."""

    kind: str  # the source's name, and the painter's version
    painter: SerializeAsAny[Painter]
    margin: float
    seed: int
    precision: Precision

    def load_painter(self, job: StageJob) -> Paint:
        context = job.training_context(self.seed, self.precision)
        return self.painter.load(_trained_files(job), context)


class Inpaint(PainterStage):
    """Makes the backgrounds from the base step's frames."""

    version = 2

    step: Step
    count: int

    def run(self, job: StageJob) -> None:
        base_frames = BaseFrames(load_frames(job), self.step, self.margin)
        paint = self.load_painter(job)
        rng = np.random.default_rng(self.seed)
        backgrounds, examples = make_backgrounds(
            paint, base_frames, self.count, rng, job.report, example_count=SHEET_COLUMNS
        )
        save_weights(job.folder / BACKGROUNDS_FILE, {"pixels": torch.from_numpy(backgrounds)})
        job.show("before_and_after", before_and_after(examples))


class ScoreBackgrounds(PainterStage):
    """Scores the backgrounds by FID and IS, and the painter by PSNR.

    It is the only stage here that reads validation frames, and no other stage depends on it.
    """

    version = 1

    network: str
    weights: ExternalInput
    frames: int

    def run(self, job: StageJob) -> None:
        require_extra("backgrounds", "inpaint.score", "torchmetrics")  # a worker's node may lack it
        backgrounds = load_file(job.parents["inpaint"].path(BACKGROUNDS_FILE))["pixels"].numpy()
        weights = fetch_pretrained(self.weights)
        extractor = FeatureExtractor(self.network, weights, job.workspace.device)
        scores = score_backgrounds(
            backgrounds,
            self.load_painter(job),
            extractor,
            load_frames(job),
            max_frames=self.frames,
            margin=self.margin,
            seed=self.seed,
        )
        values = (scores.fid, scores.inception_score, scores.psnr)
        job.metrics |= dict(zip(_score_names(self.network), values, strict=True))
        details = {
            "network": self.network,
            "backgrounds": len(backgrounds),
            "reference_frames": scores.reference_count,
            "frames_with_holes": len(scores.filled),
        }
        job.view("scores.json").write_text(json.dumps(details | job.metrics, indent=2), "utf-8")
        job.show("tissue_holes", before_and_after(scores.filled[:SHEET_COLUMNS]))


def inpaint_plan(step: Step, settings: InpaintSettings, seed: int, precision: Precision) -> Plan:
    """Return the nodes that make backgrounds. The one named `inpaint` writes BACKGROUNDS_FILE."""
    source = settings.chosen_source()
    plan = []
    parents = {"data": "data"}  # each training is a parent of all the nodes after it
    for training in source.trainings():
        name = f"inpaint-{training.name}"
        train = TrainGenerator(
            kind=f"{settings.source} {training.name} {training.version}",
            training=training,
            step=step,
            margin=settings.margin if training.reads_holes else 0,
            seed=derive_seed(seed, "inpaint", training.name),
            precision=precision,
        )
        plan.append(Node(name, train, dict(parents)))
        parents[TRAINED_ROLE + training.name] = name

    painter = source.painter()
    painter_fields: dict[str, Any] = {
        "kind": f"{settings.source} {painter.version}",
        "painter": painter,
        "margin": settings.margin,
        "seed": derive_seed(seed, "inpaint"),
        "precision": precision if painter.needs_precision else "float32",
    }
    inpaint = Inpaint(step=step, count=settings.count, **painter_fields)
    plan.append(Node("inpaint", inpaint, parents))

    if settings.score.enabled:
        if settings.count < 2:
            raise UserError("inpaint.score needs two backgrounds or more. Raise inpaint.count.")
        score = ScoreBackgrounds(
            network=settings.score.network,
            weights=find_classifier_weights(settings.score.network, settings.score.weights),
            frames=settings.score.frames,
            **painter_fields,
        )
        plan.append(Node(SCORE_NODE, score, parents | {"inpaint": "inpaint"}))
    return plan
