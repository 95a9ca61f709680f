"""A researcher edits code and runs again, in a copy of surg or in a plug-in."""

import os
import shutil
import sys

import pytest

from surg.engine.edits.checksums import shipped_checksums
from surg.pipeline.edits import changed_code
from surg.pipeline.loading import recipe_class
from tests.support import (
    ROOT,
    TINY_OPTIONS,
    command,
    make_tiny,
    surg,
    surg_json,
    write_entry_points,
)

pytestmark = pytest.mark.slow

LOSSES = "surg/continual/losses.py"
# Of MiB, which trains the increments but not the base step.
STRONGER_DISTILLATION = ("return distillation(torch.cat", "return 2 * distillation(torch.cat")

METHOD = """
from surg.training.losses.cross_entropy import cross_entropy
from surg.continual.method import Method


class Scaled(Method):
    def losses(self, student, teacher, labels):
        return {"cross_entropy": 1.0 * cross_entropy(student.logits, labels)}  # scaled
"""
# Its first trial edits the file, as a researcher might while a sweep runs.
PIPELINE = """
from pathlib import Path

from tests import standin

OFFSET = 0


class EditingScore(standin.Score):
    def run(self, job):
        super().run(job)
        job.metrics["val/score"] += OFFSET
        source = Path(__file__).read_text()
        Path(__file__).write_text(source.replace("OFFSET = 0\\n", "OFFSET = 1\\n"))


class Editing(standin.StandIn):
    pipeline = "editing"

    def plan(self, dataset, precision):
        train, evaluate = super().plan(dataset, precision)
        stage = EditingScore(**dict(evaluate.stage))
        return [train, standin.Node("evaluate", stage, evaluate.parents)]
"""
SPACE = """
recipe: editing
objective: {metric: val/score, direction: maximize}
params:
  evaluate.x: {low: 0, high: 1}
"""


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """A copy of surg, which the commands run instead of the installed one."""
    folder = tmp_path / "checkout"
    for name in ("surg", "search_spaces"):
        shutil.copytree(ROOT / name, folder / name)
    monkeypatch.setenv("PYTHONPATH", str(folder))
    make_tiny()
    return folder


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder of installed plug-ins."""
    folder = tmp_path / "site-packages"
    folder.mkdir()
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(folder), str(ROOT)]))
    make_tiny()
    return folder


def edit(path, old, new):
    source = path.read_text()
    assert source.count(old) == 1
    path.write_text(source.replace(old, new))


def computed(folder, *options):
    return surg_json("run", "surgcss", *TINY_OPTIONS, *options, cwd=folder)["computed"]


def test_a_run_recomputes_the_stages_that_use_an_edited_loss(checkout):
    assert "base" in computed(checkout)

    edit(checkout / LOSSES, "import torch\n", "import torch  # a comment\n")
    edit(checkout / LOSSES, "Labels are channel numbers", "A label is a channel's number")
    edit(checkout / "surg/continual/methods/lwf.py", "\nMETHOD = ", "\nMETHOD = UNUSED = ")
    assert computed(checkout) == []

    edit(checkout / LOSSES, *STRONGER_DISTILLATION)
    again = computed(checkout)
    assert {"incremental-1", "rebalance", "evaluate"} <= set(again)
    assert not {"data", "base", "memory", "inpaint"} & set(again)

    edit(checkout / LOSSES, *reversed(STRONGER_DISTILLATION))
    assert computed(checkout) == []


def test_a_run_recomputes_the_stages_that_use_an_edited_plug_in(site):
    write_entry_points(site, "lab", "[surg.methods]\nscaled = lab:Scaled\n")
    (site / "lab.py").write_text(METHOD)
    options = ["--set", "incremental.method=scaled", "--set", "rebalance.enabled=false"]
    assert "base" in computed(site, *options)

    edit(site / "lab.py", "# scaled", "# by a constant")
    assert computed(site, *options) == []

    edit(site / "lab.py", "1.0 *", "0.0 *")
    assert computed(site, *options) == ["incremental-1", "evaluate"]


def test_a_sweep_refuses_an_edit_but_continues_after_an_upgrade(checkout):
    def sweep(trials, **options):
        words = ["sweep", "dwf", "--name", "mine", *TINY_OPTIONS, "--trials", trials, "--json"]
        return surg(*words, cwd=checkout, **options)

    sweep(2)
    edit(checkout / LOSSES, *STRONGER_DISTILLATION)
    refusal = sweep(3, status=2).stderr
    assert f"{checkout / LOSSES} (unbiased_distillation)" in refusal
    assert surg_json("promote", "mine", "--trial", 0, cwd=checkout)["new_version"]

    # A release brings its own checksums. Code that no trial uses may be edited too.
    command(sys.executable, "-m", "surg.engine.edits.checksums", cwd=checkout)
    edit(checkout / "surg/continual/methods/lwf.py", "\nMETHOD = ", "\nMETHOD = UNUSED = ")
    sweep(3)
    trials = surg_json("status", "mine")["trials"]
    assert [trial["state"] for trial in trials] == ["COMPLETE"] * 3
    assert surg_json("promote", "mine", "--trial", 1, "--force", cwd=checkout)["new_version"]


def test_an_edit_stops_a_running_sweep_until_it_is_undone(site, tmp_path):
    write_entry_points(site, "lab", "[surg.pipelines]\nediting = lab:Editing\n")
    (site / "lab.py").write_text(PIPELINE)
    (tmp_path / "space.yaml").write_text(SPACE)
    sweep = ["sweep", tmp_path / "space.yaml", "--data", "tiny", "--name", "mine"]
    sweep += ["--concurrency", 1, "--trials"]

    stopped = surg(*sweep, 3, status=1)
    assert f"{site / 'lab.py'} (OFFSET)" in stopped.stderr
    states = [trial["state"] for trial in surg_json("status", "mine")["trials"]]
    assert states.count("COMPLETE") == 1

    (site / "lab.py").write_text(PIPELINE)
    states = [trial["state"] for trial in surg_json(*sweep, 2)["trials"]]
    assert states == ["COMPLETE"] * 2


@pytest.mark.parametrize("pipeline", ["surgcss", "teach", "rosis"])
def test_an_edit_to_packaging_does_not_stop_a_sweep(pipeline):
    modules = ("surg.inference.bundle", "surg.inference.packaging", "surg.rosis.packaging")
    names = [
        f"{module}.{name}"
        for module in modules
        for name in shipped_checksums()[module]["definitions"]
    ]
    names.append("surg.rosis.scoring.score_segmenter")
    recipe = recipe_class(pipeline)
    assert not changed_code(recipe, [], dict.fromkeys(names, "edited"))
    assert changed_code(recipe, [], {"surg.recipes.decode.decode_node": "edited"})
