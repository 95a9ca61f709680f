"""Tests promotion, the comparison with the current champion, and rollback."""

import json
import os
import shutil

import pytest

from surg import api
from surg.data.phantom import make_phantom
from surg.data.store.catalog import open_dataset
from surg.execution.task import Outcome
from surg.inference.bundle import NOTICE
from surg.models.build import HEAD_FILE
from surg.pipeline.runner import Runner
from surg.registry.guard import reason_to_refuse
from surg.registry.lineage import Lineage
from surg.registry.model_card import model_card
from surg.registry.versions import Registry
from surg.search.record import open_as_driver, open_sweep
from surg.search.trial_promotion import build_candidates, promote_sweep
from surg.single_run import RUNS_EXPERIMENT
from tests.registry.sweeps import (
    FUSIONS,
    ROSIS,
    TRAINED,
    run_sweep_in_process,
    run_trials,
    trials_best_first,
)
from tests.support import surg

pytestmark = pytest.mark.usefixtures("promoted_home")

BARELY_TRAINED = TRAINED | {"base.max_updates": 3, "rebalance.enabled": False}


def aliases(model):
    return {version.number: version.aliases for version in Registry().versions(model)}


@pytest.fixture
def lineage(model):
    return Lineage.read(model / "lineage.json")


def stages_in_cache(promoted_home):
    manifests = (promoted_home / "cache").glob("*/manifest.json")
    return {json.loads(path.read_text())["entry"]["stage"] for path in manifests}


def test_the_best_trial_is_promoted_with_its_scores_and_a_card(cli, lineage):
    best = open_sweep("main").best()
    assert lineage.trial == best.number
    assert lineage.metrics["val/miou_old"] == pytest.approx(best.outcome.metrics["val/miou_old"])
    assert {"test/miou", "native/val/challenge_iou", "native/test/miou"} <= lineage.metrics.keys()
    card = cli("models", "show", "models:/main@champion").out
    scores = f"| miou | {best.value:.2f} | {lineage.metrics['test/miou']:.2f} |"
    for fact in (NOTICE, open_dataset("tiny").digest, scores, "| 2 | hook |", "phantom"):
        assert fact in card
    (listed,) = json.loads(cli("models", "list", "main", "--json").out)["versions"]
    assert (listed["aliases"], listed["val"]) == (["champion"], best.value)
    assert "champion" in cli("models").out


def test_promoting_twice_makes_no_second_version(cli):
    again = json.loads(cli("promote", "main", "--json").out)
    assert (again["version"], again["new_version"], again["replaced"]) == (1, False, None)
    assert aliases("main") == {1: ["champion"]}


def test_a_worse_trial_is_refused_until_forced_and_rollback_undoes_that(cli):
    best, second, third = trials_best_first("main")
    promote = ("promote", "main", "--model", "compared", "--trial")
    cli(*promote, second)
    assert "it is worse" in cli(*promote, third, status=2).err
    assert aliases("compared") == {1: ["champion"]}
    assert "replaces version 1" in cli(*promote, best).out
    assert "it is worse" in cli(*promote, second, status=2).err  # though it has a version
    cli(*promote, third, "--alias", "challenger")
    cli(*promote, third, "--force")
    assert aliases("compared") == {1: [], 2: [], 3: ["challenger", "champion"]}

    for expected in (2, 1):
        cli("models", "rollback", "compared")
        assert Registry().resolve("compared").number == expected
    assert "--to VERSION" in cli("models", "rollback", "compared", status=2).err
    cli("models", "rollback", "compared", "--to", 2)
    cli("models", "rollback", "compared", "--to", 3)
    Registry().client.delete_model_version("compared", "2")
    cli("models", "rollback", "compared")
    assert aliases("compared") == {1: ["champion"], 3: ["challenger"]}


@pytest.mark.slow
def test_only_the_same_validation_frames_make_models_comparable(cli):
    make_phantom("more-training", {"train": 7, "val": 6, "test": 1})
    make_phantom("other-frames", {"train": 6, "val": 6}, seed=1)
    for name in ("more-training", "other-frames"):
        run_sweep_in_process(name, [{}], data=name, values=BARELY_TRAINED)
    refusal = cli("promote", "other-frames", "--model", "main", status=2)
    assert "cannot be compared" in refusal.err and not refusal.out
    assert "it is worse" in cli("promote", "more-training", "--model", "main", status=2).err
    assert aliases("main") == {1: ["champion"]}
    assert not any("test/" in name for name in promote_sweep("other-frames").metrics)


@pytest.mark.parametrize(
    ("changes", "scores", "expected"),
    [
        ({}, {}, None),
        ({}, {"val/miou": -1}, "worse, with val/miou"),
        ({"scoring_digest": "other size"}, {"val/miou": -1, "native/val/miou": 1}, None),
        ({"scoring_digest": "other size"}, {"val/miou": 1, "native/val/miou": -1}, "native/val"),
        ({"scoring_digest": "other task", "objective": "val/miou_old"}, {}, "cannot be compared"),
        ({"objective": "val/miou_old"}, {"val/miou_old": 5, "val/miou": -1}, "with val/miou "),
        ({"objective": "val/miou_old", "higher_is_better": False}, {"val/miou_old": 5}, "worse"),
        ({"objective_scores_model": False}, {}, None),
        ({"objective_scores_model": False}, {"native/val/miou": -1}, "worse, with native/val/miou"),
    ],
)
def test_models_are_compared_only_by_metrics_measured_alike(lineage, changes, scores, expected):
    metrics = {name: value + scores.get(name, 0) for name, value in lineage.metrics.items()}
    reason = reason_to_refuse(lineage.model_copy(update=changes | {"metrics": metrics}), lineage)
    assert reason is None if expected is None else expected in reason


def test_a_worse_model_that_ties_on_an_earlier_stage_is_refused(cli):
    best, _, worst = trials_best_first("main")
    run_sweep_in_process("early", objective="val/miou_before_fusion")
    cli("promote", "early", "--trial", best)
    assert "it is worse" in cli("promote", "early", "--trial", worst, status=2).err
    assert "MLFLOW_TRACKING_URI" not in os.environ


def test_a_folder_with_a_registered_models_name_is_ambiguous(cli, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(model, "main")
    assert "./main or models:/main@champion" in cli("models", "show", "main", status=2).err
    assert NOTICE in cli("models", "show", "./main").out

    (tmp_path / "broken.db").write_text("This is no database. " * 20)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/broken.db")
    assert "does not answer" in cli("models", "list", status=2).err
    assert NOTICE in cli("models", "show", "main").out


def test_credentials_are_hidden_in_a_models_files(cli, tmp_path):
    run_sweep_in_process("secret", [{"inpaint.score.weights": "https://me:hunter2@store/w"}])
    promote_sweep("secret")
    cli("models", "save", "secret", "--out", tmp_path)
    for name in ("MODEL_CARD.md", "lineage.json", "recipe.yaml"):
        text = (tmp_path / name).read_text()
        assert "@store/w" in text and "hunter2" not in text


def test_credentials_are_hidden_in_the_record_of_a_single_run():
    values = BARELY_TRAINED | {"inpaint.score.weights": "https://me:hunter2@store/w"}
    result = api.run("surgcss", data="tiny", preset="demo", set=values)
    client = Registry().client
    run, *_ = client.search_runs([client.get_experiment_by_name(RUNS_EXPERIMENT).experiment_id])
    assert run.data.params["inpaint.score.weights"] == "https://***@store/w"
    assert "hunter2" not in result.recipe


def test_a_long_card_fits_the_registry():
    registry = Registry()
    run_id = open_sweep("main").note("mlflow/0")
    registry.add("wordy", run_id, {}, "word " * 2000)
    assert len(registry.client.get_model_version("wordy", "1").description) == 5000


def test_a_champion_from_another_tool_is_listed_and_not_replaced(cli, tmp_path):
    client = Registry().client
    for name in ("foreign", 'it\'s "odd"'):
        client.create_registered_model(name)
        client.create_model_version(name, tmp_path.as_uri(), tags={"val": "passed"})
        client.set_registered_model_alias(name, "champion", "1")
    assert 'it\'s "odd"' in cli("models", "list").out
    assert "cannot be compared" in cli("promote", "main", "--model", "foreign", status=2).err


@pytest.mark.parametrize("objective", ["val/miou", "val/miou_before_fusion"])
def test_a_model_that_does_not_reproduce_its_score_registers_nothing(cli, objective):
    def inflate(outcome):
        outcome.metrics["val/miou"] += 0.2

    name = f"inflated-{objective.removeprefix('val/')}"
    definition = open_sweep("main").definition
    goal = definition.space.objective.model_copy(update={"metric": objective})
    space = definition.space.model_copy(update={"objective": goal})
    run_trials(name, definition.model_copy(update={"space": space}), FUSIONS[:1], inflate)
    assert "Nothing was registered" in cli("promote", name, "--force", status=1).err
    assert name not in Registry().names


def test_without_the_cache_the_weights_come_from_mlflow(
    promoted_home, without_cache, model, tmp_path, cli
):
    promote_sweep("main", model="restored")
    assert not {"base", "incremental-1", "rebalance", "fuse"} & stages_in_cache(promoted_home)
    cli("models", "save", "restored", "--out", tmp_path / "copy")
    for weights in model.rglob("*.safetensors"):
        assert (tmp_path / "copy" / weights.relative_to(model)).read_bytes() == weights.read_bytes()


def test_weights_that_a_second_training_left_in_the_cache_are_not_packaged(
    promoted_home, without_cache, monkeypatch
):
    record = run_sweep_in_process("twice", [{}], values=BARELY_TRAINED | {"seed": 6})
    first = (
        build_candidates(record, record.best(), {})[0].entries["base"].path(HEAD_FILE).read_bytes()
    )
    shutil.rmtree(promoted_home / "cache")
    with monkeypatch.context() as patch:  # as on a GPU, a second training differs
        patch.setattr("surg.training.loop.derive_seed", lambda seed, update: update)
        again = Runner().run(record.definition.plan({}, open_dataset("tiny"), "float32"))
    assert again.entries["base"].path(HEAD_FILE).read_bytes() != first
    entries = build_candidates(record, record.best(), {})[0].entries
    assert entries["base"].path(HEAD_FILE).read_bytes() == first


def test_a_prompt_file_that_changed_since_the_sweep_is_not_packaged(cli, tmp_path):
    (prompts := tmp_path / "prompts.yaml").write_text("name: A {name}")
    values = ROSIS | {"train.max_updates": 1, "predict.file": str(prompts)}
    run_sweep_in_process(
        "worded", [{}], recipe="rosis", values=values, objective="val/challenge_iou"
    )
    prompts.write_text("name: One {name}")
    assert "prompts.yaml' is not what it was" in cli("promote", "worded", status=2).err


@pytest.mark.slow
def test_prediction_needs_no_cache_and_prints_no_warning(without_cache, tmp_path):
    open_dataset("tiny").image(0).save(frame := tmp_path / "frame.png")
    done = surg("predict", "models:/main@champion", frame, "--out", "out", cwd=tmp_path)
    assert (tmp_path / "out/labels/frame.png").exists()
    assert done.stderr == ""
    assert {path.name for path in tmp_path.iterdir()} == {"frame.png", "out"}


@pytest.mark.slow
def test_promotion_prints_no_warning_and_copies_nothing_from_the_working_folder(tmp_path, cli):
    (tmp_path / "pyproject.toml").write_text("[project]\nname = 'x'\ndependencies = ['surg']\n")
    (tmp_path / "uv.lock").write_text("version = 1\n")
    done = surg("promote", "main", "--model", "quiet", cwd=tmp_path)
    assert [line for line in done.stderr.splitlines() if not line.startswith("Scoring")] == []
    assert {path.name for path in tmp_path.iterdir()} == {"pyproject.toml", "uv.lock"}
    cli("models", "save", "quiet", "--out", tmp_path / "copy")
    assert not (tmp_path / "copy/uv.lock").exists()


def test_weights_in_neither_the_cache_nor_mlflow_are_trained_again(promoted_home, without_cache):
    run_sweep_in_process("lost", [{}], values=BARELY_TRAINED | {"seed": 5})
    client = Registry().client
    base = client.get_run(open_sweep("lost").note("mlflow/0")).data.tags["stage.incremental-1"]
    shutil.rmtree(promoted_home / "mlflow/artifacts/surg stages" / base)
    shutil.rmtree(promoted_home / "cache")
    assert promote_sweep("lost").version == 1
    assert "base" in stages_in_cache(promoted_home)


def test_only_a_complete_trial_can_be_promoted(cli):
    with open_as_driver("failing", open_sweep("main").definition) as record:
        record.end(record.begin(FUSIONS[0]).number, Outcome(error="out of memory"))
    assert "no complete trial" in cli("promote", "failing", status=2).err
    assert "is FAIL" in cli("promote", "failing", "--trial", 0, status=2).err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("promote mian", "Did you mean 'main'"),
        ("promote main --trial 9", "does not exist"),
        ("promote main --model a'b", "cannot name a model"),
        ("promote main --alias latest", "cannot be an alias"),
        ("promote main --alias v2", "cannot be an alias"),
        ("models show models:/mian@champion", "Did you mean 'main'"),
        ("models show models:/main@chamion", "Did you mean 'champion'"),
        ("models show models:/main/7", "no version 7"),
        ("models show runs:/1/model", "is not a model"),
        ("models rollback main --to 7", "no version 7"),
        ("models save main --out .", "not an empty folder"),
    ],
)
def test_mistakes_get_one_message(cli, words, message):
    assert message in cli(*words.split(), status=2).err


def test_markup_in_class_names_is_escaped_in_the_card(lineage):
    metadata = {"classes": ["bg", "<b>a|b</b>"], "colours": [[0, 0, 0]] * 2, "size": [32, 64]}
    assert r"| 1 | \<b\>a\|b\</b\> | #000000 |" in model_card(lineage, metadata, [1])
