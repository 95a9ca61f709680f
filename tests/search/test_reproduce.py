import json
import re
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import pyarrow as pa
import pytest
import yaml

from surg.cli.reproduce import reproduce as reproduce_command
from surg.data.phantom import make_phantom
from surg.data.store.catalog import open_dataset
from surg.errors import UserError
from surg.inference.loader import load_segmenter
from surg.pipeline.loading import build_recipe
from surg.pipeline.runner import Runner
from surg.search.paper_tables import BUILT_IN_PAPERS, read_paper
from surg.search.record import open_sweep, sweep_names
from surg.search.reproduce import fill_table, plan_table, reproduce
from tests.search.toy import drive, real_worker
from tests.support import TINY, TINY_OPTIONS, surg_json

PAPERS = {path.stem: read_paper(path) for path in BUILT_IN_PAPERS.glob("*.yaml")}


@pytest.mark.parametrize(
    "name, number", [(name, number) for name, paper in PAPERS.items() for number in paper.tables]
)
def test_every_configuration_of_every_table_builds_under_every_preset(name, number):
    paper = PAPERS[name]
    table = paper.tables[number]
    presets = type(build_recipe(paper.recipe, {})).presets
    for row in table.rows.values():
        for column in table.columns.values():
            for preset in (presets[size] for size in ("demo", "small", "paper")):
                build_recipe(paper.recipe, preset | paper.set | table.set | row.set | column.set)


@pytest.mark.slow
def test_on_other_data_each_row_of_the_surgcss_tables_has_its_own_trial(tmp_path):
    paper, skipped = PAPERS["surgcss"], []
    assert list(paper.tables) == list("123456789")
    weights = tmp_path / "scorer.safetensors"
    weights.touch()
    values = TINY | {"inpaint.score.weights": str(weights)}
    for table in paper.tables.values():
        plan = plan_table(paper, table, "tiny", "demo", values)
        rows = {
            row: plan.definition.configuration_id(params)
            for (row, *_), params in plan.cells.items()
        }
        rows.pop("Step-0 model", None)  # FT's trial, after its base stage
        assert len(set(rows.values())) == len(rows) > 1 and not plan.compared
        skipped += plan.skipped
    assert skipped == [
        *(
            f"All on {task}: data.task: {task} does not fit the 6 instrument classes."
            for task in ("13-5", "9-3", "17-1")
        ),
        "StyleGAN-XL: surg has no such generator.",
        "FLUX.1-Fill-dev: surg has no such generator.",
    ]


def test_a_table_that_the_data_cannot_fill_trains_nothing():
    tables = reproduce("rosis", "tiny", tables=["2", "3"], preset="demo", overrides={})["tables"]
    assert not sweep_names() and not any(table["rows"] for table in tables.values())
    assert "has no folds" in tables["2"]["skipped"][0]
    assert "none of this table's metrics" in tables["3"]["skipped"][0]


def test_missing_test_frames_are_refused_before_any_training():
    make_phantom("untested", {"train": 6, "val": 6, "test": 0}, 1)
    for paper, data, overrides in (
        ("surgcss", "untested", TINY),
        ("rosis", "tiny", {"evaluate.cross_data": "untested"}),
    ):
        with pytest.raises(UserError, match="'untested' has no test frames"):
            reproduce(paper, data, tables=["3"], preset="demo", overrides=overrides, split="test")
    assert not sweep_names()


@pytest.mark.slow
def test_the_tables_of_blending_backgrounds_and_fusion_get_a_score_in_every_cell():
    paper, runner = PAPERS["surgcss"], Runner()
    values = TINY | {
        **{f"inpaint.{source}.channels": 8 for source in ("ldm", "ddpm")},
        **{f"inpaint.{source}.steps": 2 for source in ("ldm", "ddpm")},
        **{f"inpaint.{part}.max_updates": 2 for part in ("ldm.vae", "ldm.unet", "ddpm.unet")},
    }
    for number in "569":
        plan = plan_table(paper, paper.tables[number], "tiny", "demo", values)
        record = drive(plan.definition, work=real_worker(runner), name=f"table{number}")
        table = fill_table(plan, record, None, runner)
        assert not table["failed"] and not table["skipped"]
        assert {name: list(row["ours"]) for name, row in table["rows"].items()} == {
            name: ["Old", "New", "All"] for name in plan.table.rows
        }


def test_only_the_benchmark_on_task_13_1_is_compared():
    benchmark = PAPERS["surgcss"].benchmark
    sources = sorted(benchmark.sources)

    def matches(sources=sources, classes=19, **values):
        dataset = SimpleNamespace(index=pa.table({"source": sources}), classes=[""] * classes)
        return benchmark.matches(dataset, {f"data.{key}": value for key, value in values.items()})

    assert matches() and matches(task="13-1")
    assert not any([matches(task="13-5"), matches(sources[1:]), matches(classes=18)])
    assert not matches(class_order=["Thread"])


@pytest.fixture
def small_paper(tmp_path):
    """A paper whose benchmark is the tiny phantom. Its sweep has run, so Ray is not needed."""
    rows = {
        "Step 0": {"set": {"rebalance.enabled": False}, "after": "base"},
        "Ours": {"published": {"All": 12.5, "on phantom": 3.0}},
        "Diverged": {"set": {"rebalance.lr": 1e30}},
        "Theirs": {"lacking": "no code.", "published": {"All": 99.0}},
    }
    columns = {"All": "miou", "New": "miou_new", "on *": "source/*/miou"}
    table = {"title": "a test", "diagnose": True, "columns": columns, "rows": rows}
    benchmark = {"name": "tiny", "sources": ["phantom"]}
    content = {"recipe": "surgcss", "benchmark": benchmark, "tables": {1: table}}
    path = tmp_path / "small.yaml"
    path.write_text(yaml.safe_dump(content, sort_keys=False))
    paper = read_paper(path)
    plan = plan_table(paper, paper.tables["1"], "tiny", "demo", TINY)
    drive(plan.definition, work=real_worker(), name="small-tiny-table1")
    return str(path)


@pytest.mark.slow
def test_a_method_that_cannot_train_a_frozen_model_is_skipped():
    paper = PAPERS["surgcss"]
    plan = plan_table(paper, paper.tables["1"], "tiny", "demo", TINY | {"model.frozen": True})
    assert any(reason.startswith("RCIL: incremental.method: rcil") for reason in plan.skipped)
    rows = {row for row, *_ in plan.cells}
    assert "MiB" in rows and "RCIL" not in rows


@pytest.mark.slow
def test_an_earlier_stage_of_a_frozen_model_is_scored_on_test(small_paper):
    frozen = TINY | {"model.frozen": True, "model.decoder": "conv", "postprocess.enabled": True}
    paper = read_paper(Path(small_paper))
    plan = plan_table(paper, paper.tables["1"], "tiny", "demo", frozen)
    drive(plan.definition, work=real_worker(), name="frozen-table1")
    result = reproduce(small_paper, "tiny", preset="demo", overrides=frozen, name="frozen")
    table = result["tables"]["1"]
    assert table["split"] == "test" and 0 < table["rows"]["Step 0"]["ours"]["All"] < 100


@pytest.mark.slow
def test_test_scores_are_shown_with_published_ones_but_not_stored(small_paper, capsys):
    def table(split):
        result = reproduce(small_paper, "tiny", preset="demo", overrides=TINY, split=split)
        return json.loads(json.dumps(result, allow_nan=False))["tables"]["1"]

    on_test, on_val = table(None), table("val")
    assert (on_test["split"], on_val["columns"]) == ("test", ["All", "New", "on phantom"])
    record = open_sweep(on_test["sweep"])
    trial, recipe = record.trials()[0], build_recipe("surgcss", record.definition.values)
    assert not any("test/" in name for each in record.trials() for name in each.outcome.metrics)
    assert on_val["rows"]["Ours"]["ours"]["All"] == trial.value
    assert on_val["rows"]["Ours"]["published"] == {} and "Theirs" not in on_val["rows"]
    assert on_val["rows"]["Step 0"]["ours"]["New"] == 0
    ours = on_test["rows"]["Ours"]["ours"]
    assert ours["All"] == ours["on phantom"] == pytest.approx(packaged_test_score(recipe), abs=0.05)
    assert on_test["skipped"] == ["Theirs: no code."]
    assert on_test["failed"][0].startswith("Diverged: trial 2 failed")

    reproduce_command(small_paper, "tiny", preset="demo", assignments=TINY_OPTIONS[5::2])
    printed = capsys.readouterr().out
    assert f"{ours['All']:.2f} (12.50)" in printed and "- (99.00)" in printed


def packaged_test_score(recipe):
    """Return the test mIoU that promotion would give this recipe's model."""
    dataset = open_dataset("tiny")
    entries = Runner().run(recipe.plan(dataset, "float32")).entries
    with TemporaryDirectory() as folder:
        recipe.package(entries, dataset, Path(folder))
        segmenter = load_segmenter(Path(folder))
        metrics, _counts = recipe.score_packaged(segmenter, entries, dataset, "test")
        return metrics["test/miou"]


@pytest.mark.parametrize(
    "source, options, message",
    [
        ("surgcs", {}, "Did you mean 'surgcss'"),
        ("surgcss", {"tables": ["10"]}, "has no table '10'. Choose from: 1, 2"),
        ("surgcss", {"overrides": {"fuse.topk": 1}}, "Did you mean 'fuse.top_k'"),
    ],
)
def test_a_misspelt_paper_table_or_key_is_refused(source, options, message):
    with pytest.raises(UserError, match=re.escape(message)):
        reproduce(source, "tiny", preset="demo", **{"overrides": {}} | options)


@pytest.mark.slow
def test_two_tables_run_on_ray_and_the_same_command_finds_them_done():
    words = ["reproduce", "surgcss", "--table", 3, "--table", 8, *TINY_OPTIONS]
    first = surg_json(*words)
    assert [len(table["rows"]) for table in first["tables"].values()] == [4, 6]
    assert all(
        0 < row["ours"]["All"] < 100 for t in first["tables"].values() for row in t["rows"].values()
    )
    assert not any(
        "base" in trial.outcome.computed for trial in open_sweep("surgcss-tiny-table8").trials()
    )
    assert reproduce("surgcss", "tiny", tables=["3", "8"], preset="demo", overrides=TINY) == first
