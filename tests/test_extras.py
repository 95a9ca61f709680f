"""A plain install: an environment that holds only what the required dependencies bring."""

import json
import sysconfig
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from surg.extras import EXTRAS
from tests.support import ROOT, TINY_OPTIONS, command, make_tiny
from tests.test_install import install

pytestmark = pytest.mark.slow

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
BACKGROUNDS = "needs the 'backgrounds' extra. Run: pip install diffusers torchmetrics"

IMPORT_EVERYTHING = """
import importlib, importlib.util, pkgutil, sys
import surg
assert not any(map(importlib.util.find_spec, sys.argv[1:]))
for module in pkgutil.walk_packages(surg.__path__, "surg."):
    importlib.import_module(module.name)
"""


def required_distributions():
    """Return the names of the required dependencies, and of all that they require."""
    visited, pending = set(), list(map(Requirement, PROJECT["dependencies"]))
    while pending:
        requirement = pending.pop()
        name = canonicalize_name(requirement.name)
        for extra in ("", *requirement.extras):
            if (name, extra) not in visited:
                visited.add((name, extra))
                for needed in map(Requirement, metadata.requires(name) or []):
                    if not needed.marker or needed.marker.evaluate({"extra": extra}):
                        pending.append(needed)
    return {name for name, _ in visited}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """Return a function that runs a program of the plain install."""
    folder = tmp_path_factory.mktemp("plain")
    (packages := folder / "packages").mkdir()
    files = [file for name in required_distributions() for file in metadata.files(name)]
    for entry in {file.parts[0] for file in files} - {"..", "__pycache__"}:
        (packages / entry).symlink_to(Path(sysconfig.get_path("purelib"), entry))
    install(ROOT, folder, packages)

    def run(program, *words, **options):
        return command(folder / "venv/bin" / program, *words, cwd=folder, PYTHONPATH="", **options)

    return run


def test_the_messages_name_the_packages_in_pyproject():
    declared = {
        extra: [line.partition(">=")[0] for line in lines]
        for extra, lines in PROJECT["optional-dependencies"].items()
        if extra != "dev"
    }
    assert declared == {extra: list(packages.values()) for extra, packages in EXTRAS.items()}


def test_every_module_imports_without_the_extras(plain):
    plain("python", "-c", IMPORT_EVERYTHING, *(name for each in EXTRAS.values() for name in each))


def test_a_run_needs_no_extra(plain):
    make_tiny()
    assert (
        "val/miou"
        in json.loads(plain("surg", "run", "surgcss", *TINY_OPTIONS, "--json").stdout)["metrics"]
    )


def test_doctor_lists_missing_extras_as_no_problem(plain):
    checks = json.loads(plain("surg", "doctor", "--json").stdout)["checks"]
    assert checks["versions"]["state"] == checks["extras"]["state"] == "ok"
    assert checks["extras"]["found"].count("not installed") == len(EXTRAS)


def test_export_says_what_to_install(plain):
    refusal = plain("surg", "export", "my-model", "--out", "model.onnx", status=2).stderr
    assert refusal == (
        "Error: surg export needs the 'onnx' extra. Run: pip install onnx onnxruntime onnxscript\n"
    )


def test_a_study_database_says_what_to_install(plain, tmp_path):
    url = f"postgresql:///surg?host={tmp_path}"
    refusal = plain("surg", "status", status=2, SURG_STUDY_URL=url).stderr
    assert refusal == (
        "Error: SURG_STUDY_URL needs the 'cluster' extra. "
        "Run: pip install boto3 'psycopg[binary]'\n"
    )


@pytest.mark.parametrize(
    ("words", "feature"),
    [
        ("run surgcss --set inpaint.source=ddpm", "inpaint.source=ddpm"),
        ("run surgcss --set inpaint.score.enabled=true", "inpaint.score"),
        ("sweep dwf --preset paper", "inpaint.source=ldm"),
        ("reproduce surgcss --preset paper", "inpaint.source=ldm"),
    ],
)
def test_backgrounds_say_what_to_install_before_any_work(plain, home, words, feature):
    make_tiny()
    refusal = plain("surg", *words.split(), "--data", "tiny", status=2, HF_HUB_OFFLINE=1).stderr
    assert refusal == f"Error: {feature} {BACKGROUNDS}\n"
    assert not list(home.glob("cache/*"))
