"""The contract that every background source must meet, and tests of single sources."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pytest

from surg.data.store.dataset import IGNORE
from surg.errors import UserError
from surg.pipeline.loading import build_recipe, resolve_recipe
from surg.rebalance.backgrounds.crop import find_free_patches
from surg.rebalance.base_frames import dilate, random_tissue_holes
from surg.recipes.surgcss.inpaint import SOURCES
from tests.documented import blocks
from tests.rebalance.backgrounds.toys import (
    BASE_FRAME_COUNT,
    SIZE,
    backgrounds_of,
    plan_for,
    run,
    store,
    toy_frames,
)

every_source = pytest.mark.parametrize("source", SOURCES)


def digests(result):
    return {name: entry.digest for name, entry in result.entries.items() if name != "data"}


@every_source
def test_only_the_base_steps_frames_and_labels_have_any_effect(source, dataset):
    images, masks = toy_frames()
    # Change the later step's frames, and the validation and test frames.
    images[BASE_FRAME_COUNT:] = 255 - images[BASE_FRAME_COUNT:]
    masks[:BASE_FRAME_COUNT][masks[:BASE_FRAME_COUNT] == 2] = 0
    masks[:BASE_FRAME_COUNT, :5, 30:] = 2  # move the later step's class
    masks[12:, 20:] = 1
    values = {"inpaint.source": source}
    original = run(plan_for(dataset, values))
    altered = run(plan_for(store("altered", images, masks), values))
    assert altered.reused == []
    assert digests(altered) == digests(original)

    images[:BASE_FRAME_COUNT] //= 2
    darker = digests(run(plan_for(store("darker", images, masks), values)))
    assert all(darker[name] != digest for name, digest in digests(original).items())


@every_source
def test_a_larger_set_extends_a_smaller_one_without_training_again(source, dataset):
    few = run(plan_for(dataset, {"inpaint.source": source}))
    many = run(plan_for(dataset, {"inpaint.source": source, "inpaint.count": 99}))
    assert many.computed == ["inpaint"]
    assert backgrounds_of(many).shape == (BASE_FRAME_COUNT, *SIZE, 3)
    assert backgrounds_of(many).dtype == np.uint8
    assert np.array_equal(backgrounds_of(few), backgrounds_of(many)[:3])
    assert "views/before_and_after.jpg" in few.entries["inpaint"].manifest.files
    for name in digests(few):
        assert all(file.endswith(".safetensors") for file in few.entries[name].outputs)


@every_source
def test_frames_without_tissue_raise_a_user_error(source):
    images, masks = toy_frames()
    masks[masks == 0] = IGNORE
    masks[masks == 2] = IGNORE
    with pytest.raises(UserError, match=r"inpaint\.margin"):
        run(plan_for(store("covered", images, masks), {"inpaint.source": source}))


@every_source
def test_a_plan_can_be_pickled_for_a_worker(source, dataset):
    plan = plan_for(dataset, {"inpaint.source": source})
    assert pickle.loads(pickle.dumps(plan)) == plan


@pytest.mark.parametrize("source", ["classical", "ldm"])
def test_inpainting_replaces_the_instrument_and_keeps_every_other_pixel(source, dataset):
    images, masks = toy_frames()
    backgrounds = backgrounds_of(run(plan_for(dataset, {"inpaint.source": source}, "bfloat16")))
    for background in backgrounds:
        row = np.argmin([(background != image).sum() for image in images])
        changed = (background != images[row]).any(2)
        hole = np.zeros(SIZE, bool)
        hole[3 + row : 13 + row, :15] = True  # the grasper, and a margin of one pixel
        assert not changed[~hole].any()
        assert changed[masks[row] == 1].all()


@pytest.mark.parametrize("source", ["classical", "crop"])
def test_no_green_of_the_instrument_is_left(source, dataset):
    assert backgrounds_of(run(plan_for(dataset, {"inpaint.source": source})))[..., 1].max() < 100


def test_free_patches_are_the_largest_that_touch_no_hole():
    holes = np.zeros((20, 30), bool)
    holes[:, 8] = holes[3, 20] = True
    height, width, corners = find_free_patches(holes)
    assert (height, width) == (14, 21)
    assert corners.tolist() == [[4, 9], [5, 9], [6, 9]]
    holes[::3] = True
    assert find_free_patches(holes) is None


def test_dilation_grows_each_mask_by_a_share_of_its_height():
    masks = np.zeros((2, 20, 30), bool)
    masks[0, 10, 1] = True
    expected = np.zeros_like(masks)
    expected[0, 8:13, :4] = True
    assert np.array_equal(dilate(masks, 0.1), expected)


def test_tissue_holes_reach_all_tissue_and_no_instrument():
    instruments = np.zeros(SIZE, bool)
    instruments[10:20, :30] = True
    rng = np.random.default_rng(0)
    holes = np.stack([random_tissue_holes(instruments, rng) for _ in range(200)])
    assert np.array_equal(holes.any(0), ~instruments)
    assert 0.05 < holes.mean() < 0.3


@pytest.mark.parametrize(
    ("source", "change", "affected"),
    [
        ("classical", {"inpaint.ldm.steps": 7, "inpaint.ddpm.shrink": 2}, []),
        ("ldm", {"inpaint.ldm.prompt": "unused", "inpaint.score.frames": 5}, []),
        ("ldm", {"inpaint.ldm.steps": 7}, ["inpaint"]),
        ("ldm", {"inpaint.margin": 0.1}, ["inpaint-unet", "inpaint"]),
        ("ldm", {"inpaint.ldm.unet.lr": 0.1}, ["inpaint-unet"]),
        ("ldm", {"inpaint.ldm.vae.kl_weight": 0.1}, ["inpaint-vae"]),
        ("ldm", {"seed": 1}, ["inpaint-vae", "inpaint-unet", "inpaint"]),
        ("ddpm", {"inpaint.ddpm.unet.lr": 0.1}, ["inpaint-ddpm"]),
        ("classical", {"inpaint.source": "crop"}, ["inpaint"]),
    ],
)
def test_a_key_holds_the_settings_that_have_an_effect(source, change, affected, dataset):
    plans = [plan_for(dataset, {"inpaint.source": source} | more) for more in ({}, change)]
    pairs = zip(*plans, strict=True)
    assert [a.name for a, b in pairs if a.key({}) != b.key({})] == affected


@pytest.mark.parametrize(("source", "matters"), [("classical", False), ("ddpm", True)])
def test_precision_is_in_the_key_only_where_a_network_runs(source, matters, dataset):
    values = {"inpaint.source": source}
    keys = {plan_for(dataset, values, p)[-1].key({}) for p in ("float32", "bfloat16")}
    assert len(keys) == 1 + matters


def test_presets_choose_their_source():
    def inpaint(preset):
        resolved = resolve_recipe("surgcss", preset=preset, default_preset="", overrides={})
        return build_recipe(*resolved).inpaint

    assert [inpaint(name).source for name in ("demo", "small")] == ["classical"] * 2
    assert not any(inpaint(name).score.enabled for name in ("demo", "small", "paper"))
    assert inpaint("paper").source == "ldm"
    assert inpaint("paper").ldm.pretrained.endswith("stable-diffusion-inpainting")


def test_an_unknown_source_lists_the_known_ones():
    with pytest.raises(UserError, match=r"inpaint\.source") as raised:
        build_recipe("surgcss", {"inpaint.source": "no_such_source"})
    assert {"classical", "crop", "ddpm", "ldm"} <= SOURCES.keys()
    assert all(f"'{source}'" in str(raised.value) for source in SOURCES)


# The example in the docs of release 0.1.0, which must keep working.
RELEASED_EXAMPLE = """
from surg.rebalance.backgrounds.source import UntrainedSource

class Flat(UntrainedSource):
    level: int = 0

    def paint(self, image, holes, rng):
        return image * 0 + self.level

SOURCE = Flat
"""
USE_NEW_SOURCES = """
import json
import sys

import surg.rebalance.backgrounds

surg.rebalance.backgrounds.__path__.append(sys.argv[1])
from tests.rebalance.backgrounds.toys import backgrounds_of, plan_for, run, store, toy_frames

dataset = store("toy", *toy_frames())
plan_for(dataset, {"inpaint.source": "ldm"})
report = {}
for source, settings in {
    "flat": {"inpaint.flat.level": 7},
    "mean_fill": {"inpaint.mean_fill.noise": 0},
    "mean_frame": {},
}.items():
    result = run(plan_for(dataset, {"inpaint.source": source} | settings))
    green = backgrounds_of(result)[..., 1]
    report[source] = {"stages": list(result.entries), "max_green": int(green.max())}
heavy = {"diffusers", "transformers", "torchmetrics", "matplotlib", "sklearn"}
report["heavy_imports"] = sorted(heavy & set(sys.modules))
print(json.dumps(report))
"""


@pytest.mark.slow
def test_a_new_source_is_one_file_and_planning_loads_no_heavy_library(tmp_path, pytestconfig):
    untrained, trained = blocks("docs/backgrounds.md", ["python"])
    examples = {"flat": RELEASED_EXAMPLE, "mean_fill": untrained, "mean_frame": trained}
    for name, code in examples.items():
        (tmp_path / f"{name}.py").write_text(code, "utf-8")
    command = [sys.executable, "-c", USE_NEW_SOURCES, str(tmp_path)]
    process = subprocess.run(command, capture_output=True, text=True, cwd=pytestconfig.rootpath)
    assert process.returncode == 0, process.stderr

    report = json.loads(process.stdout)
    assert report["flat"]["max_green"] == 7
    assert report["mean_fill"]["max_green"] < 100  # the green instrument is gone
    assert report["mean_frame"]["max_green"] < 100
    assert report["mean_frame"]["stages"] == ["data", "inpaint-mean", "inpaint"]
    assert report["heavy_imports"] == []
