import re
import sys

import pytest

import surg
from surg.errors import UserError
from tests.support import ROOT, command


@pytest.mark.slow
def test_the_documented_examples_run(tmp_path):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "api.md").read_text(), re.DOTALL)
    (tmp_path / "examples.py").write_text("\n".join(examples))
    printed = command(sys.executable, "examples.py", cwd=tmp_path).stdout
    assert "the baseline" in printed and "['background'" in printed
    assert r"\toprule" in (tmp_path / "fusion.tex").read_text()


def test_importing_surg_loads_no_library():
    script = (
        "import sys, surg; surg.trials; "
        "print({'numpy', 'pandas', 'torch', 'ray', 'mlflow', 'optuna'} & sys.modules.keys())"
    )
    assert command(sys.executable, "-c", script).stdout == "set()\n"


def test_dir_lists_the_api_and_unknown_names_raise():
    assert all(callable(getattr(surg, name)) and name in dir(surg) for name in surg.__all__)
    assert not hasattr(surg, "sweeep")


@pytest.mark.parametrize(
    "wrong", [{"trials": 0}, {"confirm": -1}, {"confirm_on": "seed"}, {"gpu_share": 2}]
)
def test_a_sweeps_options_are_checked_as_the_commands_are(wrong):
    with pytest.raises(UserError, match=f"^{next(iter(wrong))}: "):
        surg.sweep("dwf", **wrong)
