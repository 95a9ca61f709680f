"""Renders composites from a stage's parents `memory` and `backgrounds`, for the parent `model`."""

from functools import partial

import torch
from safetensors.torch import load_file
from torch import Tensor

from surg.pipeline.stage import StageJob
from surg.rebalance.compose import CHUNK_SIZE, Backgrounds, Composer, Composites, Placements
from surg.rebalance.feature_pasting import paste_cells
from surg.rebalance.memory import Cutouts
from surg.recipes.parents import backbone_digest, shared_parent_model
from surg.recipes.surgcss.inpaint import BACKGROUNDS_FILE
from surg.recipes.surgcss.memory import CUTOUTS_FILE
from surg.training.device import Precision, autocast
from surg.training.feature_cache import Chunk
from surg.training.stored_features import FrozenEncoder


def memory_digests(job: StageJob) -> tuple[str, str]:
    """Return the digests of the cut-outs and of the backgrounds."""
    return job.parents["memory"].digest, job.parents["backgrounds"].digest


def shared_composer(job: StageJob) -> Composer:
    """Return the worker's one composer for the parents' cut-outs and backgrounds."""

    def load() -> Composer:
        cutouts = Cutouts.from_tensors(load_file(job.parents["memory"].path(CUTOUTS_FILE)))
        backgrounds = Backgrounds(**load_file(job.parents["backgrounds"].path(BACKGROUNDS_FILE)))
        return Composer(cutouts, backgrounds, job.workspace.device)

    return job.workspace.get_or_load(("composer", *memory_digests(job)), load)


@torch.no_grad()
def background_maps(job: StageJob, precision: Precision) -> list[Chunk]:
    """Return the backbone's maps of the backgrounds, in chunks of CHUNK_SIZE."""
    device = job.workspace.device

    def encode(images: Tensor) -> Chunk:
        with autocast(device, precision):
            return tuple(shared_parent_model(job).backbone(images.to(device)))

    key = ("backgrounds", backbone_digest(job), job.parents["backgrounds"].digest, precision)
    batches = shared_composer(job).backgrounds.pixels.split(CHUNK_SIZE)
    return [
        job.workspace.features.get((*key, number), partial(encode, images))
        for number, images in enumerate(batches)
    ]


def render_for_model(job: StageJob, placements: Placements, precision: Precision) -> Composites:
    """Render composites. If the memory has features, paste those too, for the encoder to give."""
    composer = shared_composer(job)
    composites = composer.render(placements)
    stored_cells = composer.cutouts.cells
    if not stored_cells:
        return composites

    chunks = background_maps(job, precision)
    locations = [divmod(index, CHUNK_SIZE) for index in placements.background.tolist()]
    maps = []
    # Counted from the end, since the shrunken frames may come before the encoder's own maps.
    for index, cells in enumerate(stored_cells, start=-len(stored_cells)):
        backgrounds = torch.stack([chunks[chunk][index][row].cpu() for chunk, row in locations])
        maps.append(paste_cells(backgrounds, cells, placements, composites.pastes.cpu()))
    encoder = shared_parent_model(job).backbone
    assert isinstance(encoder, FrozenEncoder)
    encoder.expect(composites.images, maps)
    return composites
