"""Tests the `teach` recipe's settings, and that it accepts what release 0.1.0 stored.

That release wrote `released_recipe.yaml`, and gave the keys in `released_keys.json`. Never make
these files again.
"""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from surg.engine.dotted_keys import top_level_name
from surg.errors import UserError
from surg.pipeline.loading import build_recipe, recipe_values, resolve_recipe
from tests.support import make_tiny

RELEASED_RECIPE = Path(__file__).with_name("released_recipe.yaml")
RELEASED_KEYS = json.loads(Path(__file__).with_name("released_keys.json").read_text())


def load(source, overrides):
    pipeline, values = resolve_recipe(
        str(source), preset=None, default_preset="demo", overrides=overrides
    )
    return build_recipe(pipeline, values)


def test_it_has_only_the_settings_that_it_uses():
    values = recipe_values(load(RELEASED_RECIPE, {}))
    assert not {"model", "base", "inpaint", "replay"} & set(map(top_level_name, values))
    assert [key for key in values if key.startswith("data.")] == ["data.size", "data.fold"]


def test_stage_keys_are_those_of_the_release():
    dataset = make_tiny()
    for case in RELEASED_KEYS:
        recipe = load(RELEASED_RECIPE, case["changes"])
        _data, *nodes = recipe.full_plan(dataset, "float32", diagnose=True)
        keys = {"data": "data"}  # a parent's key stands in for the digest of its output
        for node in nodes:
            parents = {
                role: SimpleNamespace(digest=keys[name]) for role, name in node.parents.items()
            }
            keys[node.name] = node.key(parents)
        assert list(keys.items()) == list(case["keys"].items())


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("model.channels", 8, r"determines model\.\*"),
        ("inpaint.ldm.steps", 3, r"determines inpaint\.\*"),
        ("replay.enabled", True, r"determines replay\.\*"),
        ("data.task", "2-1", "determines data.task"),
        ("data.class_order", ["hook"], "determines data.class_order"),
        ("base.lrr", 1, "Did you mean 'base.lr'"),
    ],
)
def test_a_change_to_a_setting_of_surgcss_alone_is_refused(key, value, message):
    with pytest.raises(UserError, match=message):
        load(RELEASED_RECIPE, {key: value})


@pytest.mark.parametrize("first_line", ["pipeline: surgcss", ""])
def test_a_surgcss_recipe_file_is_converted(tmp_path, first_line):
    path = tmp_path / "recipe.yaml"
    path.write_text(f"{first_line}\nreplay: {{enabled: false}}\nfuse: {{top_k: 0.3}}")
    recipe = load(path, {"pipeline": "teach"})
    assert (recipe.pipeline, recipe.fuse.top_k) == ("teach", 0.3)
