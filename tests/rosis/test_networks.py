"""Tests that every family and ablation must pass, and tests of the published details."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from surg.data.store.frames import Frames
from surg.pipeline.runner import Runner
from surg.recipes.decode import FRAMES_FILE
from surg.rosis.model.predictor import NETWORK_FILE, TOKENIZER_FILE, PromptPredictor, build_network
from surg.rosis.model.text import tokenise_batch
from surg.training.learner import TrainingContext
from surg.training.loop import fit
from tests.rosis.bars import recipe_with

VARIANTS = {
    "rosis": {},
    "layer norm": {"norm": "layer"},
    "lavt": {"family": "lavt"},
    "refsegformer": {"family": "refsegformer"},
    "refsegformer as in its paper": {"family": "refsegformer", "words_attend": True},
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
def build(bars):
    """Return a function that gives the untrained predictor, its learner and its schedule."""

    def build(values):
        data, train, *_ = recipe_with(values).plan(bars, "float32")
        frames = Frames(Runner().run([data]).entries["data"].path(FRAMES_FILE))
        torch.manual_seed(0)
        return *train.stage.build(frames), train.stage.schedule

    return build


def settings_of(variant):
    return {f"model.{name}": value for name, value in VARIANTS[variant].items()}


def first_batch(learner, count=4):
    return learner.batch(np.arange(count), np.random.default_rng(0))


@pytest.mark.parametrize("variant", VARIANTS)
def test_training_batched_inference_and_reloading(build, variant, tmp_path):
    predictor, learner, schedule = build(settings_of(variant))
    fit(learner, schedule, TrainingContext(seed=0, precision="bfloat16"))

    # Data-parallel training needs a gradient for every trained weight, even with no valid pixel.
    batch = first_batch(learner.train())
    for labels in (torch.full_like(batch["labels"], 255), batch["labels"]):
        learner.zero_grad()
        sum(learner.losses(batch | {"labels": labels}).values()).backward()
        for name, weight in learner.named_parameters():
            assert not weight.requires_grad or weight.grad.isfinite().all(), name
    assert np.isfinite(learner.eval().validate())

    # Shared features, batching and padding give the same outputs as one forward pass per pair.
    images = batch["images"][:3]
    batched = predictor.predict_all_pairs(
        predictor.encode_images(images), predictor.encode_text(TEXTS)
    )
    assert batched.mask.shape == (3, 3, 8, 16)
    for frame, prompt in [(0, 0), (2, 1), (1, 2)]:
        tokens, token_mask = tokenise_batch(predictor.tokenizer, [TEXTS[prompt]])
        with torch.no_grad():
            single = predictor.network(images[[frame]], tokens[None], token_mask[None])
        for ours, theirs in zip(batched, single, strict=True):
            torch.testing.assert_close(
                ours[frame, prompt].float(), theirs[0, 0], atol=1e-3, rtol=1e-3
            )
    assert not torch.equal(batched.mask[:, 0], batched.mask[:, 1])

    predictor.save(tmp_path)
    loaded = PromptPredictor.load(
        tmp_path / NETWORK_FILE, tmp_path / TOKENIZER_FILE, torch.device("cpu")
    )
    reloaded = loaded.predict_all_pairs(loaded.encode_images(images), loaded.encode_text(TEXTS))
    assert all(map(torch.equal, reloaded, batched))


def test_every_variant_is_a_different_network():
    recipes = [recipe_with(settings_of(variant)) for variant in VARIANTS]
    configs = {str(recipe.model.network_config((32, 64))) for recipe in recipes}
    assert len(configs) == len(VARIANTS)


def test_the_loss_is_the_published_one(build):
    _, learner, _ = build({"train.mask_weight": 2, "train.negative_weight": 0.4})
    batch = first_batch(learner.eval())
    batch["labels"][:, :4] = 255
    prompts = batch["prompts"]
    output = learner.network(
        batch["images"], learner.token_ids[prompts], learner.token_mask[prompts]
    )
    probability = F.interpolate(output.mask, (32, 64), mode="bilinear").sigmoid()[..., 4:, :]
    target = batch["labels"][:, None, 4:] == batch["classes"][..., None, None]
    positive = target.flatten(2).any(2)
    errors = -torch.where(target, probability, 1 - probability).log()
    existence = F.binary_cross_entropy(output.existence.sigmoid(), positive.float())
    expected = existence + 2 * (errors[positive].mean() + 0.4 * errors[~positive].mean())
    torch.testing.assert_close(sum(learner.losses(batch).values()), expected)


def test_refsegformers_existence_loss_trains_its_head_alone(build):
    _, learner, _ = build({"model.family": "refsegformer"})
    learner.losses(first_batch(learner))["existence"].backward()
    reached = {
        name.split(".")[1] for name, weight in learner.named_parameters() if weight.grad is not None
    }
    assert reached == {"existence"}


def test_encoder_norms_and_position_biases_do_not_decay(build):
    _, learner, _ = build({"train.encoder_lr_scale": 0.25})
    groups = {
        id(weight): group for group in learner.parameter_groups() for weight in group.parameters
    }
    block = learner.network.image_encoder.layers[0].blocks[0]
    weights = block.norm1.weight, block.attn.relative_position_bias_table, block.attn.qkv.weight
    assert [groups[id(weight)].weight_decay for weight in weights] == [False, False, True]
    assert groups[id(weights[2])].lr_scale == 0.25


def test_the_paper_preset_has_the_published_shapes():
    recipe = recipe_with(preset="paper")
    with torch.device("meta"):
        config = recipe.model.network_config(recipe.data.size)  # BERT-base by default
        network = build_network(config)
        decoder_maps = []
        network.decoder.register_forward_hook(
            lambda _, inputs, outputs: decoder_maps.extend([*inputs[0], *outputs])
        )
        tokens = torch.zeros(1, 1, 9, dtype=torch.long)
        output = network(torch.zeros(1, 480, 480, 3), tokens, tokens.bool())
    expected = [(128, 120), (256, 60), (512, 30), (1024, 15), (256, 120), (256, 15)]
    assert [tuple(maps.shape[1:3]) for maps in decoder_maps] == expected
    assert output.mask.shape == (1, 1, 120, 120)
    assert network.fusions["3"].queries.shape == (1, 20, 1024)
    assert len(network.decoder.layers) == 6
