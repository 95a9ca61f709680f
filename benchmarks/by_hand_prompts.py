"""A prompt trial without surg's cache, as an expert would write it, to compare speed against.

The model stays loaded, each text is encoded once, prompts go in batches, and only the location
prompts that a frame needs are run. The network runs again in every trial.
"""

from functools import partial
from pathlib import Path

import torch

from surg.data.store.catalog import dataset_by_id
from surg.data.store.frames import Frames
from surg.pipeline.loading import build_recipe
from surg.recipes.decode import FRAMES_FILE
from surg.recipes.rosis.planner import RoSISPlanner
from surg.rosis.model.combine import QUADRANTS, combine_passes, decide_classes
from surg.rosis.model.predictor import NETWORK_FILE, TOKENIZER_FILE, PromptPredictor
from surg.rosis.scoring import load_annotations, score_predictions


class PromptBench:
    """Scores inference settings on one trained model, for `by_hand.py`."""

    def __init__(self, job):
        self.job = job
        self.dataset = dataset_by_id(job["dataset_id"])
        self.frames = Frames(Path(job["saved"]["data"], FRAMES_FILE))
        self.rows = self.frames.rows("val")
        self.images = torch.from_numpy(self.frames.images(self.rows))
        self.annotations = load_annotations(self.dataset, self.rows)
        trained = Path(job["saved"]["train"])
        self.predictor = PromptPredictor.load(
            trained / NETWORK_FILE, trained / TOKENIZER_FILE, torch.device("cpu")
        )

    def score(self, params):
        """Return a trial's ISINet IoU on the validation frames."""
        recipe = build_recipe("rosis", self.job["values"] | params)
        planner = RoSISPlanner(recipe, self.dataset)
        scores = score_predictions(
            self.predictions(planner),
            self.annotations,
            self.frames,
            self.rows,
            class_ids=planner.class_ids(self.dataset),
            threshold=planner.rule.mask_threshold,
            rules=recipe.evaluate.rules,
        )
        return scores.metrics["isi_iou"]

    def predictions(self, planner):
        """Yield each validation frame's prediction."""
        predictor, size = self.predictor, self.frames.size
        prompt_set, names = planner.prompt_set, planner.class_names
        by_class = prompt_set.first_pass_prompts(names, planner.first_pass_kinds)
        first_pass_text = predictor.encode_text([text for row in by_class for text in row])
        location_text = predictor.encode_text(prompt_set.class_prompts(names, "location").flat())

        def predict_locations(image_features, classes, quadrants):
            prompts = classes * len(QUADRANTS) + quadrants
            frames = torch.zeros_like(prompts)
            return predictor.predict_pairs(image_features, location_text, frames, prompts)

        for image in self.images:
            image_features = predictor.encode_images(image[None])
            output = predictor.predict_all_pairs(image_features, first_pass_text)
            first_pass = output.map(lambda logits: logits[0].unflatten(0, (len(names), -1)))
            second_pass = partial(predict_locations, image_features) if planner.refine else None
            decisions = decide_classes(first_pass, second_pass, planner.rule, size)
            yield combine_passes(first_pass, decisions, size)
