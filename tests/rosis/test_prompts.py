"""Tests of prompt files, and of the prompts that training draws."""

from collections import Counter

import numpy as np
import pytest
from typer.testing import CliRunner

from surg.cli.main import app
from surg.data import phantom
from surg.data.importers import _endovis, cholecseg8k, endovis2018, sar_rarp50
from surg.data.importing.class_map import class_map_path, read_class_map
from surg.data.names import name_key
from surg.data.store.frames import Frames, decode_dataset
from surg.errors import UserError
from surg.rosis.prompts import PromptSet, default_prompts
from surg.rosis.sampling import PromptDataset, PromptSampling
from tests.rosis.bars import recipe_with


def planned_prompts(dataset, values):
    """Return the texts of the plan's `predict` stages, by kind."""
    plan = recipe_with(values).plan(dataset, "float32")
    return {
        node.name.removeprefix("predict-"): node.stage.texts.flat()
        for node in plan
        if node.name.startswith("predict-")
    }


@pytest.fixture
def prompts_with_file(bars, tmp_path):
    def prompts_with_file(text):
        (tmp_path / "mine.yaml").write_text(text, "utf-8")
        return planned_prompts(bars, {"prompts.file": str(tmp_path / "mine.yaml")})

    return prompts_with_file


def test_every_built_in_class_has_a_description_of_its_own():
    benchmark = read_class_map(class_map_path("benchmark18")).classes
    public = (*_endovis.JOINT_TYPES, *endovis2018.SCENE, *cholecseg8k.CLASSES, *sar_rarp50.CLASSES)
    names = {name_key(name) for name in (*benchmark, *public, *phantom.CLASSES)}
    descriptions = {PromptSet().description(name) for name in names}
    assert None not in descriptions
    assert len(descriptions) == len(names)


def test_other_is_the_probe_in_endovis_2017_alone():
    endovis_2017, endovis_2018 = _endovis.TYPES[2017], _endovis.TYPES[2018]
    own = ["background", "other"]
    for datasets in ([endovis_2017], [endovis_2017, endovis_2018], [endovis_2018, endovis_2017]):
        prompt_set = PromptSet(default_prompts(*datasets))
        names_2017 = set(map(prompt_set.prompt_name, endovis_2017[1:]))
        names_2018 = set(map(prompt_set.prompt_name, endovis_2018[1:]))
        assert len(names_2017 & names_2018) == 5
        assert prompt_set.description("Other") == prompt_set.description("Ultrasound Probe")
    assert PromptSet(default_prompts(own, endovis_2017)).prompt_name("other") == "other instrument"


def test_unknown_classes_work_from_their_names(bars):
    texts = planned_prompts(bars, {})
    assert texts["name"] == ["The hook", "The grasper", "The odd tool"]
    assert texts["description"][2] == "The odd tool"
    assert texts["location"][:2] == ["The hook on the left top", "The hook on the right top"]


def test_an_untrained_encoder_tokenises_kinds_that_it_is_not_trained_on(bars):
    texts = planned_prompts(bars, {"train.kinds": ["name"], "combine.kinds": ["description"]})
    assert list(texts) == ["name", "description"]


def test_a_file_overrides_only_what_it_lists(bars, prompts_with_file):
    texts = prompts_with_file(
        "name: A {name}\nclasses:\n  HOOK: Green\n  odd tool: {name: scissors}\n"
    )
    assert texts["name"] == ["A hook", "A grasper", "A scissors"]
    built_in = [PromptSet().description(name) for name in ("grasper", "scissors")]
    assert texts["description"] == ["Green", *built_in]


def test_the_printed_file_changes_nothing(bars, prompts_with_file):
    printed = CliRunner().invoke(app, ["prompts", "--data", "bars"]).stdout
    assert "Odd_Tool" in printed
    assert prompts_with_file(printed) == planned_prompts(bars, {})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("classes: {hok: Green}", r"mine\.yaml: the data has no class 'hok'. Did you mean 'hook'"),
        ("classes: {hook: a, Hook: b}", "'Hook' appears twice"),
        ("classes: {hook: ' '}", r"mine\.yaml: classes\.hook\.description: it is empty"),
        ("classes: {hook: %s}" % ("green " * 70), r"'hook'.*mine\.yaml.*72 tokens.*limit is 64"),
        ("classes: {hook: {name: grasper}}", "'hook' and 'grasper' have the same prompt"),
        ("classes: {hook: {colour: green}}", r"mine\.yaml: 'classes\.hook\.colour' is not a"),
        ("classes: {hook: {descripton: a}}", r"Did you mean 'classes\.hook\.description'"),
        ("name: {name}", "name: the value should be text, in quotes"),
        ("name: The {class}", r"mine\.yaml: name: .* must hold \{name\}"),
        ("name: The {name.upper}", "must hold"),
        ("location: The {name} {side}", r"must hold \{name\} and \{side\} and \{level\}"),
        ("hook: Green", r"mine\.yaml: 'hook' is not a setting"),
    ],
)
def test_mistakes_in_a_file_stop_the_planning(prompts_with_file, text, message):
    with pytest.raises(UserError, match=message):
        prompts_with_file(text)


@pytest.fixture
def draw(bars, tmp_path):
    """Return a function that gives a training set, and six examples of each of its samples."""
    decode_dataset(bars, (32, 64), None, tmp_path / "frames")
    frames = Frames(tmp_path / "frames")

    def draw(kinds, ratio=1.0, unlabelled=(), **settings):
        frames.unlabelled[:, list(unlabelled)] = True
        texts = {kind: PromptSet().class_prompts(bars.classes[1:], kind) for kind in kinds}
        dataset = PromptDataset(
            frames, [1, 2, 3], texts, PromptSampling(**settings), negative_ratio=ratio
        )
        rng = np.random.default_rng(0)
        indices = list(range(len(dataset.samples))) * 6
        examples = [dataset.example(index, rng) for index in indices]
        return dataset, examples

    return draw


def test_location_words_follow_flips_and_crops(draw):
    dataset, examples = draw(["location"], crop=0.4)
    quadrants = Counter()
    for image, labels, prompts, classes, positives in examples:
        if (hook := labels == 1).sum() > 100:  # the picture moved with its mask
            assert image[hook, 1].mean() > 150  # the tissue has 50
        for prompt, class_id, positive in zip(prompts, classes, positives, strict=True):
            assert positive == (labels == class_id).any()
            quadrants[positive, dataset.texts[prompt].partition(" on the ")[2]] += 1
            if positive:
                y, x = np.argwhere(labels == class_id).mean(0)
                quadrant = f"{'left' if x < 31.5 else 'right'} {'top' if y < 15.5 else 'bottom'}"
                assert dataset.texts[prompt].endswith(quadrant)
    assert len(quadrants) == 8
    assert len({example.labels.tobytes() for example in examples}) > 2 * 48  # more than flips give


@pytest.mark.parametrize("ratio", [0, 0.5, 1, 3])
def test_negatives_come_in_the_requested_ratio(draw, ratio):
    _, examples = draw(["name"], ratio, crop=1, empty_frames=False)
    positive = np.stack([example.positive for example in examples])
    assert (~positive).sum() / positive.sum() == pytest.approx(ratio, rel=0.15)
    assert ratio != 1 or (positive.sum(1) == 1).all()


def test_a_class_that_a_source_does_not_label_is_never_a_negative(draw):
    _, examples = draw(["name"], unlabelled=[2])
    negatives = np.concatenate([example.classes[~example.positive] for example in examples])
    assert set(negatives) == {1, 3}


def test_full_balance_draws_classes_evenly(draw):
    dataset, _ = draw(["name"], balance=1, empty_frames=False)
    assert len(set(np.bincount(dataset.samples[:, 1]))) > 1
    assert np.bincount(dataset.samples[:, 1], dataset.weights) == pytest.approx([1 / 3] * 3)
