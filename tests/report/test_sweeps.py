"""Tests of verdicts and reports, on sweeps that really ran."""

import json
import math
import shutil
import sys
from dataclasses import replace
from statistics import fmean

import pytest

import surg
from surg.data import phantom
from surg.engine.cache import StageCache
from surg.engine.dotted_keys import parse_assignments
from surg.errors import UserError
from surg.metrics.counts import COUNTS_FILE, VideoCounts, ratio_score
from surg.pipeline.loading import build_recipe, recipe_values, resolve_recipe
from surg.report.gather import gather_contents
from surg.report.rebuild_command import rebuild_command
from surg.search.record import open_as_driver, open_sweep
from surg.search.strategy.confirm import ConfirmationRequest, plan_confirmation
from surg.search.verdicts.on_validation import metric_ratios, video_counts
from surg.tracking.store import connect
from tests.report.sweeps import FUSION_PARAMS, HOSTILE_NAMES, make_definition, run_trials
from tests.support import command

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("sweeps")]

ROSIS = {"data.size": [32, 64], "train.max_updates": 3}


def metrics_without_counts(trial):
    """Check each metric that the trial's counts give, and return the names of the others."""
    ratios_by_metric = {
        name: metric_ratios(video_counts(trial), name) for name in trial.outcome.metrics
    }
    for name, ratios in ratios_by_metric.items():
        if ratios is not None:
            score = float(ratio_score(ratios.sum(0)))
            expected = trial.outcome.metrics[name]
            assert score == pytest.approx(expected) or (math.isnan(score) and expected == 0), name
    return {name for name, ratios in ratios_by_metric.items() if ratios is None}


def test_the_records_counts_give_every_score_of_the_final_model():
    trial = open_sweep("main").best()
    assert all("_before_" in name for name in metrics_without_counts(trial))
    assert {
        "val/miou_old",
        "val/miou_new",
        f"val/iou/{HOSTILE_NAMES[2]}",
    } <= trial.outcome.metrics.keys()


def test_status_gives_the_verdict_without_the_cache_or_heavy_imports(sweeps, tmp_path):
    expected = surg.status("main")
    verdict, baseline = expected["verdict"], expected["trials"][0]["value"]
    assert verdict["scored_gain"] == max(t["value"] for t in expected["trials"][1:]) - baseline
    assert verdict["low"] < verdict["gain"] < verdict["high"] and verdict["videos"] == 6
    shutil.copytree(sweeps / "sweeps", tmp_path / "bare" / "sweeps")
    script = (
        "import sys; from surg.cli.main import app; app(['status', 'main'], standalone_mode=False);"
        "print({'torch', 'ray', 'mlflow', 'matplotlib'} & sys.modules.keys())"
    )
    printed = command(sys.executable, "-c", script, SURG_HOME=tmp_path / "bare").stdout
    assert verdict["text"] in printed
    assert printed.endswith("set()\n")


def test_a_report_without_the_cache_lacks_only_its_frames(sweeps, tmp_path, monkeypatch):
    with_cache = gather_contents(open_sweep("main"), frames=False)
    for part in ("sweeps", "datasets"):
        shutil.copytree(sweeps / part, tmp_path / "bare" / part)
    monkeypatch.setenv("SURG_HOME", str(tmp_path / "bare"))
    without_cache = gather_contents(open_sweep("main"), frames=True)
    assert "no longer here" in without_cache.gallery.note
    assert (without_cache.class_gains, without_cache.stage_seconds) == (
        with_cache.class_gains,
        with_cache.stage_seconds,
    )
    assert without_cache.class_gains and not list((tmp_path / "bare" / "cache").iterdir())
    assert without_cache.command == with_cache.command
    phantom.make_phantom("odd", {"train": 1, "val": 1})  # other data takes the name
    assert gather_contents(open_sweep("main"), frames=False).command.startswith("# First import")


def test_damaged_counts_are_computed_again():
    params = {"fuse.mode": "replace", "fuse.top_k": 0.7}
    first = run_trials("intact", [params]).best()
    StageCache().find(first.outcome.stages["evaluate"]).path(COUNTS_FILE).write_bytes(b"damaged")
    second = run_trials("recomputed", [params]).best()
    assert (second.outcome.computed, second.outcome.counts) == (["evaluate"], first.outcome.counts)


def test_an_objective_without_counts_cannot_tell():
    run_trials("early", FUSION_PARAMS[:2], make_definition(objective="val/miou_before_fusion"))
    verdict = surg.status("early")["verdict"]
    assert (verdict["word"], verdict["low"]) == ("cannot tell", None)
    assert "no counts per video that give val/miou_before_fusion" in verdict["text"]


def test_each_objective_of_a_front_has_its_verdict():
    definition = make_definition(objective="val/miou_old", against="val/miou_new")
    record = run_trials("front", FUSION_PARAMS, definition)
    table = surg.trials("front")
    comparisons = gather_contents(record, frames=False).trials.comparisons
    compared = {comparison.metric: comparison.trial for comparison in comparisons}
    assert compared == {name: table[name][1:].idxmax() for name in ("val/miou_old", "val/miou_new")}
    assert sorted(table.index[table["pareto"]]) == sorted(surg.status("front")["front"])


def test_promotion_gives_a_verdict_on_the_test_split():
    run_trials("promoted", [FUSION_PARAMS[0], FUSION_PARAMS[-1]])
    trial = surg.promote("promoted", trial=1, alias="trial1")
    baseline = surg.promote("promoted", trial=0, alias="trial0")
    gain = trial.metrics["test/miou"] - baseline.metrics["test/miou"]
    verdict = trial.verdict
    assert gain and verdict["gain"] == pytest.approx(gain)
    assert (verdict["split"], verdict["videos"], verdict["trial"]) == ("test", 6, 1)
    assert "the baseline itself" in baseline.verdict["text"]
    assert surg.status("promoted")["test_verdicts"] == [verdict]


def test_a_confirmed_sweep_has_a_verdict_over_its_seeds():
    seeds = [{"seed": 1}, {"seed": 2}]
    run_trials(
        "confirmed", [FUSION_PARAMS[0], FUSION_PARAMS[-1]], confirm=ConfirmationRequest(2, seeds)
    )
    summary = surg.status("confirmed")
    means = {each["number"]: fmean(each["scores"]) for each in summary["confirmation"]["ranking"]}
    verdict = summary["verdict"]
    assert verdict["gain"] == pytest.approx(means[1] - means[0])  # there is no other to select
    assert "over 6 validation videos and 2 seeds" in verdict["text"]
    assert surg.trials("confirmed")["confirmed_value"].to_dict() == means
    assert surg.promote("confirmed", trial=1).verdict["runs"] == 2


def test_the_counts_of_a_segment_trial_give_every_score():
    space = {"recipe": "segment", "objective": "val/isi_iou", "baseline": {}}
    space["params"] = {"train.lr": {"low": 0.001, "high": 0.01}}
    values = {"train.min_updates": 20, "data.size": [32, 56], "model.channels": 8}
    record = run_trials("plain", [{}], make_definition(values=values, **space))
    (trial,) = record.trials()
    assert {"val/dice", "val/isi_iou"} <= trial.outcome.metrics.keys()
    assert not metrics_without_counts(trial)


def test_rosis_has_a_verdict_and_frames():
    space = {"recipe": "rosis", "objective": "val/mc_iou", "baseline": {}}
    space["params"] = {"combine.threshold": {"low": 0, "high": 1}}
    trials = [{"combine.threshold": 0.9}, {"combine.threshold": 0.0}]
    record = run_trials("text", trials, make_definition(values=ROSIS, **space))
    assert not metrics_without_counts(record.trials()[1])
    contents = gather_contents(record, frames=True)
    (comparison,) = contents.trials.comparisons
    assert comparison.verdict.gain == pytest.approx(comparison.scored_gain)
    assert len(contents.gallery.worst) == 4
    scores = record.trials()[1].outcome.metrics
    assert [gain.trial_iou for gain in contents.class_gains] == pytest.approx(
        [scores[f"val/class_iou/{name}"] for name in HOSTILE_NAMES]
    )


def shell_arguments(line):
    """Return the arguments that a real shell would pass to `surg` for this command line."""
    echo = f"{sys.executable} -c 'import json, sys; print(json.dumps(sys.argv[1:]))'"
    return json.loads(command("sh", "-c", echo + line.removeprefix("surg")).stdout)


def test_the_pages_command_rebuilds_the_winner():
    record = open_sweep("main")
    _, recipe, _, data, _, preset, *rest = shell_arguments(
        gather_contents(record, frames=False).command
    )
    result = surg.run(recipe, data=data, preset=preset, set=parse_assignments(rest[1::2]))
    assert (result.computed, result.metrics["val/miou"]) == ([], record.best().value)


@pytest.mark.parametrize("text", [*HOSTILE_NAMES, "1e-3", "null", "a: b", "two\nlines", " x ", ""])
def test_any_value_survives_the_shell(text):
    chosen = {"data.task": text, "data.class_order": [text, "b"], "base.lr": 1e-5}
    values = recipe_values(build_recipe("surgcss", chosen))
    _, _, _, _, _, preset, *rest = shell_arguments(rebuild_command("surgcss", "odd", values))
    overrides = parse_assignments(rest[1::2])
    _, read = resolve_recipe("surgcss", preset=preset, default_preset="", overrides=overrides)
    assert recipe_values(build_recipe("surgcss", read)) == values


def test_the_command_writes_the_page_and_logs_it(tmp_path, capsys):
    from surg.cli.main import app

    out = tmp_path / "new" / "main.html"
    app(["report", "main", "--out", str(out), "--no-frames", "--json"], standalone_mode=False)
    written = json.loads(capsys.readouterr().out)
    assert written["mlflow_run_id"] == surg.status("main")["mlflow_run_id"]
    connect().download_artifacts(written["mlflow_run_id"], "report.html", str(tmp_path))
    assert (tmp_path / "report.html").read_bytes() == out.read_bytes()


def test_the_page_is_written_though_mlflow_is_broken(tmp_path, monkeypatch, capsys):
    (tmp_path / "broken.db").write_text("This is no database. " * 20)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/broken.db")
    run_trials("offline", [])
    assert surg.write_report("offline", tmp_path / "page.html").mlflow_run_id is None
    assert "not in MLflow" in capsys.readouterr().err
    assert "Cannot tell" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize("suffix", ["csv", "parquet", "tex"])
def test_an_empty_sweep_exports_its_headings(tmp_path, suffix):
    run_trials("empty", [])
    surg.write_report("empty", out := tmp_path / f"empty.{suffix}")
    assert (b"Trial &" if suffix == "tex" else b"number") in out.read_bytes()


@pytest.mark.parametrize(
    ("sweep", "out", "message"),
    [
        ("mian", "a.csv", "Did you mean 'main'"),
        ("main", "a.pdf", "must end in .html"),
        ("main", "file/a.csv", "Cannot write"),
    ],
)
def test_a_users_mistake_gets_a_clear_message(tmp_path, sweep, out, message):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=message):
        surg.write_report(sweep, tmp_path / out)


def test_reruns_on_folds_add_their_videos():
    """Reuse the outcomes of `main`, with different video ids in each fold."""
    baseline, *_, trial = (each.outcome for each in open_sweep("main").trials())

    def on_fold(outcome, fold):
        counts = VideoCounts.unpack(outcome.counts)
        moved = replace(counts, videos=[video + 100 * fold for video in counts.videos])
        return outcome.model_copy(update={"counts": moved.pack()})

    with open_as_driver("folds", make_definition()) as record:
        for params, outcome in ((FUSION_PARAMS[0], baseline), (FUSION_PARAMS[-1], trial)):
            record.end(record.begin(params).number, outcome)
        unconfirmed = surg.status("folds")["verdict"]
        folds = ConfirmationRequest(2, [{"data.fold": 1}, {"data.fold": 2}])
        for original, change in plan_confirmation(record, folds):
            assert surg.status("folds")["verdict"] == unconfirmed  # until the confirmation is over
            rerun = record.begin_rerun(original, change)
            record.end(rerun.number, on_fold(original.outcome, change["data.fold"]), rerun=True)
    verdict = surg.status("folds")["verdict"]
    assert verdict["gain"] == pytest.approx(unconfirmed["gain"])
    assert "over 12 validation videos and 2 folds" in verdict["text"]


@pytest.mark.parametrize("suffix", ["html", "csv", "tex"])
def test_credentials_reach_no_report(tmp_path, suffix):
    with open_as_driver("secret", make_definition()) as record:
        trial = record.begin({"model.weights": "https://me:hunter2@store/w?token=hunter2"})
        record.end(trial.number, open_sweep("main").best().outcome)
    surg.write_report("secret", out := tmp_path / f"report.{suffix}", frames=False)
    assert "@store/w" in out.read_text() and "hunter2" not in out.read_text()
