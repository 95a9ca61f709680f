"""The stages of the RoSIS recipe. Only `train` and `predict` run a network."""

from functools import partial

import torch
from safetensors.torch import load_file

from surg.data.store.catalog import dataset_by_id
from surg.data.store.frames import Frames
from surg.metrics.counts import COUNTS_FILE
from surg.metrics.frame_iou import ScoringRules
from surg.models.weights import save_weights
from surg.pipeline.stage import Stage, StageJob
from surg.recipes.decode import load_frames
from surg.rosis.cached_outputs import CachedOutputs, load_outputs, predict_split, save_outputs
from surg.rosis.encoders import TextEncoderFiles
from surg.rosis.initialisation import initial_predictor
from surg.rosis.model.combine import CombineRule
from surg.rosis.model.config import NetworkConfig
from surg.rosis.model.network import PromptOutput
from surg.rosis.model.predictor import NETWORK_FILE, TOKENIZER_FILE, PromptPredictor
from surg.rosis.prompts import ClassPrompts, PromptKind
from surg.rosis.sampling import PromptDataset, PromptSampling
from surg.rosis.scoring import load_annotations, score_predictions, validation_score
from surg.rosis.trainer import PromptLearner, PromptSchedule
from surg.settings import ExternalInput
from surg.training.device import Precision
from surg.training.loop import fit

OUTPUTS_FILE = "answers.safetensors"
DECISIONS_FILE = "decisions.safetensors"


class Train(Stage):
    """Trains a text-prompted network, and saves it with its tokenizer."""

    version = 1
    data_parallel = True
    prunable = True
    checkpoints = (NETWORK_FILE, TOKENIZER_FILE)

    blueprint: NetworkConfig  # the name is in the keys of cached stages
    swin: ExternalInput | None  # pretrained weights
    text_encoder: TextEncoderFiles | None
    vocabulary: tuple[str, ...]  # the texts whose words a random text encoder has tokens for
    class_ids: tuple[int, ...]
    texts: dict[PromptKind, ClassPrompts]
    negative_ratio: float
    foreground_weight: float
    sampling: PromptSampling
    schedule: PromptSchedule
    seed: int
    precision: Precision

    def build(self, frames: Frames) -> tuple[PromptPredictor, PromptLearner]:
        """Return the untrained model, and the learner that trains it."""
        dataset = PromptDataset(
            frames,
            self.class_ids,
            self.texts,
            self.sampling,
            negative_ratio=self.negative_ratio,
            all_kinds=self.blueprint.mix_prompts,
        )
        predictor = initial_predictor(self.blueprint, self.swin, self.text_encoder, self.vocabulary)
        first_kind_prompts = next(iter(self.texts.values()))
        validate = partial(validation_score, predictor, frames, first_kind_prompts, self.class_ids)
        learner = PromptLearner(predictor, dataset, self.schedule, self.foreground_weight, validate)
        return predictor, learner

    def run(self, job: StageJob) -> None:
        predictor, learner = self.build(load_frames(job))
        job.curves = fit(learner, self.schedule, job.training_context(self.seed, self.precision))
        predictor.save(job.folder)


class Predict(Stage):
    """Runs the prompts of one kind on every frame of a split, and saves the logits at stride 4."""

    version = 1

    split: str
    texts: ClassPrompts

    def run(self, job: StageJob) -> None:
        frames = load_frames(job)
        model = job.parents["model"]
        predictor = job.workspace.get_or_load(
            ("predictor", model.digest),
            lambda: PromptPredictor.load(
                model.path(NETWORK_FILE), model.path(TOKENIZER_FILE), job.workspace.device
            ),
        )
        report = partial(job.report, job.name)
        outputs = predict_split(predictor, frames, self.split, self.texts, report)
        save_outputs(job.folder / OUTPUTS_FILE, outputs)


class Combine(Stage):
    """Decides which classes are found in each frame, and which location prompts are used.

    It saves only those decisions, and no masks. With a `location` parent there is a second pass.
    """

    version = 1
    light = True

    kinds: tuple[PromptKind, ...]  # of the first pass
    rule: CombineRule
    size: tuple[int, int]

    def run(self, job: StageJob) -> None:
        decisions = _load_parent_outputs(job, self.kinds).decide(self.rule, self.size)
        save_weights(job.folder / DECISIONS_FILE, decisions)


class EvaluatePrompts(Stage):
    """Scores the label maps that follow from the cached outputs and decisions."""

    version = 1
    key_name = "Evaluate"
    light = True

    dataset: ExternalInput  # for its masks at annotation resolution
    split: str
    kinds: tuple[PromptKind, ...]  # of the first pass
    class_ids: tuple[int, ...]  # the classes that were prompted
    scored_ids: tuple[int, ...]  # those among them that are scored
    threshold: float
    rules: ScoringRules

    def run(self, job: StageJob) -> None:
        frames = load_frames(job)
        rows = frames.rows(self.split)
        annotations = job.workspace.get_or_load(
            ("annotations", self.dataset.digest, rows.tobytes()),
            lambda: load_annotations(dataset_by_id(self.dataset.location), rows),
        )
        outputs = _load_parent_outputs(job, self.kinds)
        decisions = load_file(job.parents["combine"].path(DECISIONS_FILE))
        scored_indices = [self.class_ids.index(class_id) for class_id in self.scored_ids]
        scores = score_predictions(
            outputs.predictions(decisions, frames.size, scored_indices),
            annotations,
            frames,
            rows,
            class_ids=self.scored_ids,
            threshold=self.threshold,
            rules=self.rules,
        )
        job.metrics |= scores.metrics_under(self.split)
        job.show("overlays", scores.overlays)
        counts = {name: torch.from_numpy(values) for name, values in scores.counts.items()}
        save_weights(job.folder / COUNTS_FILE, counts)


def _load_parent_outputs(job: StageJob, first_pass_kinds: tuple[PromptKind, ...]) -> CachedOutputs:
    """Load the outputs of the `predict` parents. Each one's role is its kind of prompt."""

    def load(kind: PromptKind) -> PromptOutput:
        path = job.parents[kind].path(OUTPUTS_FILE)
        return job.workspace.get_or_load(("outputs", path), lambda: load_outputs(path))

    first_pass = [load(kind) for kind in first_pass_kinds]
    location = load("location") if "location" in job.parents else None
    return CachedOutputs(first_pass, location)
