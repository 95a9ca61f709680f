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
from surg.rebalance.backgrounds.painting import PaintedFrame
from surg.recipes.surgcss.inpaint import SCORE_NODE, SOURCES
from tests.rebalance.backgrounds.toys import (
    GREEN,
    QUICK_SETTINGS,
    SIZE,
    plan_for,
    run,
    store,
    toy_frames,
)


@pytest.fixture(scope="module")
def score_settings(tmp_path_factory):
    """Return settings that score backgrounds with a tiny random classifier."""
    import timm

    path = tmp_path_factory.mktemp("classifier") / "classifier.safetensors"
    torch.manual_seed(0)
    save_file(timm.create_model("test_resnet").state_dict(), path)
    values = {"enabled": True, "network": "test_resnet", "weights": str(path)}
    return {f"inpaint.score.{key}": value for key, value in values.items()}


def test_fid_is_the_frechet_distance_between_gaussians():
    rng = np.random.default_rng(0)
    real, generated = rng.normal(size=(40, 5)), rng.normal(1, 2, size=(30, 5))
    first, second = np.cov(real.T), np.cov(generated.T)
    covariance_term = np.trace(first + second - 2 * linalg.sqrtm(first @ second).real)
    expected = np.square(real.mean(0) - generated.mean(0)).sum() + covariance_term
    distance = quality.frechet_distance(torch.from_numpy(real), torch.from_numpy(generated))
    assert distance == pytest.approx(expected)


def test_inception_score_is_the_exponential_of_the_mean_divergence_from_the_marginal():
    logits = np.random.default_rng(0).normal(0, 3, (23, 7))
    probabilities = special.softmax(logits, axis=1)
    expected = np.exp(np.mean([stats.entropy(row, probabilities.mean(0)) for row in probabilities]))
    assert quality.inception_score(torch.from_numpy(logits)) == pytest.approx(expected)


def test_psnr_counts_only_the_holes_and_stays_finite():
    before, holes = np.full((4, 4, 3), 100, np.uint8), np.eye(4, dtype=bool)
    after = np.where(holes[..., None], 49, 0 * before)
    assert quality.hole_psnr([PaintedFrame(0, before, holes, after)]) == pytest.approx(
        20 * np.log10(5)
    )
    assert quality.hole_psnr([PaintedFrame(0, before, holes, before)]) == pytest.approx(
        58.92, abs=0.01
    )


def test_every_source_gets_the_same_holes_over_validation_tissue(base_frames):
    def draws_nothing(images, holes, rng):
        return list(images)

    def draws_numbers(images, holes, rng):
        rng.random(99)
        return list(images)

    frames = base_frames.frames
    rows = quality.reference_rows(frames, 99, np.random.default_rng(0))
    assert sorted(rows) == [12, 13, 14]
    first = quality.fill_tissue_holes(draws_nothing, frames, rows, margin=0, seed=1)
    second = quality.fill_tissue_holes(draws_numbers, frames, rows, margin=0, seed=1)
    for one, other in zip(first, second, strict=True):
        assert np.array_equal(one.holes, other.holes)
        assert not frames.masks(np.array([one.row]))[0][one.holes].any()
        assert not (one.before[one.holes] == GREEN).all(1).any()


@pytest.mark.parametrize("source", SOURCES)
def test_the_scores_of_any_source_reach_the_recipes_metrics(source, dataset, score_settings):
    values = {"inpaint.source": source} | score_settings
    entry = run(plan_for(dataset, values)).entries[SCORE_NODE]
    names = ["backgrounds/fid/test_resnet", "backgrounds/is/test_resnet", "backgrounds/psnr"]
    assert list(entry.metrics) == names
    assert np.isfinite(list(entry.metrics.values())).all()
    if source == "classical":  # tissue is one colour with noise of σ = 8.7, so 29 dB is the limit
        assert 18 < entry.metrics["backgrounds/psnr"] < 29.5
    assert json.loads(entry.path("views/scores.json").read_text())["network"] == "test_resnet"

    recipe = build_recipe("surgcss", {"data.size": SIZE} | QUICK_SETTINGS | values)
    assert set(names) <= set(recipe.metric_names(dataset))
    entries = {"evaluate": SimpleNamespace(metrics={"val/miou": 1}), SCORE_NODE: entry}
    assert recipe.metrics(entries) == {"val/miou": 1} | entry.metrics


def test_blank_frames_are_not_used_as_reference(score_settings):
    images, masks = toy_frames()
    images[12:14] = 0
    with pytest.raises(UserError, match="there are 1 and 3"):
        run(plan_for(store("blank", images, masks), score_settings))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"inpaint.score.network": "resnet_18"}, r"inpaint\.score\.network.*Did you mean"),
        ({"inpaint.score.network": "resnet18.a1"}, r"inpaint\.score\.network.*unknown tag"),
        ({"inpaint.score.weights": "."}, r"inpaint\.score\.weights"),
        ({"inpaint.count": 1}, r"inpaint\.count"),
    ],
)
def test_bad_settings_fail_at_planning(change, message, dataset, score_settings):
    with pytest.raises(UserError, match=message):
        plan_for(dataset, score_settings | change)


def test_weights_of_another_network_are_rejected(dataset, score_settings):
    with pytest.raises(UserError, match="does not hold the weights of 'test_byobnet'"):
        run(plan_for(dataset, score_settings | {"inpaint.score.network": "test_byobnet"}))
