"""FID, IS and PSNR, against their definitions, and the stage that reports them."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from scipy import linalg, special, stats

from surg.errors import UserError
from surg.pipeline.loading import build_recipe
from surg.rebalance.backgrounds import quality
from surg.rebalance.backgrounds.making import Painted
from surg.recipes.surgcss.inpaint import SCORE_NODE, SOURCES
from tests.rebalance.backgrounds.scenery import GREEN, QUICK, SIZE, plan_for, run, scenery, store


@pytest.fixture(scope="module")
def scoring(tmp_path_factory):
    import timm

    path = tmp_path_factory.mktemp("judge") / "judge.safetensors"
    torch.manual_seed(0)
    save_file(timm.create_model("test_resnet").state_dict(), path)
    values = {"enabled": True, "network": "test_resnet", "weights": str(path)}
    return {f"inpaint.score.{key}": value for key, value in values.items()}


def test_fid_is_the_frechet_distance_between_gaussians():
    rng = np.random.default_rng(0)
    real, made = rng.normal(size=(40, 5)), rng.normal(1, 2, size=(30, 5))
    first, second = np.cov(real.T), np.cov(made.T)
    spread = np.trace(first + second - 2 * linalg.sqrtm(first @ second).real)
    expected = np.square(real.mean(0) - made.mean(0)).sum() + spread
    found = quality.frechet_distance(torch.from_numpy(real), torch.from_numpy(made))
    assert found == pytest.approx(expected)


def test_is_is_the_exponential_of_the_mean_divergence_from_the_marginal():
    logits = np.random.default_rng(0).normal(0, 3, (23, 7))
    chances = special.softmax(logits, axis=1)
    expected = np.exp(np.mean([stats.entropy(row, chances.mean(0)) for row in chances]))
    assert quality.inception_score(torch.from_numpy(logits)) == pytest.approx(expected)


def test_psnr_counts_the_holes_alone_and_stays_finite():
    before, holes = np.full((4, 4, 3), 100, np.uint8), np.eye(4, dtype=bool)
    after = np.where(holes[..., None], 49, 0 * before)
    assert quality.hole_psnr([Painted(0, before, holes, after)]) == pytest.approx(20 * np.log10(5))
    assert quality.hole_psnr([Painted(0, before, holes, before)]) == pytest.approx(58.92, abs=0.01)


def test_every_source_gets_the_same_holes_over_validation_tissue(scenes):
    def thrifty(images, holes, rng):
        return list(images)

    def wasteful(images, holes, rng):
        rng.random(99)
        return list(images)

    frames = scenes.frames
    rows = quality.reference_rows(frames, 99, np.random.default_rng(0))
    assert sorted(rows) == [12, 13, 14]
    first, second = (quality.fill_tissue_holes(p, frames, rows, 0, 1) for p in (thrifty, wasteful))
    for one, other in zip(first, second, strict=True):
        assert np.array_equal(one.holes, other.holes)
        assert not frames.masks(np.array([one.row]))[0][one.holes].any()
        assert not (one.before[one.holes] == GREEN).all(1).any()


@pytest.mark.parametrize("source", SOURCES)
def test_the_scores_of_any_source_reach_the_recipes_metrics(source, dataset, scoring):
    values = {"inpaint.source": source} | scoring
    entry = run(plan_for(dataset, values)).entries[SCORE_NODE]
    names = ["backgrounds/fid/test_resnet", "backgrounds/is/test_resnet", "backgrounds/psnr"]
    assert list(entry.metrics) == names
    assert np.isfinite(list(entry.metrics.values())).all()
    if source == "classical":  # tissue is one colour with noise of deviation 8.7: 29 dB at best
        assert 18 < entry.metrics["backgrounds/psnr"] < 29.5
    assert json.loads(entry.path("views/scores.json").read_text())["network"] == "test_resnet"

    recipe = build_recipe("surgcss", {"data.size": SIZE} | QUICK | values)
    assert set(names) <= set(recipe.metric_names(dataset))
    entries = {"evaluate": SimpleNamespace(metrics={"val/miou": 1}), SCORE_NODE: entry}
    assert recipe.metrics(entries) == {"val/miou": 1} | entry.metrics


def test_blank_frames_are_no_reference(scoring):
    images, masks = scenery()
    images[12:14] = 0
    with pytest.raises(UserError, match="there are 1 and 3"):
        run(plan_for(store("blank", images, masks), scoring))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"inpaint.score.network": "resnet_18"}, r"inpaint\.score\.network.*Did you mean"),
        ({"inpaint.score.network": "resnet18.a1"}, r"inpaint\.score\.network.*unknown tag"),
        ({"inpaint.score.weights": "."}, r"inpaint\.score\.weights"),
        ({"inpaint.count": 1}, r"inpaint\.count"),
    ],
)
def test_mistakes_fail_at_planning(change, message, dataset, scoring):
    with pytest.raises(UserError, match=message):
        plan_for(dataset, scoring | change)


def test_weights_of_another_network_are_refused(dataset, scoring):
    with pytest.raises(UserError, match="does not hold the weights of 'test_byobnet'"):
        run(plan_for(dataset, scoring | {"inpaint.score.network": "test_byobnet"}))
