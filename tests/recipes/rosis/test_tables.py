"""Tests of the prompt sweep's search space and the paper's tables, without starting Ray."""

from types import SimpleNamespace

import pytest
from safetensors.numpy import load_file

from surg.data.importers import _endovis
from surg.data.importing import import_dataset
from surg.data.source import Options
from surg.execution.task import Outcome
from surg.metrics.counts import COUNTS_FILE
from surg.pipeline.loading import build_recipe
from surg.pipeline.runner import Runner
from surg.search.paper_tables import paper_file, read_paper
from surg.search.reproduce import fill_table, plan_table
from surg.search.space_loading import define_sweep, read_space, space_file
from surg.search.trial import Trial
from tests.rosis.bars import TINY, recipe_with

PAPER = read_paper(paper_file("rosis"))


def test_the_sweeps_baseline_is_the_recipe_itself(bars):
    overrides = {"prompts.name": "A {name}"}
    definition = define_sweep(read_space(space_file("prompt")), "bars", "demo", TINY | overrides)
    baseline = build_recipe("rosis", definition.values | definition.space.baseline)
    assert baseline.plan(bars, "float32") == recipe_with(overrides).plan(bars, "float32")
    assert "oracle" not in definition.space.objective.metric


@pytest.mark.parametrize(("table", "trainings"), [("1", 4), ("5", 3), ("6", 6)])
def test_rows_have_different_plans_but_share_trainings(bars, table, trainings):
    grid = plan_table(PAPER, PAPER.tables[table], "bars", "demo", TINY)
    plans = {
        row: build_recipe("rosis", grid.definition.values | values).plan(bars, "float32")
        for (row, *_), values in grid.cells.items()
    }
    assert len({repr(plan) for plan in plans.values()}) == len(PAPER.tables[table].rows)
    assert len({plan[1].key({}) for plan in plans.values()}) == trainings
    assert not grid.compared


def test_published_classes_are_named_as_the_importers_name_them():
    for table, year in (("1", 2018), ("2", 2017)):
        for row in PAPER.tables[table].rows.values():
            assert set(row.published) == {"Ch", "ISI", "mc", *_endovis.TYPES[year][1:]}


def test_only_endovis_2018_is_rebalanced(bars):
    untrained = {f"model.{name}": "random" for name in ("weights", "bert", "clip")}
    grids = (plan_table(PAPER, PAPER.tables[table], "bars", "paper", untrained) for table in "1234")
    assert [grid.definition.values["train.balance"] for grid in grids] == [1, 0, 1, 0]


def test_baselines_have_their_own_schedules_which_the_user_can_override(bars):
    untrained = {f"model.{name}": "random" for name in ("weights", "bert", "clip")}
    grid = plan_table(PAPER, PAPER.tables["1"], "bars", "paper", untrained | {"train.epochs": 1})
    values = {
        row: grid.definition.values | overrides for (row, *_), overrides in grid.cells.items()
    }
    assert [values[row]["train.lr"] for row in ("LAVT", "TP-SIS", "RoSIS")] == [5e-5, 1e-4, 3e-5]
    assert {overrides["train.epochs"] for overrides in values.values()} == {1}


def test_scores_are_means_over_the_folds(bars, tmp_path):
    assert len(plan_table(PAPER, PAPER.tables["2"], "bars", "demo", TINY).skipped) == 4
    lines = ["image,mask,video"]
    for row in range(24):
        bars.image(row).save(tmp_path / f"{row}.png")
        bars.mask(row).save(tmp_path / f"{row}-mask.png")
        lines.append(f"{row}.png,{row}-mask.png,video{row // 3}")
    (tmp_path / "frames.csv").write_text("\n".join(lines))
    (tmp_path / "classes.csv").write_text("id,name\n1,hook\n2,grasper\n3,odd\n")
    folded = import_dataset([tmp_path / "frames.csv"], "folded", Options(folds=4)).dataset
    grid = plan_table(PAPER, PAPER.tables["2"], "folded", "demo", TINY)

    def trial(number, params):
        fold = params["data.fold"]
        failed = (params["model.family"], fold) == ("lavt", 2)
        outcome = Outcome(error="lost") if failed else Outcome(metrics={"val/mc_iou": 2**fold})
        return Trial(number, "FAIL" if failed else "COMPLETE", params, None, outcome, None, None)

    trials = [trial(*each) for each in enumerate(grid.cells.values())]
    record = SimpleNamespace(name="folds", trials=lambda: trials)
    rows = fill_table(grid, record, "val", Runner())["rows"]
    assert (rows["RoSIS"]["ours"], rows["LAVT"]["ours"]) == ({"mc": 3.75}, {})

    scored = []
    for fold in (0, 1):
        recipe = recipe_with({"data.fold": fold, "evaluate.split": "test", "train.kinds": ["name"]})
        entries = Runner().run(recipe.plan(folded, "float32")).entries
        scored.append(set(load_file(entries["evaluate"].path(COUNTS_FILE))["videos"]))
    assert all(scored)
    assert not scored[0] & scored[1]
