"""Checks the docs against the program, and runs the commands on some pages."""

import re
import shlex

import av
import pytest
import typer
from PIL import Image

from surg.cli.main import app
from surg.data.store.catalog import open_dataset
from surg.registry.versions import Registry
from surg.settings_page import settings_page
from tests.documented import blocks, commands, follow
from tests.registry.sweeps import (
    FUSIONS,
    QUICK_TEACHING_OPTIONS,
    make_labelled_subset,
    promote_parent,
    run_sweep_in_process,
    trials_best_first,
    write_video,
)
from tests.support import ROOT, TINY_OPTIONS

pytestmark = pytest.mark.usefixtures("promoted_home")

MARKDOWN_FILES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
PAGES = sorted(str(path.relative_to(ROOT)) for path in MARKDOWN_FILES)


def write_dataset_files(folder, dataset):
    """Write a dataset as a user would have it: frames, masks and two tables, with no split."""
    lines = ["image,mask,video"]
    for kind in ("frames", "masks"):
        (folder / kind).mkdir(parents=True)
    for row, video in enumerate(dataset.index["video"].to_pylist()):
        dataset.image(row).save(folder / f"frames/{row}.jpg")
        dataset.mask(row).save(folder / f"masks/{row}.png")
        lines.append(f"frames/{row}.jpg,masks/{row}.png,{video}")
    (folder / "frames.csv").write_text("\n".join(lines))
    names = [f"{class_id},{name}" for class_id, name in enumerate(dataset.classes)]
    (folder / "classes.csv").write_text("\n".join(["id,name", *names]))


@pytest.fixture
def folder(tmp_path, frames, monkeypatch):
    """Change into a folder that holds the dataset and the video that the pages name."""
    write_dataset_files(tmp_path / "study", open_dataset("tiny"))
    write_video(tmp_path / "case.mp4", frames)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def model_name(promoted_home):
    """Return the name that two pages use for different models, and delete its model afterwards."""
    yield "my-model"
    Registry().client.delete_registered_model("my-model")


def test_the_page_of_settings_is_current():
    written = (ROOT / "docs/settings.md").read_text("utf-8")
    assert written == settings_page(), "run: surg settings > docs/settings.md"
    assert not re.findall(r"^\| (`\S+`).*\|  \|$", written, re.MULTILINE), "these need a docstring"


@pytest.mark.parametrize("page", PAGES)
def test_every_documented_command_has_its_options(page):
    root = typer.main.get_command(app)
    for line in commands(page, ("sh", "bash", "shell", "console", "")):
        if not line.startswith("surg "):
            continue
        first_command = re.split(r" [|>&;]", line)[0]
        words = shlex.split(first_command)[1:]
        command = root
        while words and hasattr(command, "commands") and not words[0].startswith("-"):
            assert words[0] in command.commands, line
            command = command.commands[words.pop(0)]
        known = {name for param in command.params for name in param.opts + param.secondary_opts}
        used = {word.partition("=")[0] for word in words if word.startswith("--")}
        assert used <= known | {"--help"}, line


@pytest.mark.slow
def test_a_first_sweep(folder, frames, cli, monkeypatch):
    monkeypatch.setenv("SURG_HOME", str(folder / "home"))
    quick = ["--trials", 3, *TINY_OPTIONS[2:]]

    follow(
        "docs/first-sweep.md",
        folder,
        skip=["surg ui"],
        append={"surg sweep": quick},
        in_process=cli,
    )
    with av.open(folder / "results/overlays/case.mp4") as video:
        assert len(list(video.decode())) == len(frames)
    assert Image.open(folder / "results/labels/case/000000.png").size == frames.shape[2:0:-1]
    assert (folder / "results/tables/case.csv").exists() and (folder / "first.html").exists()


@pytest.mark.slow
def test_the_page_on_models(folder, cli, model_name):
    run_sweep_in_process(
        "first", [FUSIONS[number] for number in trials_best_first("main")]
    )  # trial 0 is the best
    skipped = ["MLFLOW_DISABLE", "OMP_NUM_THREADS", "python -m benchmarks", "surg run"]
    printed = follow("docs/models.md", folder, skip=skipped, in_process=cli)
    assert "is version 1; it was version 2" in printed["surg models rollback my-model"]
    (example,) = blocks("docs/models.md", ["python"])
    scope = {}
    exec(example, scope)
    assert scope["labels"].shape == (1, 480, 854)


@pytest.mark.slow
def test_the_page_on_teaching(folder, cli, model_name):
    promote_parent()
    client = Registry().client
    client.copy_model_version("models:/parent/1", model_name)
    client.set_registered_model_alias(model_name, "champion", "1")
    write_dataset_files(folder / "clipper", make_labelled_subset("clipper-source", ["clipper"]))
    # The same videos are in `held-out`, so the split must be the same too.
    table = folder / "clipper/frames.csv"
    splits = ["split", *open_dataset("tiny").splits()]
    lines = zip(table.read_text().splitlines(), splits, strict=True)
    table.write_text("\n".join(f"{line},{split}" for line, split in lines))

    # test_teach.py sweeps and promotes, without the seconds that Ray takes to start.
    quick = {"surg run": QUICK_TEACHING_OPTIONS, "surg sweep": ["--dry-run"]}
    skipped = ["surg promote", "python -m benchmarks"]
    printed = follow("docs/new-instrument.md", folder, skip=skipped, append=quick, in_process=cli)
    assert any("val/iou/clipper" in output for output in printed.values())
