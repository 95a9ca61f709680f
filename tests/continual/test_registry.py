"""Finding methods, and keeping docs/methods.md true."""

import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from surg.continual.methods import find_method, method_names
from surg.errors import UserError
from tests.continual.toys import run_toy, toy_plan

DOCS = (Path(__file__).parents[2] / "docs" / "methods.md").read_text("utf-8")


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder of installed packages, which leaves no trace."""
    folder = tmp_path / "site"
    folder.mkdir()
    monkeypatch.syspath_prepend(folder)
    yield folder
    sys.modules.pop("surg_anchor", None)
    find_method.cache_clear()


def test_the_manuals_example_is_built_found_and_run(site, tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    for name, language in (("surg_anchor.py", "python"), ("pyproject.toml", "toml")):
        (source / name).write_text(re.search(f"```{language}\n(.*?)```", DOCS, re.S)[1])
    build = "from setuptools import build_meta; build_meta.build_wheel('.')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("*.whl"))) as wheel:
        wheel.extractall(site)

    assert "anchor" in method_names()
    walk = run_toy({"incremental.method": "anchor", "incremental.options.weight": 2})
    manifest = walk.entries["incremental-2"].manifest
    assert manifest.settings["options"] == {"weight": 2}
    assert manifest.settings["method_version"] == "1 of surg-anchor 0.1.0"
    assert manifest.curves["loss/anchor"][-1][1] > 0


@pytest.mark.parametrize(
    ("target", "message"),
    [("not_installed:Mine", "cannot be loaded"), ("json:Mine", "cannot be loaded"),
     ("json:loads", "not a subclass of Method")],
)  # fmt: skip
def test_a_broken_entry_point_is_named(site, target, message):
    metadata = site / "mine-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(f"[surg.methods]\nmine = {target}\n")
    with pytest.raises(UserError, match=f"incremental.method: 'mine' .*{target}.*{message}"):
        find_method("mine")


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("plob", {}, "incremental.method: 'plob' is unknown. Did you mean 'plop'"),
        ("ewc", {"penalti": 1}, "incremental.options of ewc: .*Did you mean 'penalty'"),
        ("lwf", {"distillation": -1}, "incremental.options of lwf: distillation"),
        ("nest", {"loss": "ft"}, "incremental.options of nest: loss: .*'mib' or 'plop'"),
        ("ewf", {"plop": {"features": 1}}, "'plop' has no effect unless loss is plop"),
    ],
)
def test_mistakes_name_the_key(method, options, message):
    with pytest.raises(UserError, match=message):
        toy_plan(method, options)


def test_the_manual_gives_every_option_with_its_default():
    documented = {
        (name, option): default
        for names, option, default in re.findall(r"^\| (`.*`) \| `(\w+)` \| (\S+) ", DOCS, re.M)
        for name in re.findall(r"\w+", names)
    }
    assert documented == {
        (name, option): str(value).lower().removesuffix(".0")
        for name in method_names()
        if find_method(name)[0].__module__.startswith("surg.")
        for option, value in find_method(name)[0].Config().model_dump().items()
        if not isinstance(value, dict)
    }
