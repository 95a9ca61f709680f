"""The stages that make backgrounds: a source's trainings, `inpaint`, and `inpaint-score`."""

import json
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from pydantic import Field, SerializeAsAny, create_model
from safetensors.torch import load_file

from surg.continual.protocol import Step
from surg.digests import derive_seed
from surg.engine.stage import Plan
from surg.errors import UserError, suggest
from surg.extras import require_extra
from surg.models.weights import fetch_pretrained, pretrained_source, save_weights
from surg.pipeline.stage import Node, Stage, StageJob
from surg.rebalance.backgrounds import find_sources, quality
from surg.rebalance.backgrounds.making import before_and_after, make_backgrounds
from surg.rebalance.backgrounds.source import BackgroundSource, Files, Paint, Painter, Training
from surg.rebalance.base_frames import BaseFrames
from surg.recipes.decode import load_frames
from surg.settings import ExternalInput, Settings
from surg.training.device import Precision

BACKGROUNDS_FILE = "backgrounds.safetensors"
GENERATOR_FILE = "generator.safetensors"
SCORE_NODE = "inpaint-score"
SHEET_COLUMNS = 6
TRAINED_ROLE = "trained/"  # followed by the training's name

SOURCES = find_sources()


class ScoreSettings(Settings):
    enabled: bool = False
    """Score the backgrounds by FID, IS and PSNR."""
    network: str = "resnet18.a1_in1k"
    """The timm classifier behind FID and IS. Figures of different networks do not compare."""
    weights: str | None = None
    """A safetensors file, folder or hub name. By default timm's, for the network."""
    frames: int = Field(100, ge=2)
    """The most validation frames that serve as FID's reference and get PSNR's holes."""

    def weights_source(self) -> ExternalInput:
        import timm

        if not timm.is_model(self.network):
            raise UserError(
                f"inpaint.score.network: timm has no network '{self.network}'. "
                + suggest(self.network, timm.list_models(pretrained=True))
            )
        try:
            published = timm.models.get_pretrained_cfg(self.network)
        except RuntimeError as error:
            tags = timm.list_pretrained(f"{self.network.partition('.')[0]}.*")
            raise UserError(
                f"inpaint.score.network: '{self.network}' has an unknown tag. "
                + suggest(self.network, tags)
            ) from error
        if not (location := self.weights or (published and published.hf_hub_id)):
            raise UserError(f"timm has no weights for '{self.network}'. Set inpaint.score.weights.")
        try:
            return pretrained_source(location)
        except UserError as error:
            raise UserError(f"inpaint.score.weights: {error}") from error

    def metric_names(self) -> list[str]:
        return _score_names(self.network) if self.enabled else []


def _score_names(network: str) -> list[str]:
    return [f"backgrounds/fid/{network}", f"backgrounds/is/{network}", "backgrounds/psnr"]


class CommonSettings(Settings):
    source: str = "classical"
    count: int = Field(50, ge=1, le=10_000)
    """Backgrounds kept, at most one from each frame of the base step."""
    margin: float = Field(0.03, ge=0, le=0.25)
    """Removed around each instrument, as a share of the frame's height."""
    score: ScoreSettings = ScoreSettings()

    def chosen(self) -> BackgroundSource:
        return getattr(self, self.source, None) or SOURCES[self.source]()

    def check_installed(self) -> None:
        """Raise UserError if the chosen source or the scores need an extra that is missing."""
        self.chosen().check_installed()
        if self.score.enabled:
            require_extra("backgrounds", "inpaint.score", "torchmetrics")


def _with_source_sections() -> type[CommonSettings]:
    """Each source keeps a section, so that a sweep can switch between them under one preset."""
    fields: dict[str, Any] = {
        name: (kind, kind()) for name, kind in SOURCES.items() if kind.model_fields
    }
    about = "Where instrument-free backgrounds come from."
    fields["source"] = (Literal[tuple(SOURCES)], Field("classical", description=about))
    return create_model("InpaintSettings", __base__=CommonSettings, __module__=__name__, **fields)


if TYPE_CHECKING:
    InpaintSettings = CommonSettings
else:
    InpaintSettings = _with_source_sections()


def _trained_files(job: StageJob) -> Files:
    return {
        role.removeprefix(TRAINED_ROLE): entry.path(GENERATOR_FILE)
        for role, entry in job.parents.items()
        if role.startswith(TRAINED_ROLE)
    }


class TrainGenerator(Stage):
    """A generator can reproduce the frames that it saw, so MLflow does not keep its weights."""

    version = 1
    data_parallel = True

    kind: str  # with its version
    training: SerializeAsAny[Training]
    step: Step
    margin: float
    seed: int
    precision: Precision

    def run(self, job: StageJob) -> None:
        scenes = BaseFrames(load_frames(job), self.step, self.margin)
        session = job.training_context(self.seed, self.precision)
        trained = self.training.train(scenes, _trained_files(job), session)
        save_weights(job.folder / GENERATOR_FILE, trained.weights, trained.facts)
        job.curves = trained.curves
        if trained.sheet is not None:
            job.show("before_and_after", trained.sheet)


class Painting(Stage):
    kind: str  # with its version
    painter: SerializeAsAny[Painter]
    margin: float
    seed: int
    precision: Precision

    def load_painter(self, job: StageJob) -> Paint:
        return self.painter.load(
            _trained_files(job), job.training_context(self.seed, self.precision)
        )


class Inpaint(Painting):
    version = 2

    step: Step
    count: int

    def run(self, job: StageJob) -> None:
        scenes = BaseFrames(load_frames(job), self.step, self.margin)
        rng = np.random.default_rng(self.seed)
        made = make_backgrounds(self.load_painter(job), scenes, self.count, rng, job.report)
        shown = list(islice(made, SHEET_COLUMNS))
        picture = np.dtype((np.uint8, shown[0].after.shape))
        pixels = np.fromiter((one.after for one in chain(shown, made)), picture)
        save_weights(job.folder / BACKGROUNDS_FILE, {"pixels": torch.from_numpy(pixels)})
        job.show("before_and_after", before_and_after(shown))


class ScoreBackgrounds(Painting):
    """The one stage here that reads validation frames. No other stage depends on it."""

    version = 1

    network: str
    weights: ExternalInput
    frames: int

    def run(self, job: StageJob) -> None:
        require_extra("backgrounds", "inpaint.score", "torchmetrics")  # a worker's node may lack it
        frames, rng = load_frames(job), np.random.default_rng(self.seed)
        rows = quality.reference_rows(frames, self.frames, rng)
        backgrounds = load_file(job.parents["inpaint"].path(BACKGROUNDS_FILE))["pixels"].numpy()
        if min(len(rows), len(backgrounds)) < 2:
            raise UserError(
                "FID needs at least two validation frames and two backgrounds, and there are "
                f"{len(rows)} and {len(backgrounds)}. Set inpaint.score.enabled=false."
            )
        judge = quality.FeatureExtractor(
            self.network, fetch_pretrained(self.weights), job.workspace.device
        )
        real, _ = judge.features_and_logits(frames.images(rows))
        made, logits = judge.features_and_logits(backgrounds)
        paint = self.load_painter(job)
        filled = quality.fill_tissue_holes(paint, frames, rows, self.margin, self.seed)
        scores = (
            quality.frechet_distance(real, made),
            quality.inception_score(logits),
            quality.hole_psnr(filled),
        )
        job.metrics |= dict(zip(_score_names(self.network), scores, strict=True))
        method = {
            "network": self.network,
            "backgrounds": len(backgrounds),
            "reference_frames": len(rows),
            "frames_with_holes": len(filled),
        }
        job.view("scores.json").write_text(json.dumps(method | job.metrics, indent=2), "utf-8")
        job.show("tissue_holes", before_and_after(filled[:SHEET_COLUMNS]))


def inpaint_plan(step: Step, settings: InpaintSettings, seed: int, precision: Precision) -> Plan:
    """Among these stages is `inpaint`, whose output is BACKGROUNDS_FILE."""
    source, plan, parents = settings.chosen(), [], {"data": "data"}
    for training in source.trainings():
        stage = TrainGenerator(
            kind=f"{settings.source} {training.name} {training.version}",
            training=training,
            step=step,
            margin=settings.margin if training.reads_holes else 0,
            seed=derive_seed(seed, "inpaint", training.name),
            precision=precision,
        )
        plan.append(Node(f"inpaint-{training.name}", stage, dict(parents)))
        parents[TRAINED_ROLE + training.name] = plan[-1].name
    painter = source.painter()
    painting: dict[str, Any] = {
        "kind": f"{settings.source} {painter.version}",
        "painter": painter,
        "margin": settings.margin,
        "seed": derive_seed(seed, "inpaint"),
        "precision": precision if painter.needs_precision else "float32",
    }
    plan.append(Node("inpaint", Inpaint(step=step, count=settings.count, **painting), parents))
    if (score := settings.score).enabled:
        if settings.count < 2:
            raise UserError("inpaint.score needs two backgrounds or more. Raise inpaint.count.")
        scoring = ScoreBackgrounds(
            network=score.network, weights=score.weights_source(), frames=score.frames, **painting
        )
        plan.append(Node(SCORE_NODE, scoring, parents | {"inpaint": "inpaint"}))
    return plan
