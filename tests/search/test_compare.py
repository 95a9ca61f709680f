"""Tests of `surg compare`. Only the last one starts Ray."""

import csv
import io
import json
import shutil
import subprocess

import numpy as np
import pytest
from markdown_it import MarkdownIt
from scipy import stats

import surg
from surg.data.phantom import CLASSES, make_phantom
from surg.errors import UserError
from surg.execution.task import Outcome
from surg.metrics.counts import VideoCounts
from surg.pipeline.runner import Runner
from surg.report.comparison import as_csv, as_latex, as_markdown
from surg.search.compare import collect_scores
from surg.search.compare_plan import CompareOptions, plan_comparison
from surg.search.record import open_sweep, sweep_names
from tests.report.sweeps import HOSTILE_NAMES
from tests.search.toy import define, drive
from tests.support import TINY, TINY_OPTIONS, surg_json

MIOU = {1: [60.0, 62.0, 67.0, 61.0], 2: [63.0, 66.0, 69.5, 61.0], 3: [50.0, 71.0, 55.0, 61.0]}
DEPTHS = {"knobs.depth": [1, 2, 3]}


def tabulated_outcome(task):
    """Return the score in `MIOU` of the task's depth and seed."""
    miou = MIOU[task.values["knobs.depth"]][task.values["seed"]]
    scores = {"miou": miou, "miou_old": 100 - miou, "miou_new": 5.0, f"iou/{CLASSES[1]}": miou / 2}
    return Outcome(metrics={f"val/{name}": score for name, score in scores.items()})


def compare(recipe="toy", overrides=None, work=tabulated_outcome, **options):
    """Run a comparison with `work` in place of Ray's workers, and return its result."""
    checked = CompareOptions(data="tiny", preset="demo", **options)
    plan = plan_comparison(recipe, overrides or {}, checked)
    record = drive(plan.definition, plan.budget().trials, name=plan.name, work=work)
    return collect_scores(plan, record, Runner())


def test_each_row_has_its_seeds_scores_and_a_paired_test_against_the_first():
    rows = compare(vary=DEPTHS)["rows"]
    assert [row["params"] for row in rows] == [{"knobs.depth": depth} for depth in MIOU]
    first = MIOU[1][:3]
    for row, scores in zip(rows, MIOU.values(), strict=True):
        assert row["values"] == scores[:3]
        assert row["mean"] == pytest.approx(np.mean(scores[:3]))
        assert row["std"] == pytest.approx(np.std(scores[:3], ddof=1))
    assert (rows[0]["difference"], rows[0]["p_value"]) == (None, None)
    for row in rows[1:]:
        assert row["difference"] == pytest.approx(row["mean"] - np.mean(first))
        assert row["p_value"] == pytest.approx(stats.ttest_rel(row["values"], first).pvalue)


def test_more_seeds_or_variants_or_another_order_run_only_what_is_new():
    name = compare(vary={"knobs.depth": [1, 2]}, seeds=2)["name"]
    assert len(open_sweep(name).trials()) == 4
    result = compare(vary={"knobs.depth": [3, 2]}, seeds=3)
    assert [row["values"] for row in result["rows"]] == [MIOU[3][:3], MIOU[2][:3]]
    assert (sweep_names(), len(open_sweep(name).trials())) == ([name], 8)
    # Other shared settings make another sweep, since its scores would differ.
    assert compare(overrides={"knobs.a": 0.1}, vary=DEPTHS)["name"] != name


def test_the_bare_recipe_does_not_run_unless_it_is_a_variant():
    name = compare(vary={"knobs.depth": [2, 3]}, seeds=1)["name"]
    assert [trial.params["knobs.depth"] for trial in open_sweep(name).trials()] == [2, 3]


@pytest.mark.parametrize(("metric", "kind"), [("miou", "iou"), ("mc_iou", "class_iou")])
def test_the_classes_show_the_same_kind_of_iou_as_the_tested_score(metric, kind):
    names = ["miou", "mc_iou", "iou/hook", "class_iou/hook"]
    outcome = Outcome(metrics={f"val/{name}": 1.0 for name in names})
    result = compare("segment", vary={"train.lr": [0.1]}, metric=metric, work=lambda task: outcome)
    assert [column["metric"] for column in result["columns"]] == [metric, f"{kind}/hook"]


def test_named_variants_are_crossed_with_vary_and_beat_the_shared_settings(tmp_path):
    path = tmp_path / "variants.yaml"
    path.write_text("Plain:\nDeep: {knobs: {depth: 3}}")
    result = compare(
        overrides={"knobs.depth": 2, "seed": 2}, variants=path, vary={"knobs.b": "0:1:1"}, seeds=1
    )
    rows = [(row["variant"], row["params"]["knobs.b"], row["mean"]) for row in result["rows"]]
    assert rows == [("Plain", 0, 69.5), ("Plain", 1, 69.5), ("Deep", 0, 55), ("Deep", 1, 55)]
    assert "±" not in as_markdown(result).decode()


def test_folds_are_the_samples_and_seeds_are_averaged_within_them():
    def score_fold(task):
        fold, _count = task.values["cv_fold"]
        shift = task.values["seed"] - fold  # 0 or 1, so the mean of the two seeds adds 0.5
        metrics = {"val/miou": MIOU[task.values["knobs.depth"]][fold] + shift}
        if fold == 0:  # the other folds lack this class
            metrics[f"val/iou/{CLASSES[1]}"] = 7.0
        # In these counts each class has an IoU of 4/10.
        tables = {"videos": np.array([fold]), "confusion": np.array([[[4, 3], [3, 4]]])}
        return Outcome(metrics=metrics, counts=VideoCounts.of(tables, CLASSES[:2], [1], []).pack())

    result = compare(vary=DEPTHS, folds=3, seeds=2, work=score_fold)
    row = result["rows"][1]
    assert (row["values"], row["pooled"]) == ([63.5, 66.5, 70.0], pytest.approx(40))
    assert row["scores"][f"iou/{CLASSES[1]}"] == {"values": [7, None, None], "mean": 7, "std": None}
    assert row["p_value"] > stats.ttest_rel(MIOU[2][:3], MIOU[1][:3]).pvalue
    assert "| Pooled |" in as_markdown(result).decode()
    assert "miou fold 2" in as_csv(result).decode()


def test_a_variant_with_a_failed_run_has_no_mean_and_the_command_fails(cli):
    def fail_once(task):
        is_failing = (task.values["knobs.depth"], task.values["seed"]) == (2, 1)
        return Outcome(error="it diverged.") if is_failing else tabulated_outcome(task)

    compare(vary=DEPTHS, work=fail_once)
    options = ["--data", "tiny", "--preset", "demo", "--vary", "knobs.depth=1,2,3"]
    printed = cli("compare", "toy", *options, "--json", status=1)
    _, failed, last = json.loads(printed.out)["rows"]
    assert (failed["values"], failed["mean"], failed["p_value"]) == ([63, None, 69.5], None, None)
    assert last["p_value"] and "it diverged." in printed.err
    assert "63.00 ± 3.61" in cli("compare", "toy", *options, status=1).out


def test_the_formats_hold_the_same_table():
    result = compare(vary={"knobs.depth": [1, 2]})
    assert as_markdown(result).decode().splitlines()[:4] == [
        f"| knobs.depth | mIoU | Diff. | p | Old | New | {CLASSES[1]} |",
        "| --- | ---: | ---: | ---: | ---: | ---: | ---: |",
        "| 1 | 63.00 ± 3.61 | - | - | **37.00 ± 3.61** | **5.00 ± 0.00** | 31.50 ± 1.80 |",
        "| 2 | **66.17 ± 3.25** | +3.17 | 0.019 | 33.83 ± 3.25 | **5.00 ± 0.00** "
        "| **33.08 ± 1.63** |",
    ]
    assert r"2 & \textbf{66.17}\,{\scriptsize$\pm$\,3.25} & +3.17" in as_latex(result).decode()
    _, second = csv.DictReader(io.StringIO(as_csv(result).decode()))
    assert (second["knobs.depth"], second["miou seed 2"]) == ("2", "69.5")
    assert float(second["miou p_value"]) == result["rows"][1]["p_value"]


NAMES = [*HOSTILE_NAMES, "=1+1", "*a* _b_ c_d | `e`", r"\| &amp; ~~f~~ ![g](h)", "two\nlines"]


def test_names_stay_text_in_markdown_and_csv():
    result = compare(variants=dict.fromkeys(NAMES), seeds=1)
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(as_markdown(result).decode())
    row_starts = [index for index, token in enumerate(tokens) if token.type == "tr_open"]
    shown = [
        [(part.type, part.content) for part in tokens[start + 2].children]
        for start in row_starts[1:]
    ]
    assert shown == [[("text", " ".join(name.split()))] for name in NAMES]
    rows = csv.DictReader(io.StringIO(as_csv(result).decode(), newline=""))
    assert "'=1+1" in [row["Variant"] for row in rows]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on PATH")
@pytest.mark.parametrize("packages", ["booktabs", "booktabs,graphicx"])
def test_the_latex_compiles(tmp_path, packages):
    result = compare(variants=dict.fromkeys(filter(str.isascii, NAMES)), seeds=2)
    (tmp_path / "table.tex").write_bytes(as_latex(result))
    preamble = rf"\documentclass{{article}}\usepackage{{{packages}}}"
    (tmp_path / "paper.tex").write_text(preamble + r"\begin{document}\input{table}\end{document}")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vary": {}}, "nothing to compare"),
        ({"vary": {"knobs.dept": [1]}}, "^'knobs.dept' is not a setting. Did you mean"),
        ({"vary": {"knobs.depth": [1, "deep"]}}, "^knobs.depth: .* it is 'deep'"),
        ({"vary": {"knobs.a": "0:1"}}, "not a range"),
        ({"vary": {"knobs.a": "0:1:1e-9"}}, "at most 1000 rows"),
        ({"vary": {"seed": [1, 2]}}, "Use --seeds N"),
        ({"set": {"knobs.depth": 1}}, "both --vary and --set"),
        ({"variants": {"A": {"knobs.depth": 1}}}, "both --vary and --variants"),
        ({"variants": {"knobs.a": 1}}, "should be a variant's name"),
        ({"variants": {False: {}}}, "Put it in quotes"),
        ({"metric": "val/mio"}, "Did you mean 'miou'"),
        ({"seeds": 0}, "^seeds: "),
        ({"folds": 3, "split": "test"}, "compare on seeds"),
        ({"out": "table.pdf"}, "must end in .tex, .md or .csv"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(options, message):
    with pytest.raises(UserError, match=message):
        surg.compare("toy", **{"data": "tiny", "vary": DEPTHS} | options)
    assert not sweep_names()


def test_a_search_is_not_continued_as_a_comparison():
    drive(define(params={"knobs.a": {"low": 0, "high": 1}}), 1, name="s")
    with pytest.raises(UserError, match="is a search"):
        compare(vary=DEPTHS, name="s")


@pytest.mark.slow
def test_on_ray_variants_share_stages_and_test_is_scored_only_on_request(tmp_path):
    path = tmp_path / "tables" / "fusion.md"
    options = [*TINY_OPTIONS, "--vary", "fuse.mode=none,weighted", "--seeds", 2, "--out", path]
    result = surg_json("compare", "surgcss", *options, "--concurrency", 1)
    trials = open_sweep(result["name"]).trials()
    assert sum("base" in trial.outcome.computed for trial in trials) == 2
    assert not any("test/miou" in trial.outcome.metrics for trial in trials)
    assert f"| Old | New | {' | '.join(CLASSES)} |" in path.read_text()

    same = {"preset": "demo", "set": TINY, "vary": {"fuse.mode": ["none"]}, "split": "test"}
    on_test = surg.compare("surgcss", data="tiny", seeds=2, **same)
    assert on_test["rows"][0]["trials"] == result["rows"][0]["trials"]
    assert None not in on_test["rows"][0]["values"]
    assert on_test["rows"][0]["values"] != result["rows"][0]["values"]
    make_phantom("untested", {"train": 6, "val": 6, "test": 0}, 1)
    with pytest.raises(UserError, match="has no test frames"):
        surg.compare("surgcss", data="untested", **same)
