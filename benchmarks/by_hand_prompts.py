"""A prompt trial as an expert would write it: the model stays loaded, each text is encoded once,
prompts go in batches, and only the location prompts that a frame needs are asked.

It runs the network again in every trial.
"""

from functools import partial
from pathlib import Path

import torch

from surg.data.store.catalog import dataset_by_id
from surg.data.store.frames import Frames
from surg.pipeline.loading import build_recipe
from surg.recipes.decode import FRAMES_FILE
from surg.recipes.rosis.planner import Planner
from surg.rosis.model.combine import QUADRANTS, class_maps, decide
from surg.rosis.model.prompter import NETWORK_FILE, TOKENIZER_FILE, Prompter
from surg.rosis.scoring import annotations, score


class PromptBench:
    def __init__(self, job):
        self.job, self.dataset = job, dataset_by_id(job["dataset_id"])
        self.frames = Frames(Path(job["saved"]["data"], FRAMES_FILE))
        self.rows = self.frames.rows("val")
        self.images = torch.from_numpy(self.frames.images(self.rows))
        self.truths = annotations(self.dataset, self.rows)
        files = (Path(job["saved"]["train"], name) for name in (NETWORK_FILE, TOKENIZER_FILE))
        self.prompter = Prompter.load(*files, torch.device("cpu"))

    def score(self, params):
        planner = Planner(build_recipe("rosis", self.job["values"] | params), self.dataset)
        result = score(
            self.assess(planner),
            self.truths,
            self.frames,
            self.rows,
            class_ids=planner.class_ids(self.dataset),
            threshold=planner.rule.mask_threshold,
            rules=planner.recipe.evaluate.rules,
        )
        return result.metrics["isi_iou"]

    def assess(self, planner):
        prompter, names, size = self.prompter, planner.names(), self.frames.size
        by_kind = [planner.wording.texts(names, kind).flat() for kind in planner.first_kinds]
        texts = prompter.read([text for row in zip(*by_kind, strict=True) for text in row])
        locations = prompter.read(planner.wording.texts(names, "location").flat())

        def locate(seen, classes, quadrants):
            prompts = classes * len(QUADRANTS) + quadrants
            return prompter.ask(seen, locations, torch.zeros_like(prompts), prompts)

        for image in self.images:
            answers = prompter.ask_all(seen := prompter.look(image[None]), texts)
            first = answers.each(lambda part: part[0].unflatten(0, (len(names), -1)))
            second = partial(locate, seen) if planner.refines else None
            decision = decide(first, second, planner.rule, size)
            yield class_maps(first, decision, size), decision.found
