"""The `predict`, `combine` and `evaluate` stages. Only the first runs a network."""

from collections.abc import Iterator
from functools import partial

import torch
from safetensors.torch import load_file
from torch import Tensor

from surg.data.store.catalog import dataset_by_id
from surg.metrics.counts import COUNTS_FILE
from surg.metrics.frame_iou import Rules
from surg.models.weights import save_weights
from surg.pipeline.stage import Stage, StageJob
from surg.recipes.decode import load_frames
from surg.rosis.model.combine import Decision, Rule, class_maps, decide
from surg.rosis.model.network import PromptOutput
from surg.rosis.model.prompter import NETWORK_FILE, TOKENIZER_FILE, Prompter
from surg.rosis.prompts import Kind, Texts
from surg.rosis.scoring import annotations, score
from surg.settings import ExternalInput

ANSWERS_FILE = "answers.safetensors"
DECISIONS_FILE = "decisions.safetensors"


class Predict(Stage):
    """Asks every frame of a split the prompts of one kind, and keeps the answers at stride 4."""

    version = 1

    split: str
    texts: Texts

    def run(self, job: StageJob) -> None:
        frames, model, device = load_frames(job), job.parents["model"], job.workspace.device
        prompter = job.workspace.get_or_load(
            ("prompter", model.digest),
            lambda: Prompter.load(model.path(NETWORK_FILE), model.path(TOKENIZER_FILE), device),
        )
        rows, text = frames.rows(self.split), prompter.read(self.texts.flat())
        batches = []
        for start in range(0, len(rows), prompter.pairs_per_batch):
            batch = rows[start : start + prompter.pairs_per_batch]
            seen = prompter.look(torch.from_numpy(frames.images(batch)))
            batches.append(prompter.ask_all(seen, text))
            job.report(job.name, start + len(batch), len(rows))
        answers = PromptOutput(*map(torch.cat, zip(*batches, strict=True)))
        by_class = answers.each(lambda part: part.unflatten(1, (len(self.texts.rows), -1)))
        save_weights(job.folder / ANSWERS_FILE, by_class._asdict())


def _answers(job: StageJob, kind: Kind) -> PromptOutput:
    """Frames × classes × prompts, from the parent whose role is `kind`."""
    path = job.parents[kind].path(ANSWERS_FILE)
    return job.workspace.get_or_load(("answers", path), lambda: PromptOutput(**load_file(path)))


def _first_passes(job: StageJob, kinds: tuple[Kind, ...]) -> Iterator[PromptOutput]:
    by_field = list(zip(*(_answers(job, kind) for kind in kinds), strict=True))
    for frame in range(len(by_field[0][0])):
        yield PromptOutput(*(torch.cat([part[frame] for part in parts], 1) for parts in by_field))


def _located(job: StageJob, frame: int, classes: Tensor, quadrants: Tensor) -> PromptOutput:
    return _answers(job, "location").each(lambda part: part[frame, classes, quadrants])


class Combine(Stage):
    """Keeps decisions alone: which classes are found, and which location prompts count.

    With a `location` parent there is a second pass.
    """

    version = 1
    light = True

    kinds: tuple[Kind, ...]
    rule: Rule
    size: tuple[int, int]

    def run(self, job: StageJob) -> None:
        found, quadrants = [], []
        for frame, first in enumerate(_first_passes(job, self.kinds)):
            locate = partial(_located, job, frame) if "location" in job.parents else None
            decision = decide(first, locate, self.rule, self.size)
            found.append(decision.found)
            quadrants.append(decision.quadrant)
        decisions = {"found": torch.stack(found), "quadrant": torch.stack(quadrants).char()}
        save_weights(job.folder / DECISIONS_FILE, decisions)


class EvaluatePrompts(Stage):
    version = 1
    key_name = "Evaluate"
    light = True

    dataset: ExternalInput  # for its masks at annotation resolution
    split: str
    kinds: tuple[Kind, ...]
    class_ids: tuple[int, ...]  # those that were prompted
    scored_ids: tuple[int, ...]  # those among them that count here
    threshold: float
    rules: Rules

    def run(self, job: StageJob) -> None:
        frames = load_frames(job)
        rows = frames.rows(self.split)
        truths = job.workspace.get_or_load(
            ("annotations", self.dataset.digest, rows.tobytes()),
            lambda: annotations(dataset_by_id(self.dataset.location), rows),
        )
        result = score(
            self._assessed(job, frames.size),
            truths,
            frames,
            rows,
            class_ids=self.scored_ids,
            threshold=self.threshold,
            rules=self.rules,
        )
        job.metrics |= {f"{self.split}/{name}": value for name, value in result.metrics.items()}
        job.show("overlays", result.sheet)
        counts = {name: torch.from_numpy(values) for name, values in result.counts.items()}
        save_weights(job.folder / COUNTS_FILE, counts)

    def _assessed(self, job: StageJob, size: tuple[int, int]) -> Iterator[tuple[Tensor, Tensor]]:
        decisions = load_file(job.parents["combine"].path(DECISIONS_FILE))
        scored = [self.class_ids.index(class_id) for class_id in self.scored_ids]
        for frame, first in enumerate(_first_passes(job, self.kinds)):
            found, quadrant = decisions["found"][frame], decisions["quadrant"][frame].long()
            located = torch.zeros_like(first.mask[:, 0])
            if "location" in job.parents:
                located = _located(job, frame, torch.arange(len(found)), quadrant).mask
            maps = class_maps(first, Decision(found, quadrant, located), size)
            yield maps[scored], found[scored]
