"""surg as users install it: outside the checkout. The dependencies are this environment's."""

import ast
import json
import sys
import sysconfig
import tomllib
import venv
from importlib.metadata import packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from surg.extras import EXTRAS
from tests.support import ROOT, TINY, command

pytestmark = pytest.mark.slow

PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]
QUICK = ["--trials", 2, *(part for k, v in TINY.items() for part in ("--set", f"{k}={v}"))]


def install(source, folder, dependencies=None):
    """Install surg, and return a function that runs its command from an empty folder.

    `dependencies` is a folder that then takes the place of this environment's packages.
    """
    venv.create(folder / "venv", symlinks=True)
    python = folder / "venv/bin/python"
    work = folder / "work"
    work.mkdir()
    # A listed folder's own .pth files are not read, so the checkout stays out of reach.
    (site,) = folder.glob("venv/lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    command(python, *PIP[1:], "install", *OFFLINE, "--ignore-installed", source, cwd=work)
    where = command(python, "-c", "import surg; print(surg.__file__)", cwd=work, PYTHONPATH="")
    assert where.stdout.startswith(str(site))
    if dependencies:
        (site / "dependencies.pth").write_text(str(dependencies))
    return lambda *words: command(python.with_name("surg"), *words, cwd=work, PYTHONPATH="").stdout


def test_the_wheel_runs_the_demo(tmp_path):
    command(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, ROOT)
    surg = install(next(tmp_path.glob("surg-*.whl")), tmp_path)
    assert "models:/demo@champion" in surg("demo", *QUICK)
    assert (tmp_path / "work/out/overlays/phantom-frame.jpg").exists()
    assert [path.name for path in (tmp_path / "work").iterdir()] == ["out"]


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is no git checkout")
def test_an_install_from_git_runs_a_sweep(tmp_path):
    surg = install(f"git+{ROOT.as_uri()}", tmp_path)
    trials = json.loads(surg("sweep", "dwf", *QUICK, "--json"))["trials"]
    assert [trial["state"] for trial in trials] == ["COMPLETE"] * 2
    assert not list((tmp_path / "work").iterdir())


def test_every_import_is_a_declared_dependency():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    listed = project["dependencies"] + [line for extra in EXTRAS for line in extras[extra]]
    declared = {canonicalize_name(Requirement(line).name) for line in listed}
    imported = set()
    for path in ROOT.glob("surg/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                imported |= {alias.name.split(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.split(".")[0])
    providers = packages_distributions()
    outside = imported - sys.stdlib_module_names - {"surg"}
    assert {
        n for n in outside if not declared & set(map(canonicalize_name, providers.get(n, [n])))
    } == set()
