"""Tests which preset imported data gets when the command names none."""

import pytest

from surg.errors import UserError
from surg.execution.task import Outcome
from surg.pipeline.loading import build_recipe, resolve_recipe
from surg.search.record import continued_definition, open_as_driver
from surg.search.space import Space
from surg.search.space_loading import define_sweep
from tests.support import make_tiny

DINO = "vit_small_patch14_dinov2.lvd142m"
NO_DOWNLOAD = {"model.weights": "random"}


def resolve(pipeline, overrides, preset=None):
    return resolve_recipe(pipeline, preset=preset, default_preset=None, overrides=overrides)


@pytest.mark.parametrize(
    ("pipeline", "overrides", "preset"),
    [
        ("segment", {}, "foundation"),
        ("segment", {"model.backbone": "resnet50"}, "foundation"),
        ("rosis", {}, "small"),
        ("surgcss", {}, "foundation"),
        ("surgcss", {"data.size": [192, 336], "model.channels": 32}, "foundation"),
        ("surgcss", {"incremental.method": "ridge"}, "foundation"),
        ("surgcss", {"model.backbone": "resnet50", "model.frozen": True}, "foundation"),
        ("surgcss", {"model.backbone": "resnet50"}, "small"),
        ("surgcss", {"model.weights": "resnet18.safetensors"}, "small"),
        ("surgcss", {"model.backbone": "facebook/dinov2-small"}, "foundation"),
        ("surgcss", {"model.backbone": "test_vit", "model.weights": "vit.bin"}, "foundation"),
        ("surgcss", {"model.backbone": "test_vit", "model.weights": "random"}, "small"),
        ("surgcss", {"model.backbone": "mine.py:Encoder"}, "small"),
        ("segment", {"model.weights": "random"}, "small"),
        ("surgcss", {"model.frozen": False}, "small"),
        ("surgcss", {"incremental.method": "rcil"}, "small"),
        ("teach", {"parent.frozen": True}, "foundation"),
        ("teach", {"parent.frozen": False}, "small"),
    ],
)
def test_the_default_suits_the_stated_values(pipeline, overrides, preset):
    assert resolve(pipeline, overrides) == resolve(pipeline, overrides, preset)


def test_the_presets_differ_in_their_model():
    foundation = build_recipe(*resolve("surgcss", {})).model
    small = build_recipe(*resolve("surgcss", {}, "small")).model
    assert (foundation.backbone, foundation.frozen) == (DINO, True)
    assert (small.backbone, small.frozen, small.decoder) == ("resnet18.a1_in1k", False, "deeplab")


def test_a_fall_back_to_small_is_announced(capsys):
    resolve("surgcss", {"model.backbone": "resnet50"})
    assert "Because of model.backbone, the preset is small" in capsys.readouterr().err


def test_searched_values_count_too():
    make_tiny()
    space = Space(params={"model.weights": {"choices": ["random"]}}, baseline=NO_DOWNLOAD)
    assert define_sweep(space, "tiny", None, {}).values["model.backbone"] == "resnet18.a1_in1k"


@pytest.fixture
def earlier_sweep():
    """Store a sweep on `small` as release 0.1.0 did, without the settings added since."""
    make_tiny()
    definition = define_sweep(Space(), "tiny", "small", {})
    added = ("model.frozen", "model.decoder", "base.loss")
    values = {key: value for key, value in definition.values.items() if key not in added}
    with open_as_driver("old", definition.model_copy(update={"values": values})) as record:
        record.end(record.begin({}).number, Outcome(metrics={"val/miou": 50.0}))
    return record


def test_a_stored_sweep_keeps_its_preset(earlier_sweep):
    definition = define_sweep(Space(), "tiny", None, {}, continued_definition("old"))
    earlier_sweep.check_continues(definition)
    assert definition.values["model.backbone"] == "resnet18.a1_in1k"
    assert continued_definition("new") is None


@pytest.mark.parametrize(
    ("key", "value"),
    [("base.loss", "dice"), ("model.decoder", "conv"), ("incremental.options.distillation", 3)],
)
def test_a_setting_that_a_stored_sweep_lacks_cannot_change(earlier_sweep, key, value):
    definition = define_sweep(Space(), "tiny", None, {key: value}, continued_definition("old"))
    with pytest.raises(UserError, match=f"{key}: was .*, now {value}"):
        earlier_sweep.check_continues(definition)
