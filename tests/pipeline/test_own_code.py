"""Runs the examples of docs/own-code.md: in one run, in sweeps, and in promoted models."""

import shlex
import sys

import numpy as np
import pytest
from safetensors.torch import save_file

import surg
from surg.data.phantom import find_dataset
from surg.engine.dotted_keys import parse_assignments
from surg.engine.user_code.importer import known_classes
from surg.errors import UserError
from surg.inference.onnx_export import export_onnx
from surg.models.build import new_encoder
from surg.pipeline.loading import build_recipe, recipe_values
from surg.pipeline.runner import Runner
from surg.progress import ignore_progress
from surg.registry.listing import save_copy
from surg.registry.teaching import prepare_teaching
from surg.registry.versions import BUNDLE_PATH
from surg.search.record import open_sweep
from surg.search.space import Space
from surg.search.space_loading import define_sweep
from tests import support
from tests.continual.toys import store_toy, toy_pixels
from tests.documented import blocks, commands
from tests.registry.sweeps import frames_of, make_labelled_subset, run_sweep_in_process, run_trials

PAGE = "docs/own-code.md"
EXAMPLES = "\n\n".join(blocks(PAGE, ["python"]))
(COMMAND,) = commands(PAGE)
OWN = parse_assignments(word for word in shlex.split(COMMAND) if "=" in word)
QUICK = {
    "data.size": [32, 48],
    "data.task": "3-1",
    "model.channels": 8,
    "base.max_updates": 2,
    "incremental.max_updates": 2,
    "inpaint.count": 2,
    "blend.samples": 4,
    "rebalance.enabled": False,
    "rebalance.max_updates": 2,
    "precision": "float32",
}
PREDICT_WITHOUT_SURG = """
import runpy, sys, pathlib, numpy
sys.modules["surg"] = sys.modules["pydantic"] = None
bundle = pathlib.Path(sys.argv[1])
segmenter = runpy.run_path(str(bundle / "loader.py"))["load_segmenter"](bundle)
numpy.save("logits.npy", segmenter.coarse_logits(numpy.load("frames.npy")))
"""


@pytest.fixture
def file(tmp_path, monkeypatch):
    """Change into a folder that holds the page's examples, and return their file."""
    folder = tmp_path / "study"
    folder.mkdir()
    monkeypatch.chdir(folder)
    (folder / "mine.py").write_text(EXAMPLES)
    return folder / "mine.py"


@pytest.fixture
def toy():
    return store_toy("toy", *toy_pixels())


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def plan_of(dataset, values):
    recipe = build_recipe("surgcss", QUICK | OWN | values)
    recipe.check()
    plan = recipe.full_plan(dataset, "float32", diagnose=False)
    recipe.check_user_code(plan)
    return plan


def computed(dataset, values):
    return Runner().run(plan_of(dataset, values)).computed


def test_an_edit_recomputes_only_the_stages_that_use_it(file, toy):
    frozen = {"model.frozen": True}
    state = Runner().run(plan_of(toy, frozen))
    assert "loss/Tversky" in state.entries["base"].manifest.curves
    assert "loss/anchor" in state.entries["incremental-1"].manifest.curves

    edit(file, "# strides 4, 8 and 16", "# three maps")
    file = file.rename(file.with_name("moved.py"))
    moved = {key: str(value).replace("mine.py", str(file)) for key, value in OWN.items()} | frozen
    assert computed(toy, moved) == []
    edit(file, "weight * drift", "weight * drift * 2")
    assert computed(toy, moved) == ["incremental-1", "evaluate"]
    edit(file, "0.3 * predicted", "0.4 * predicted")
    assert computed(toy, moved) == ["base", "incremental-1", "evaluate"]
    edit(file, "sum(projected)", "sum(projected) / 2")
    assert computed(toy, moved) == ["base", "incremental-1", "evaluate"]
    edit(file, "maps[1:]", "maps[:3]")
    assert computed(toy, moved) == ["features", "base", "incremental-1", "evaluate"]


def test_segment_trains_the_users_encoder_decoder_and_loss(file, toy):
    values = {key: value for key, value in (QUICK | OWN).items() if key.startswith("model.")}
    values |= {"data.size": [32, 48], "train.loss": OWN["base.loss"], "train.max_updates": 2}
    recipe = build_recipe("segment", values)
    plan = recipe.full_plan(toy, "float32", diagnose=False)
    recipe.check_user_code(plan)
    assert "loss/Tversky" in Runner().run(plan).entries["train"].manifest.curves

    edit(file, "sum(projected)", "sum(projected) / 2")
    edited = build_recipe("segment", values).full_plan(toy, "float32", diagnose=False)
    assert Runner().run(edited).computed[0] == "train"


def test_a_recipe_shows_its_classes_as_they_were_named(file):
    values = recipe_values(build_recipe("surgcss", OWN))
    assert {key: values[key] for key in OWN} == OWN


@pytest.mark.parametrize(
    ("attributes", "base_options"),
    [
        ("", {}),
        ('base_method = "self"', {"weight": 2}),
        ('base_method = "self"; incremental_only_options = ("weight",)', {"weight": 0.5}),
    ],
)
def test_options_count_in_a_base_step_that_the_method_trains(file, toy, attributes, base_options):
    edit(file, "    def losses(", f"    {attributes}\n\n    def losses(")
    edit(file, "teacher.logits)", "teacher.logits) if teacher else student.logits.mean()")
    (base,) = (node for node in plan_of(toy, {}) if node.name == "base")
    assert base.stage.options == base_options


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("class Tversky(Loss):", "class Tversky(Loss)", r"mine.py, line \d+ has a syntax error"),
        ("import torch\n", "import torhc\n", r"cannot be imported.* line \d+ .*'torhc'. Install"),
        ("class SumDecoder", "class SumDecoders", "model.decoder: .*Did you mean 'SumDecoders'"),
        ("Anchor(Method)", "Anchor(nn.Module)", "incremental.method: .*not a subclass of Method"),
        ("maps[1:]", "maps[1]", r"model.backbone: `extract`.*shape \(2, 24, 8, 12\)"),
        ("maps[1:]", "maps[::-1]", "model.backbone: .*its finest map first"),
        ("(3, 16)", "(4, 16)", r"model.backbone: .*RuntimeError at line \d+ of mine.py"),
        ("add_classifier(width)", "add_classifier(5)", r"model.decoder: .* 5 channels.*\(2, 8, "),
        ("self.add_classifier(width)", "pass", "model.decoder: .*has no classifier"),
        ("width = spec.channels", "width = spec.channels; Settings", "uses surg.settings.Settings"),
        (")).mean()", "))", r"base.loss: .*a scalar tensor.*shape \(4,\)"),
        ("logits.softmax(1)", "logits.detach()", "base.loss: .*has no gradient"),
        ("logits[:, :old_count]", "logits", r"incremental.method: .*Error at line \d+ of mine.py"),
        ("weight * drift", "weight", "incremental.method: `losses`.*'anchor': .*float"),
        ("def losses", "def loss", "incremental.method: .*must define `losses`"),
    ],
)
@pytest.mark.filterwarnings("ignore:Using a target size")
def test_a_broken_file_is_refused_before_training(file, toy, home, old, new, message):
    edit(file, old, new)
    with pytest.raises(UserError, match=message):
        surg.run("surgcss", data="toy", preset="demo", set=QUICK | OWN)
    assert not list(home.glob("cache/*/manifest.json"))


@pytest.mark.parametrize(
    ("name", "message"),
    [("nine.py:A", "There is no file .*study/nine.py"), ("mine.py", "mine.py:ClassName")],
)
def test_a_wrong_name_is_refused(file, name, message):
    with pytest.raises(UserError, match=f"model.decoder: .*{message}"):
        build_recipe("surgcss", {"model.decoder": name})


def test_an_encoder_starts_from_the_weights_that_are_named(file, tmp_path):
    def encoder(weights):
        model = build_recipe("surgcss", OWN | {"model.weights": weights}).model
        return new_encoder(model, model.weights_source(), (32, 48))

    hook = "    def load_pretrained(self):\n        nn.init.ones_(self.stages[0][0].bias)\n\n"
    edit(file, "    def extract", hook + "    def extract")
    assert encoder("random").stages[0][0].bias.max() < 1
    state = encoder("pretrained").state_dict()
    save_file(state, tmp_path / "good.safetensors")
    assert encoder(str(tmp_path / "good.safetensors")).stages[0][0].bias.min() == 1

    del state["stages.0.0.bias"]
    save_file(state, tmp_path / "partial.safetensors")
    with pytest.raises(UserError, match=r"model\.weights: .*stages\.0\.0\.bias"):
        encoder(str(tmp_path / "partial.safetensors"))


def test_a_sweep_refuses_to_mix_versions(file, toy):
    def define():
        space = Space(recipe="surgcss", objective={"metric": "val/miou"}, configurations=[{}])
        return define_sweep(space, "toy", "demo", QUICK | OWN)

    record = run_trials("own", define(), [{}])
    edit(file, "# strides 4, 8 and 16", "\n\nclass Unused: ...")
    record.check_continues(define())
    edit(file, "0.3 * predicted", "0.4 * predicted")
    with pytest.raises(UserError, match=r"(?s)ran with other code.*study/mine.py \(Tversky\)"):
        record.check_continues(define())


@pytest.mark.slow
def test_workers_run_a_file_that_they_lack(file, toy):
    # The file deletes itself when the driver imports it.
    file.write_text(f"{EXAMPLES}\nimport pathlib\npathlib.Path(__file__).unlink(missing_ok=True)\n")
    (file.parent / "space.yaml").write_text(
        "recipe: surgcss\nobjective: {metric: val/miou}\n"
        "params: {model.decoder: {choices: [linear, 'mine.py:SumDecoder']}}\n"
        "baseline: {model.decoder: linear}\n"
    )
    values = {key: value for key, value in (QUICK | OWN).items() if key != "model.decoder"}
    options = [f"--set={key}={value}" for key, value in values.items()]
    options += ["--data=toy", "--preset=demo", "--name=own", "--trials=2", "--concurrency=1"]
    support.surg("sweep", "space.yaml", *options, cwd=file.parent)
    assert [trial.state for trial in open_sweep("own").trials()] == ["COMPLETE"] * 2
    assert not file.exists()


@pytest.mark.slow
def test_the_promoted_model_needs_neither_surg_nor_the_file(file, tmp_path, monkeypatch):
    support.make_tiny()
    dataset = make_labelled_subset("old", ["grasper", "hook"])
    values = QUICK | OWN | {"data.task": "1-1", "rebalance.enabled": True}
    run_sweep_in_process("own", [{}], data="old", values=values)
    file.unlink()
    known_classes.clear()  # as in a new process
    monkeypatch.chdir(tmp_path)

    uri = surg.promote("own", force=True).uri  # after two updates, it predicts only background
    save_copy("own", tmp_path / "model")
    bundle = tmp_path / "model" / BUNDLE_PATH
    frames = frames_of(dataset, "test")
    np.save("frames.npy", frames)
    support.command(sys.executable, "-c", PREDICT_WITHOUT_SURG, bundle, cwd=tmp_path)
    expected = surg.load_model(uri, "cpu").coarse_logits(frames)
    np.testing.assert_allclose(np.load("logits.npy"), expected, atol=1e-4)
    assert export_onnx(bundle, tmp_path / "model.onnx").agreement > 99.9

    known_classes.clear()
    make_labelled_subset("scissors", ["scissors"])
    joined, overrides = prepare_teaching(uri, "scissors", None, ignore_progress)
    quick = {key: value for key, value in QUICK.items() if key.endswith(("updates", "samples"))}
    del quick["base.max_updates"], overrides["pipeline"]
    recipe = build_recipe("teach", quick | overrides)
    taught = Runner().run(recipe.full_plan(find_dataset(joined), "float32", diagnose=False))
    assert "val/iou/scissors" in taught.entries["evaluate"].metrics
