"""The `train` stage."""

from functools import partial

from surg.data.store.frames import Frames
from surg.pipeline.stage import Stage, StageJob
from surg.recipes.decode import load_frames
from surg.rosis.encoders import TextEncoder
from surg.rosis.model.blueprint import NetworkConfig
from surg.rosis.model.prompter import NETWORK_FILE, TOKENIZER_FILE, Prompter
from surg.rosis.pairs import Pairs, Sampling
from surg.rosis.prompts import Kind, Texts
from surg.rosis.scoring import quick_score
from surg.rosis.start import new_prompter
from surg.rosis.trainer import PromptLearner, PromptSchedule
from surg.settings import ExternalInput
from surg.training.device import Precision
from surg.training.loop import fit


class Train(Stage):
    version = 1
    data_parallel = True
    checkpoints = (NETWORK_FILE, TOKENIZER_FILE)

    blueprint: NetworkConfig
    swin: ExternalInput | None
    text_encoder: TextEncoder | None
    vocabulary: tuple[str, ...]  # texts whose words an untrained text encoder has tokens for
    class_ids: tuple[int, ...]
    texts: dict[Kind, Texts]
    negative_ratio: float
    foreground_weight: float
    sampling: Sampling
    schedule: PromptSchedule
    seed: int
    precision: Precision

    def prepare(self, frames: Frames) -> tuple[Prompter, PromptLearner]:
        pairs = Pairs(
            frames,
            self.class_ids,
            self.texts,
            self.sampling,
            negative_ratio=self.negative_ratio,
            every_kind=self.blueprint.mix_prompts,
        )
        prompter = new_prompter(self.blueprint, self.swin, self.text_encoder, self.vocabulary)
        first_kind = next(iter(self.texts.values()))
        validate = partial(quick_score, prompter, frames, first_kind, self.class_ids)
        learner = PromptLearner(prompter, pairs, self.schedule, self.foreground_weight, validate)
        return prompter, learner

    def run(self, job: StageJob) -> None:
        prompter, learner = self.prepare(load_frames(job))
        job.curves = fit(learner, self.schedule, job.training_context(self.seed, self.precision))
        prompter.save(job.folder)
