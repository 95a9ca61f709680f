"""Prompt files, and the prompts that training draws."""

from collections import Counter

import numpy as np
import pytest
from typer.testing import CliRunner

from surg.cli.main import app
from surg.data import phantom
from surg.data.importers import _endovis, cholecseg8k, endovis2018, sar_rarp50
from surg.data.importing.class_map import class_map_path, read_class_map
from surg.data.names import word_key
from surg.data.store.frames import Frames, decode_dataset
from surg.errors import UserError
from surg.rosis.pairs import Pairs, Sampling
from surg.rosis.prompts import PromptSet, default_prompts
from tests.rosis.bars import recipe_with


def asked(dataset, values):
    plan = recipe_with(values).plan(dataset, "float32")
    return {n.name[8:]: n.stage.texts.flat() for n in plan if n.name.startswith("predict-")}


@pytest.fixture
def with_file(bars, tmp_path):
    def with_file(text):
        (tmp_path / "mine.yaml").write_text(text, "utf-8")
        return asked(bars, {"prompts.file": str(tmp_path / "mine.yaml")})

    return with_file


def test_every_built_in_class_has_a_description_of_its_own():
    benchmark = read_class_map(class_map_path("benchmark18")).classes
    public = (*_endovis.JOINT_TYPES, *endovis2018.SCENE, *cholecseg8k.CLASSES, *sar_rarp50.CLASSES)
    names = {word_key(name) for name in (*benchmark, *public, *phantom.CLASSES)}
    descriptions = {PromptSet().description(name) for name in names}
    assert None not in descriptions
    assert len(descriptions) == len(names)


def test_other_is_the_probe_in_endovis_2017_alone():
    old, new, own = _endovis.TYPES[2017], _endovis.TYPES[2018], ["background", "other"]
    for datasets in ([old], [old, new], [new, old]):
        wording = PromptSet(default_prompts(*datasets))
        assert len({*map(wording.called, old[1:])} & {*map(wording.called, new[1:])}) == 5
        assert wording.description("Other") == wording.description("Ultrasound Probe")
    assert PromptSet(default_prompts(own, old)).called("other") == "other instrument"


def test_unknown_classes_work_from_their_names(bars):
    texts = asked(bars, {})
    assert texts["name"] == ["The hook", "The grasper", "The odd tool"]
    assert texts["description"][2] == "The odd tool"
    assert texts["location"][:2] == ["The hook on the left top", "The hook on the right top"]


def test_an_untrained_encoder_reads_kinds_that_it_is_not_trained_on(bars):
    texts = asked(bars, {"train.kinds": ["name"], "combine.kinds": ["description"]})
    assert list(texts) == ["name", "description"]


def test_a_file_changes_what_it_names(bars, with_file):
    texts = with_file("name: A {name}\nclasses:\n  HOOK: Green\n  odd tool: {name: scissors}\n")
    assert texts["name"] == ["A hook", "A grasper", "A scissors"]
    built_in = [PromptSet().description(name) for name in ("grasper", "scissors")]
    assert texts["description"] == ["Green", *built_in]


def test_the_printed_file_changes_nothing(bars, with_file):
    printed = CliRunner().invoke(app, ["prompts", "--data", "bars"]).stdout
    assert "Odd_Tool" in printed
    assert with_file(printed) == asked(bars, {})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("classes: {hok: Green}", r"mine\.yaml: the data has no class 'hok'. Did you mean 'hook'"),
        ("classes: {hook: a, Hook: b}", "'Hook' stands twice"),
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
def test_mistakes_in_a_file_stop_the_planning(with_file, text, message):
    with pytest.raises(UserError, match=message):
        with_file(text)


@pytest.fixture
def draw(bars, tmp_path):
    decode_dataset(bars, (32, 64), None, tmp_path / "frames")
    frames = Frames(tmp_path / "frames")

    def draw(kinds, ratio=1.0, unlabelled=(), **settings):
        frames.unlabelled[:, list(unlabelled)] = True
        texts = {kind: PromptSet().texts(bars.classes[1:], kind) for kind in kinds}
        pairs = Pairs(frames, [1, 2, 3], texts, Sampling(**settings), negative_ratio=ratio)
        rng = np.random.default_rng(0)
        examples = [pairs.example(at, rng) for at in list(range(len(pairs.samples))) * 6]
        return pairs, examples

    return draw


def test_location_words_follow_flips_and_crops(draw):
    pairs, examples = draw(["location"], crop=0.4)
    corners = Counter()
    for image, labels, prompts, classes, positives in examples:
        if (hook := labels == 1).sum() > 100:  # the picture moved with its mask
            assert image[hook, 1].mean() > 150  # the tissue has 50
        for prompt, class_id, positive in zip(prompts, classes, positives, strict=True):
            assert positive == (labels == class_id).any()
            corners[positive, pairs.texts[prompt].partition(" on the ")[2]] += 1
            if positive:
                y, x = np.argwhere(labels == class_id).mean(0)
                corner = f"{'left' if x < 31.5 else 'right'} {'top' if y < 15.5 else 'bottom'}"
                assert pairs.texts[prompt].endswith(corner)
    assert len(corners) == 8
    assert len({example.labels.tobytes() for example in examples}) > 2 * 48  # more than flips give


@pytest.mark.parametrize("ratio", [0, 0.5, 1, 3])
def test_negatives_come_in_the_asked_ratio(draw, ratio):
    _, examples = draw(["name"], ratio, crop=1, empty_frames=False)
    positive = np.stack([example.positive for example in examples])
    assert (~positive).sum() / positive.sum() == pytest.approx(ratio, rel=0.15)
    assert ratio != 1 or (positive.sum(1) == 1).all()


def test_a_class_that_a_source_does_not_label_is_never_a_negative(draw):
    _, examples = draw(["name"], unlabelled=[2])
    assert {c for example in examples for c in example.classes[~example.positive]} == {1, 3}


def test_full_balance_draws_classes_evenly(draw):
    pairs, _ = draw(["name"], balance=1, empty_frames=False)
    assert len(set(np.bincount(pairs.samples[:, 1]))) > 1
    assert np.bincount(pairs.samples[:, 1], pairs.weights) == pytest.approx([1 / 3] * 3)
