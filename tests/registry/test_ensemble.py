"""Cross-validated sweeps of a tiny real model, and their promotion as ensembles."""

import json
import shutil

import numpy as np
import pytest
import torch

import surg
from surg.data.phantom import make_phantom
from surg.data.store.catalog import open_dataset
from surg.engine.cache import StageCache
from surg.errors import StoppedError, UserError
from surg.inference.bundle import open_bundle
from surg.inference.onnx_export import export_onnx
from surg.metrics.counts import VideoCounts
from surg.registry.ensemble import CrossValidated, FoldModels, Mixture, add_trials_that_help
from surg.registry.listing import save_copy
from surg.registry.versions import BUNDLE_PATH
from surg.search.record import open_sweep
from surg.search.space import Space
from surg.search.space_loading import define_sweep
from surg.search.trial_promotion import build_candidates, promote_sweep
from tests.registry.sweeps import frames_of
from tests.search.toy import drive, real_worker

FOLDS = 2
VALUES = {
    "data.size": [48, 80],
    "model.backbone": "test_resnet",
    "model.weights": "random",
    "model.frozen": True,
    "model.decoder": "conv",
    "model.channels": 16,
    "train.lr": 0.02,
    "train.max_updates": 60,
    "postprocess.enabled": False,
}
# Another decoder on the same encoder, and a smaller network that is trained whole.
OTHERS = [{"train.lr": 0.03}, {"model.frozen": False, "data.size": [32, 64]}]


def run_folds(name, others, **values):
    space = Space(recipe="segment", set=VALUES | values, configurations=others, folds=FOLDS)
    return drive(define_sweep(space, "small", "demo", {}), name=name, work=real_worker())


@pytest.fixture(scope="module")
def swept_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        home = tmp_path_factory.mktemp("folds")
        patch.setenv("SURG_HOME", str(home))
        make_phantom("small", {"train": 4, "val": 2, "test": 1}, 0)
        run_folds("cv", OTHERS)
    return home


@pytest.fixture
def record(home, swept_home, monkeypatch):
    monkeypatch.setenv("SURG_HOME", str(swept_home))
    return open_sweep("cv")


def fold_models(record):
    return [FoldModels(build_candidates(record, trial, {})) for trial in record.trials()]


def test_each_train_and_validation_frame_is_scored_once_by_a_model_that_never_saw_it(record):
    stored = np.array(open_dataset("small").splits())
    splits = np.array([fold.frames().split for fold in fold_models(record)[0].folds])
    assert ((splits == "val").sum(0) == (stored != "test")).all()
    assert ((splits == "test") == (stored == "test")).all()
    frames = fold_models(record)[0].frames
    for split in splits:
        assert set(frames.video[split == "val"]).isdisjoint(frames.video[split == "train"])


def test_the_objective_is_the_iou_of_the_pooled_predictions(record):
    intersections, unions = np.zeros((2, len(open_dataset("small").classes)))
    for fold in fold_models(record)[0].folds:
        frames = fold.frames()
        rows = frames.rows("val")
        with fold.packaged() as (_, segmenter):
            predicted = np.stack(segmenter.segment(list(frames.images(rows))))
        truth = frames.masks(rows)
        for label in range(len(unions)):
            intersections[label] += ((predicted == label) & (truth == label)).sum()
            unions[label] += (((predicted == label) | (truth == label)) & (truth != 255)).sum()
    trial = record.trials()[0]
    assert trial.value == pytest.approx(100 * np.mean(intersections / unions), abs=0.02)
    assert len(VideoCounts.unpack(trial.outcome.counts).videos) == 6


def test_folds_and_trials_share_one_pass_of_a_frozen_encoder(record):
    folds = [fold for trial in record.trials()[:2] for fold in trial.outcome.folds]
    assert len({fold.stages["features"] for fold in folds}) == 1
    assert len({fold.stages["train"] for fold in folds}) == 2 * FOLDS


def test_an_ensemble_averages_its_members_and_runs_each_encoder_once(record, tmp_path):
    trials = fold_models(record)
    images = list(trials[0].frames.images(trials[0].frames.rows("test")[:3]))
    expected = []
    for fold in [*trials[0].folds, *trials[1].folds]:
        with fold.packaged() as (_, segmenter):
            expected.append(segmenter.coarse_logits(images).softmax(1))

    CrossValidated.of(Mixture(trials[:2]), {}, single=False).package(tmp_path)
    ensemble = open_bundle(tmp_path)
    passes = []
    (encoder,) = ensemble.model.encoders
    encoder.register_forward_hook(lambda *_: passes.append(1))
    probabilities = ensemble.coarse_logits(images).exp()
    torch.testing.assert_close(probabilities, torch.stack(expected).mean(0), atol=1e-5, rtol=0)
    assert passes == [1]


@pytest.mark.slow
def test_members_of_different_sizes_repeat_their_predictions_and_export(record, tmp_path):
    trials = fold_models(record)
    mixture = Mixture([trials[2], trials[0]])
    candidate = CrossValidated.of(mixture, record.trials()[2].outcome.metrics, single=False)
    with candidate.packaged() as (bundle, segmenter):
        assert (segmenter.size, len(segmenter.model.encoders)) == ((48, 80), FOLDS + 1)
        metrics, _ = candidate.validate(segmenter, lambda *_: None)
        assert metrics["native/val/miou"] == pytest.approx(metrics["val/miou"], abs=3)
        assert export_onnx(bundle, tmp_path / "model.onnx").agreement > 99.9

        decoders = segmenter.model.decoders
        decoders[2], decoders[3] = decoders[3], decoders[2]
        with pytest.raises(StoppedError, match="does not repeat its predictions"):
            candidate.validate(segmenter, lambda *_: None)


def test_a_trial_joins_the_ensemble_only_if_the_out_of_fold_score_gains(record):
    winner, helpful, harmful = fold_models(record)[0], *fold_models(record)[:2]
    frames = winner.frames

    def certain_of(labels_of):
        def predict(rows):
            labels = torch.from_numpy(labels_of(frames.masks(rows)[:, 2::4, 2::4])).long()
            one_hot = torch.nn.functional.one_hot(labels % 255, len(frames.classes))
            return 8.0 * one_hot.permute(0, 3, 1, 2)

        return predict

    vars(helpful)["predictions"] = certain_of(np.copy)
    vars(harmful)["predictions"] = certain_of(np.ones_like)
    chosen = add_trials_that_help(Mixture([winner]), [harmful, helpful], lambda *_: None)
    assert [id(trial) for trial in chosen.trials] == [id(winner), id(helpful)]


@pytest.mark.slow
def test_promotion_gives_the_ensemble_or_one_model_and_the_card_has_both(record, cli, tmp_path):
    ensemble = json.loads(cli("promote", "cv", "--json").out)
    assert ensemble["members"][:FOLDS] == [record.best().number] * FOLDS
    assert not promote_sweep("cv").new_version
    printed = cli("promote", "cv", "--single", "--model", "one").out
    assert "single (--single), promoted" in printed

    # Each card's alternative is the model that the other promotion registered.
    single = json.loads(cli("models", "show", "one", "--json").out)
    assert ensemble["forms"][1]["test"] == pytest.approx(single["metrics"]["test/miou"])
    assert single["forms"][1]["test"] == pytest.approx(ensemble["metrics"]["test/miou"])
    card = cli("models", "show", "cv").out
    assert f"| ensemble of {len(ensemble['members'])}, promoted |" in card
    assert "ms per frame (CPU)" in card

    frames = frames_of(open_dataset("small"), "test")
    labels = surg.load_model("models:/cv@champion").segment(frames)
    assert labels[0].shape == frames[0].shape[:2]
    save_copy("one", tmp_path / "one")
    assert (tmp_path / "one" / BUNDLE_PATH / "head.safetensors").is_file()


def test_a_folds_weights_come_from_mlflow_once_the_cache_is_gone(record, tmp_path):
    from surg.search.mlflow_sync import sync_to_mlflow

    sync_to_mlflow(record)
    before = [model.head.read_bytes() for model in fold_models(record)[1].saved_models()]
    cache = StageCache().root
    hidden = cache.rename(tmp_path / "cache")
    try:
        models = fold_models(record)[1]
        assert [model.head.read_bytes() for model in models.saved_models()] == before
        assert not list(cache.glob("*/attempt-*"))
    finally:
        shutil.rmtree(cache, ignore_errors=True)
        hidden.rename(cache)


def test_a_model_that_predicts_only_background_neither_wins_nor_is_promoted(record, cli):
    nothing = {"postprocess.enabled": True, "postprocess.threshold": 1.0}
    swept = run_folds("blank", [nothing], **{"train.max_updates": 1, "train.lr": 1e-9})
    guessing, blank = swept.trials()
    assert blank.value > guessing.value
    assert swept.best().number == guessing.number
    assert "1, only background" in cli("status", "blank").out
    with pytest.raises(UserError, match="Trial 1 predicts only background"):
        promote_sweep("blank", trial=1)
