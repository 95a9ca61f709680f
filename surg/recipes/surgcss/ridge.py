"""The stages of `incremental.method=ridge`, which solve for each step's classifier."""

import torch
from safetensors.torch import load_file

from surg.continual.methods.ridge import Ridge, fit_step
from surg.continual.protocol import Step
from surg.digests import derive_seed
from surg.engine.stage import Plan
from surg.models.build import HEAD_FILE, add_new_decoder, save_head
from surg.models.decoders.mlp import MLPDecoder
from surg.models.network import Decoder
from surg.models.settings import Architecture
from surg.models.weights import Weights, save_weights
from surg.pipeline.stage import Node, Stage, StageJob
from surg.recipes.decode import load_frames
from surg.recipes.features import frozen_encoder
from surg.recipes.parents import cached_feature_predictor, load_parent_head, score_and_log
from surg.training.learner import TrainingContext
from surg.training.stored_features import expect_rows

SUMS_FILE = "ridge_sums.safetensors"  # a promoted model has it too, so that it can be taught


class RidgeStep(Stage):
    """Adds a step's patches to the sums of the parent `model`, and solves for the classifier."""

    version = 1
    checkpoints = (HEAD_FILE, SUMS_FILE)

    step: Step
    base_count: int  # how many instruments count as old; see `score_split`
    options: Ridge.Config

    def run(self, job: StageJob) -> None:
        carried = load_file(job.parents["model"].path(SUMS_FILE))
        self.fit(job, load_parent_head(job, "model"), carried)

    def fit(self, job: StageJob, head: Decoder, carried: Weights) -> None:
        """Fit this step, starting from the previous one's head and sums. Then save and score it."""
        assert isinstance(head, MLPDecoder)
        device = job.workspace.device
        sums = fit_step(
            head.to(device).eval(),
            carried,
            config=self.options,
            step=self.step,
            frames=load_frames(job),
            stored_maps=frozen_encoder(job).stored_maps,
            context=TrainingContext(seed=0, device=device, label=job.name, report=job.report),
        )
        save_head(job.folder / HEAD_FILE, head)
        save_weights(job.folder / SUMS_FILE, sums)
        predict = cached_feature_predictor(job, head)
        score_and_log(job, predict, "val", self.step.channels, self.base_count)


class RidgeBase(RidgeStep):
    """Draws the random features, and fits the first classes."""

    seed: int

    def run(self, job: StageJob) -> None:
        frames = load_frames(job)
        example_rows = frames.rows("train")[:1]
        example = torch.from_numpy(frames.images(example_rows))
        encoder = frozen_encoder(job)
        expect_rows(encoder, example, example_rows)
        # Unvalidated, since ridge can be wider than a decoder that is trained.
        architecture = Architecture.model_construct(decoder="mlp", channels=self.options.features)
        model = add_new_decoder(encoder, architecture, len(self.step.channels), example)
        self.fit(job, model.head, carried={})


def ridge_base_node(step: Step, options: Ridge.Config, seed: int) -> Node:
    stage = RidgeBase(
        step=step,
        base_count=len(step.new),
        options=options.model_copy(update={"pseudo_labels": False}),  # there is no earlier model
        seed=derive_seed(seed, "base"),
    )
    return Node("base", stage, {"data": "data"})


def ridge_step_nodes(steps: list[Step], base_count: int, options: Ridge.Config) -> Plan:
    """Return a chain of nodes, one for each of these steps, that starts from the node `base`."""
    nodes: Plan = []
    for number, step in enumerate(steps, start=1):
        stage = RidgeStep(step=step, base_count=base_count, options=options)
        previous = nodes[-1].name if nodes else "base"
        nodes.append(Node(f"incremental-{number}", stage, {"data": "data", "model": previous}))
    return nodes
