"""Tests how methods are found, and that docs/methods.md matches the code."""

import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from surg.continual.methods import find_method, method_names
from surg.errors import UserError
from tests.continual.toys import run_toy, toy_plan
from tests.support import ROOT, TINY_OPTIONS, make_tiny, surg_json

DOCS = (ROOT / "docs" / "methods.md").read_text("utf-8")


def code_block(language):
    """Return the page's first block of code in this language."""
    return re.search(f"```{language}\n(.*?)```", DOCS, re.S)[1]


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Yield a folder on `sys.path` to install packages in, and forget them afterwards."""
    folder = tmp_path / "site"
    folder.mkdir()
    monkeypatch.syspath_prepend(folder)
    yield folder
    sys.modules.pop("surg_anchor", None)
    find_method.cache_clear()


def test_the_documented_example_works_as_a_plug_in(site, tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    for name, language in (("surg_anchor.py", "python"), ("pyproject.toml", "toml")):
        (source / name).write_text(code_block(language))
    build = "from setuptools import build_meta; build_meta.build_wheel('.')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("*.whl"))) as wheel:
        wheel.extractall(site)

    assert "anchor" in method_names()
    state = run_toy({"incremental.method": "anchor", "incremental.options.weight": 2})
    manifest = state.entries["incremental-2"].manifest
    assert manifest.settings["options"] == {"weight": 2}
    assert manifest.settings["method_version"] == "1 of surg-anchor 0.1.0"
    assert manifest.curves["loss/anchor"][-1][1] > 0


@pytest.mark.slow
def test_the_documented_example_works_as_one_file_in_a_checkout(tmp_path):
    checkout = tmp_path / "checkout"
    shutil.copytree(ROOT / "surg", checkout / "surg", ignore=shutil.ignore_patterns("__pycache__"))
    (checkout / "surg/continual/methods/anchor.py").write_text(code_block("python"))
    make_tiny()
    settings = ["--set=incremental.method=anchor", "--set=rebalance.enabled=false"]
    result = surg_json(
        "run", "surgcss", *TINY_OPTIONS, *settings, cwd=checkout, PYTHONPATH=checkout
    )
    assert "val/miou" in result["metrics"]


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


def test_the_docs_give_every_option_with_its_default():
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
