"""One contract for every family and every ablation."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from surg.data.store.frames import Frames
from surg.pipeline.runner import Runner
from surg.recipes.decode import FRAMES_FILE
from surg.rosis.model.prompter import NETWORK_FILE, TOKENIZER_FILE, Prompter, build_network
from surg.rosis.model.text import tokenise
from surg.training.learner import TrainingContext
from surg.training.loop import fit
from tests.rosis.bars import recipe_with

VARIANTS = {
    "rosis": {},
    "layer norm": {"norm": "layer"},
    "lavt": {"family": "lavt"},
    "refsegformer": {"family": "refsegformer"},
    "refsegformer as printed": {"family": "refsegformer", "words_attend": True},
    "tpsis": {"family": "tpsis"},
    "tpsis in full": {"family": "tpsis", "mix_prompts": True, "reconstruction": True},
    "vltf": {"fusion": "vltf", "gate": False},
    "pwam": {"fusion": "pwam"},
    "base": {"tokens": "none", "existence": "tokens"},
    "raw language": {"tokens": "none"},
    "spatial tokens": {"tokens": "spatial"},
}
TEXTS = ["The hook", "The grasper on the left top", "a word never seen"]


@pytest.fixture
def prepare(bars):
    def prepare(values):
        data, train, *_ = recipe_with(values).plan(bars, "float32")
        frames = Frames(Runner().run([data]).entries["data"].path(FRAMES_FILE))
        torch.manual_seed(0)
        return *train.stage.prepare(frames), train.stage.schedule

    return prepare


def first_batch(learner, count=4):
    return learner.batch(np.arange(count), np.random.default_rng(0))


@pytest.mark.parametrize("variant", VARIANTS)
def test_contract(prepare, variant, tmp_path):
    prompter, learner, schedule = prepare({f"model.{k}": v for k, v in VARIANTS[variant].items()})
    fit(learner, schedule, TrainingContext(seed=0, precision="bfloat16"))

    # Whatever trains has a gradient, which data-parallel training needs; ignored pixels are safe.
    batch = first_batch(learner.train())
    for labels in (torch.full_like(batch["labels"], 255), batch["labels"]):
        learner.zero_grad()
        sum(learner.losses(batch | {"labels": labels}).values()).backward()
        for name, weight in learner.named_parameters():
            assert not weight.requires_grad or weight.grad.isfinite().all(), name
    assert np.isfinite(learner.eval().validate())

    # Sharing, batching and padding give what one pass per pair gives.
    images = batch["images"][:3]
    shared = prompter.ask_all(prompter.look(images), prompter.read(TEXTS))
    assert shared.mask.shape == (3, 3, 8, 16)
    for frame, prompt in [(0, 0), (2, 1), (1, 2)]:
        tokens, real = tokenise(prompter.tokenizer, [TEXTS[prompt]])
        with torch.no_grad():
            alone = prompter.network(images[[frame]], tokens[None], real[None])
        for ours, theirs in zip(shared, alone, strict=True):
            torch.testing.assert_close(
                ours[frame, prompt].float(), theirs[0, 0], atol=1e-3, rtol=1e-3
            )
    assert not torch.equal(shared.mask[:, 0], shared.mask[:, 1])

    prompter.save(tmp_path)
    loaded = Prompter.load(tmp_path / NETWORK_FILE, tmp_path / TOKENIZER_FILE, torch.device("cpu"))
    again = loaded.ask_all(loaded.look(images), loaded.read(TEXTS))
    assert all(map(torch.equal, again, shared))


def test_every_variant_is_another_network():
    recipes = (recipe_with({f"model.{k}": v for k, v in own.items()}) for own in VARIANTS.values())
    assert len({str(recipe.model.blueprint((32, 64))) for recipe in recipes}) == len(VARIANTS)


def test_the_loss_is_the_published_one(prepare):
    _, learner, _ = prepare({"train.mask_weight": 2, "train.negative_weight": 0.4})
    batch = first_batch(learner.eval())
    batch["labels"][:, :4] = 255
    prompts = batch["prompts"]
    answer = learner.network(batch["images"], learner.tokens[prompts], learner.real[prompts])
    chance = F.interpolate(answer.mask, (32, 64), mode="bilinear").sigmoid()[..., 4:, :]
    target = batch["labels"][:, None, 4:] == batch["classes"][..., None, None]
    positive = target.flatten(2).any(2)
    errors = -torch.where(target, chance, 1 - chance).log()
    existence = F.binary_cross_entropy(answer.existence.sigmoid(), positive.float())
    expected = existence + 2 * (errors[positive].mean() + 0.4 * errors[~positive].mean())
    torch.testing.assert_close(sum(learner.losses(batch).values()), expected)


def test_refsegformers_existence_loss_trains_its_head_alone(prepare):
    _, learner, _ = prepare({"model.family": "refsegformer"})
    learner.losses(first_batch(learner))["existence"].backward()
    reached = {
        n.split(".")[1] for n, weight in learner.named_parameters() if weight.grad is not None
    }
    assert reached == {"existence"}


def test_encoder_norms_and_position_biases_do_not_decay(prepare):
    _, learner, _ = prepare({"train.encoder_lr_scale": 0.25})
    groups = {id(w): group for group in learner.parameter_groups() for w in group.parameters}
    block = learner.network.image_encoder.layers[0].blocks[0]
    weights = block.norm1.weight, block.attn.relative_position_bias_table, block.attn.qkv.weight
    assert [groups[id(weight)].weight_decay for weight in weights] == [False, False, True]
    assert groups[id(weights[2])].lr_scale == 0.25


def test_the_paper_preset_has_the_published_shapes():
    recipe = recipe_with(preset="paper")
    with torch.device("meta"):
        network = build_network(recipe.model.blueprint(recipe.data.size))  # BERT-base by default
        shapes = []
        network.decoder.register_forward_hook(
            lambda _, given, out: shapes.extend([*given[0], *out])
        )
        tokens = torch.zeros(1, 1, 9, dtype=torch.long)
        answer = network(torch.zeros(1, 480, 480, 3), tokens, tokens.bool())
    expected = [(128, 120), (256, 60), (512, 30), (1024, 15), (256, 120), (256, 15)]
    assert [tuple(maps.shape[1:3]) for maps in shapes] == expected
    assert answer.mask.shape == (1, 1, 120, 120)
    assert network.fusions["3"].queries.shape == (1, 20, 1024)
    assert len(network.decoder.layers) == 6
