import sys
from importlib.util import find_spec

import pytest

from tests.support import command

SCRIPT = """
import atexit, sys
from surg.cli.output import run_with_error_handling

atexit.register(lambda: print("a late message", file=sys.stderr))
run_with_error_handling(lambda: __import__("triton"))
"""


@pytest.mark.skipif(not find_spec("triton"), reason="this torch comes without Triton")
def test_the_exit_hides_tritons_leak_report_but_not_pythons_messages():
    assert command(sys.executable, "-c", SCRIPT).stderr == "a late message\n"
