"""The `features` stage: what it stores, who shares it, and how it uses the disk."""

import json
import math
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from surg.data.store.dataset import Dataset
from surg.data.store.frames import Frames
from surg.engine import runner
from surg.engine.cache import StageCache
from surg.engine.maintenance import known_keys, protect_stages
from surg.errors import UserError
from surg.inference.bundle import open_bundle
from surg.models.build import BACKBONE_FILE, load_encoder
from surg.pipeline.loading import build_recipe
from surg.pipeline.runner import Runner
from surg.recipes.decode import FRAMES_FILE
from surg.recipes.features import INDEX_FILE
from surg.search import cost_estimate
from surg.search.cache_maintenance import cache_status, prune_cache
from surg.training.stored_features import load_features
from tests.recipes.segment.toy_runs import (
    FRAME_COUNT,
    FROZEN,
    interrupt_at,
    run_segment,
    segment_plan,
    toy_dataset,
)


@pytest.fixture
def dataset():
    return toy_dataset()


def computed_frames(dataset, values=None):
    """Run the stage, which must not be cached, and return how many frames it encoded."""
    state = run_segment(dataset, values, "features")
    assert "features" in state.computed
    return state.entries["features"].metrics["computed_frames"]


def frame_files(entry):
    return [entry.path(name) for name in json.loads(entry.path(INDEX_FILE).read_text()) if name]


def files_under(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def bytes_on_disk():
    statuses = [path.stat() for path in files_under(StageCache().root)]
    return sum({status.st_ino: status.st_size for status in statuses}.values())


def protect(dataset):
    protect_stages("latest", known_keys(segment_plan(dataset), StageCache()))


def check_status_and_prune(*, everything=False):
    """Prune, and check that the reported sizes are those on the disk."""
    before = bytes_on_disk()
    status = cache_status(shared=False)
    freed = prune_cache(shared=False, everything=everything)["freed_bytes"]
    assert status["bytes"] == before
    assert freed == before - bytes_on_disk() == status["bytes" if everything else "freeable_bytes"]


@pytest.mark.parametrize("backbone", ["test_resnet", "test_vit"])
def test_stored_features_equal_the_encoders(dataset, backbone):
    entries = run_segment(dataset, {"model.backbone": backbone}, "features").entries
    frames = Frames(entries["data"].path(FRAMES_FILE))
    images = torch.from_numpy(frames.images(range(FRAME_COUNT)))  # the test frames come last
    encoder = load_encoder(entries["features"].path(BACKBONE_FILE), torch.device("cpu"))
    stored = [maps.float() for maps in load_features(frame_files(entries["features"]))]
    with torch.no_grad():
        torch.testing.assert_close(stored, encoder.encode(images), atol=1e-3, rtol=1e-3)


def test_the_test_split_is_scored_as_the_packaged_model_scores_it(dataset, tmp_path):
    recipe = build_recipe("segment", FROZEN)
    *plan, evaluate = recipe.plan(dataset, "float32")
    on_test = replace(evaluate, stage=evaluate.stage.model_copy(update={"split": "test"}))
    entries = Runner().run([*plan, on_test]).entries
    recipe.package(entries, dataset, tmp_path)
    expected, _counts = recipe.score_packaged(open_bundle(tmp_path), entries, dataset, "test")
    assert entries["evaluate"].metrics == pytest.approx(expected)


def test_seeds_and_other_decoders_share_the_stage(dataset):
    run_segment(dataset, until="features")
    for values in ({"seed": 1}, {"model.decoder": "linear", "train.lr": 0.1}):
        assert run_segment(dataset, values).reused == ["data", "features"]


def test_another_fold_computes_no_frame(dataset, monkeypatch):
    assert computed_frames(dataset) == FRAME_COUNT
    fold = ["val"] * 2 + ["train"] * 8 + ["test"] * 2
    monkeypatch.setattr(Dataset, "splits", lambda self, number=None: fold)
    assert computed_frames(dataset, {"data.fold": 0}) == 0


def test_only_new_frames_are_computed_and_another_size_shares_none(dataset):
    computed_frames(dataset)
    assert computed_frames(toy_dataset("more", changed_rows=[0, 1, 9])) == 3
    assert computed_frames(dataset, {"data.size": (32, 32)}) == FRAME_COUNT


def test_an_interrupted_stage_continues_even_after_a_prune(dataset):
    with pytest.raises(KeyboardInterrupt):
        run_segment(dataset, report=interrupt_at("features", 4))
    protect(dataset)
    check_status_and_prune()
    assert computed_frames(dataset) == FRAME_COUNT - 4


def test_only_a_damaged_file_is_computed_again(dataset):
    first = run_segment(dataset, until="features").entries["features"]
    path = frame_files(first)[-1]
    path.write_bytes(path.read_bytes()[:-2] + b"ab")
    second = run_segment(dataset).entries["features"]
    assert (second.metrics["computed_frames"], second.digest) == (1, first.digest)


def test_a_disk_without_hard_links_only_loses_the_sharing(dataset, monkeypatch):
    def refuse(link, target):
        raise PermissionError("Operation not permitted")

    computed_frames(dataset)
    monkeypatch.setattr(Path, "hardlink_to", refuse)
    assert computed_frames(toy_dataset("more", changed_rows=[0])) == FRAME_COUNT


def test_a_prune_keeps_the_files_that_a_needed_entry_shares(dataset):
    computed_frames(toy_dataset("other", changed_rows=[0, 1]))
    computed_frames(dataset)
    protect(dataset)
    check_status_and_prune()
    assert run_segment(dataset).reused == ["data", "features"]
    assert computed_frames(toy_dataset("again", changed_rows=[0, 1])) == 2
    check_status_and_prune(everything=True)
    assert bytes_on_disk() == 0


def test_a_prune_links_the_files_of_a_copied_home_again(dataset, home, tmp_path, monkeypatch):
    entry = run_segment(dataset, until="features").entries["features"]
    protect(dataset)
    original_size = bytes_on_disk()
    monkeypatch.setenv("SURG_HOME", str(shutil.copytree(home, tmp_path / "copy")))
    copies = sum(path.stat().st_size for path in frame_files(entry))
    assert cache_status(shared=False)["freeable_bytes"] == copies
    check_status_and_prune()
    assert bytes_on_disk() == original_size
    assert computed_frames(toy_dataset("more", changed_rows=[0])) == 1


def test_another_node_trains_on_features_from_shared_storage(dataset, tmp_path, monkeypatch):
    expected = run_segment(dataset).entries["train"].digest
    monkeypatch.setenv("SURG_STORAGE", str(tmp_path / "storage"))
    caches = {}
    for node in ("first", "second"):
        (tmp_path / node).mkdir()
        caches[node] = StageCache(tmp_path / node)
    run_segment(dataset, until="features", cache=caches["first"])
    state = run_segment(dataset, cache=caches["second"])
    assert (state.reused, state.entries["train"].digest) == (["data", "features"], expected)
    prune_cache(shared=True, everything=True)
    assert not files_under(tmp_path / "storage" / "cache")


def set_free_bytes(monkeypatch, free):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free))


def test_a_run_that_cannot_fit_is_refused_before_any_stage(dataset, monkeypatch):
    data, features = (node.expected_bytes() for node in segment_plan(dataset, until="features"))
    set_free_bytes(monkeypatch, data + features - 1)
    with pytest.raises(UserError, match=r"data and features.*data\.size"):
        run_segment(dataset, report=lambda *progress: pytest.fail("a stage has started"))
    set_free_bytes(monkeypatch, data + features)
    entry = run_segment(dataset, until="features").entries["features"]
    stored = sum(path.stat().st_size for path in frame_files(entry))
    assert stored == pytest.approx(features, rel=0.1)


def test_stored_frames_need_no_space_unless_they_are_another_datasets(dataset, monkeypatch):
    computed_frames(dataset)
    data, features = (node.expected_bytes() for node in segment_plan(dataset, until="features"))
    set_free_bytes(monkeypatch, data + 0.2 * features)
    assert computed_frames(toy_dataset("more", changed_rows=[0])) == 1

    other = toy_dataset("other", changed_rows=range(1, 12))
    run_segment(other, until="data")
    set_free_bytes(monkeypatch, 0.5 * features)
    with pytest.raises(UserError, match="outputs of features"):
        run_segment(other, report=lambda *progress: pytest.fail("the stage goes on"))


@pytest.mark.parametrize("stored_count", [0, 4])
def test_a_dry_run_extrapolates_from_a_few_frames(dataset, tmp_path, monkeypatch, stored_count):
    if stored_count:
        computed_frames(toy_dataset("other", changed_rows=range(stored_count, 12)))
    files_before = files_under(StageCache().root)
    encoded = []

    def count_frames(module, inputs, output):
        if type(module).__name__ == "FeatureListNet" and not inputs[0].is_meta:
            encoded.extend(inputs[0])

    clock = SimpleNamespace(perf_counter=lambda: len(encoded))  # a frame takes one second
    clock.time = clock.monotonic = clock.perf_counter
    for module in (cost_estimate, runner):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(cost_estimate, "TIMED_FILES", 2)
    (scratch := tmp_path / "scratch").mkdir()
    estimator = cost_estimate.CostEstimator(StageCache(), scratch, math.inf)
    with torch.nn.modules.module.register_module_forward_hook(count_frames):
        estimator.measure(segment_plan(dataset))

    assert list(estimator.costs) == ["data", "features", "train", "postprocess", "evaluate"]
    assert len(encoded) == 3 and files_under(StageCache().root) == files_before
    entry = run_segment(dataset, until="features").entries["features"]
    new_files = frame_files(entry)[stored_count:]
    # The encoder is in MLflow too.
    files = [*new_files, entry.path(INDEX_FILE), *[entry.path(BACKBONE_FILE)] * 2]
    assert estimator.costs["features"].seconds == len(new_files)
    assert estimator.costs["features"].bytes == sum(path.stat().st_size for path in files)
