"""Runs SurgCSS trials as a hand-written script would, with the data and the model in memory.

It caches no features. It uses surg's network, losses and training loop, so a comparison with a
sweep measures only the work that the sweep avoids.
"""

from dataclasses import fields
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from surg.data.store.catalog import dataset_by_id
from surg.data.store.frames import Frames
from surg.models.build import BACKBONE_FILE, HEAD_FILE, load_model
from surg.models.network import upsample
from surg.pipeline.loading import build_recipe
from surg.rebalance.blend import Blender, majority_classes
from surg.rebalance.compose import Backgrounds, Composer, Composites
from surg.rebalance.memory import Cutouts
from surg.rebalance.trainer import RebalanceLearner, encode_composites
from surg.recipes.decode import FRAMES_FILE
from surg.recipes.surgcss.inpaint import BACKGROUNDS_FILE
from surg.recipes.surgcss.memory import CUTOUTS_FILE
from surg.training.device import autocast
from surg.training.learner import TrainingContext
from surg.training.loop import fit

BATCH_SIZE = 8
CPU = torch.device("cpu")


class UncachedLearner(RebalanceLearner):
    """Rebalances the head, and runs the backbone again for every batch."""

    def __init__(self, model, composites, count, stage):
        super().__init__(model.head, [], count, stage.channels, stage.schedule)
        self._encode = lambda batch: encode_composites(model, batch, stage.precision)
        self._composites = composites

    def batch(self, indices, rng):
        tensors = [getattr(self._composites, field.name)[indices] for field in fields(Composites)]
        self._chunks = [self._encode(Composites(*tensors))]
        return super().batch(np.arange(len(indices)), rng)


class SurgCSSBench:
    """Scores DWF and CDL configurations, starting from the stages that the job has saved."""

    def __init__(self, job):
        self.job = job
        self.saved = {name: Path(path) for name, path in job["saved"].items()}
        frames = Frames(self.saved["data"] / FRAMES_FILE)
        rows = frames.rows("val")
        self.images = torch.from_numpy(frames.images(rows))
        self.masks = torch.from_numpy(frames.masks(rows)).long()
        self.class_count = len(frames.classes)
        folder = self.saved["model"]
        self.model = load_model(folder / BACKBONE_FILE, folder / HEAD_FILE, CPU)
        self.original = load_file(folder / HEAD_FILE)
        if "rebalance" in self.saved:
            self.rebalanced = load_file(self.saved["rebalance"] / HEAD_FILE)
        self.blended = {}  # the last blended set, which a CDL search never makes again

    def score(self, params):
        recipe = build_recipe("surgcss", self.job["values"] | params)
        if any(not key.startswith("fuse.") for key in params):
            self.rebalanced = self.rebalance(recipe)
        self.model.head.load_state_dict(self.fuse(recipe.fuse))
        return self.miou()

    def fuse(self, settings):
        """Return the rebalanced weights, with the most changed ones moved back (DWF)."""
        names = [name for name, _ in self.model.head.named_parameters()]
        changes = {name: self.original[name] - self.rebalanced[name] for name in names}
        sizes = torch.cat([change.abs().flatten() for change in changes.values()])
        fused_count = max(1, round(settings.top_k * len(sizes)))
        threshold = sizes.kthvalue(len(sizes) + 1 - fused_count).values
        strength = 1.0 if settings.mode == "replace" else settings.strength
        return self.rebalanced | {
            name: self.rebalanced[name] + strength * change * (change.abs() >= threshold)
            for name, change in changes.items()
        }

    @torch.inference_mode()
    def miou(self):
        count = self.class_count
        confusion = torch.zeros(256 * count, dtype=torch.long)
        batches = zip(self.images.split(BATCH_SIZE), self.masks.split(BATCH_SIZE), strict=True)
        for images, masks in batches:
            logits = upsample(self.model(images).coarse_logits.contiguous(), masks.shape[1:])
            cells = masks * count + logits.argmax(1)  # batch × height × width
            confusion += torch.bincount(cells.flatten(), minlength=256 * count)
        confusion = confusion.view(256, count)[:count].double()  # truth × prediction, not ignored
        union = confusion.sum(0) + confusion.sum(1) - confusion.diag()
        ious = 100 * confusion.diag() / union
        return float(ious[confusion.sum(1) > 0].mean())

    def rebalance(self, recipe):
        """Train the original head on composites, and return its weights."""
        plan = recipe.plan(dataset_by_id(self.job["dataset_id"]), self.job["precision"])
        stages = {node.name: node.stage for node in plan}
        self.model.head.load_state_dict(self.original)
        blend = stages["blend"]
        if blend not in self.blended:
            self.blended = {blend: self.blend(blend)}
        stage = stages["rebalance"]
        learner = UncachedLearner(self.model, *self.blended[blend], stage)
        fit(learner, stage.schedule, TrainingContext(seed=stage.seed, precision=stage.precision))
        return {name: value.clone() for name, value in self.model.head.state_dict().items()}

    @torch.no_grad()
    def blend(self, stage):
        """Return all composites, rendered, and the number of samples."""
        cutouts = Cutouts.from_tensors(load_file(self.saved["memory"] / CUTOUTS_FILE))
        backgrounds = Backgrounds(**load_file(self.saved["inpaint"] / BACKGROUNDS_FILE))
        composer = Composer(cutouts, backgrounds, CPU)

        def probe(placements):
            with autocast(CPU, stage.precision):
                return majority_classes(self.model, stage.channels, composer.render(placements))

        blender = Blender(composer, stage.settings, stage.seed)
        chunks = blender.place(probe if stage.precision else None).chunks()
        parts = [composer.render(chunk) for chunk in chunks]
        joined = (torch.cat([getattr(part, f.name) for part in parts]) for f in fields(Composites))
        return Composites(*joined), blender.sample_count
