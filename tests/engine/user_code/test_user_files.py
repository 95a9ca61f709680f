"""Tests how a user's file is read and imported, and which edits change a class's id."""

import inspect

import pytest

from surg.engine.user_code.files import class_id_of, read_user_file, register_class
from surg.engine.user_code.importer import ENTRY_FILE, import_class, import_file
from surg.engine.user_code.usage import UsedCode

FILES = {
    "my-file.py": '''
import json
import math
from dataclasses import dataclass

import parts.scaling
from helpers import offset, unrelated

WIDTH = 3


class Mine:
    """A docstring."""

    def value(self):
        from .late import ONE  # a comment

        return parts.scaling.double(math.floor(WIDTH)) + offset() + ONE


@dataclass
class Other:
    text = json.dumps(unrelated())
''',
    "helpers.py": "def offset():\n    return 100\n\n\ndef unrelated():\n    return 55\n",
    "parts/scaling.py": "def double(x):\n    return 2 * x\n",
    "late.py": "ONE = 1\n",
    "never_imported.py": "SECRET = 1\n",
}


def write_and_read(folder, old="", new=""):
    assert any(old in text for text in FILES.values())
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text.replace(old, new))
    return read_user_file(str(folder / "my-file.py"))


def test_a_class_runs_from_the_text_that_was_read(tmp_path):
    first = write_and_read(tmp_path)
    second = write_and_read(tmp_path, "2 * x", "4 * x")
    for name in FILES:
        (tmp_path / name).unlink()

    assert set(first.sources) == {ENTRY_FILE, "helpers.py", "parts/scaling.py", "late.py"}
    classes = [import_class(register_class(file, "Mine")) for file in (first, second)]
    assert [each().value() for each in classes] == [107, 113]
    assert "a comment" in inspect.getsource(classes[0])


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        ("WIDTH = 3", "WIDTH = 4", True),
        ("return 100", "return 101", True),
        ("2 * x", "3 * x", True),
        ("ONE = 1", "ONE = 2", True),
        ("import math", "import cmath as math", True),
        ("WIDTH = 3", "WIDTH = 3\nmath.pi = 3", True),
        ("@dataclass", "@unrelated", True),  # such a decorator may fill a registry
        ("a comment", "another comment", False),
        ("A docstring.", "Another.", False),
        ("return 55", "return 56", False),
        ("json.dumps(unrelated())", "'no json'", False),
    ],
)
def test_the_id_covers_the_code_that_the_class_uses(tmp_path, old, new, counts):
    before = class_id_of(write_and_read(tmp_path / "one"), "Mine")
    after = class_id_of(write_and_read(tmp_path / "another", old, new), "Mine")
    assert (before != after) == counts


def test_the_trimmed_file_has_only_what_the_class_needs(tmp_path):
    used = UsedCode(write_and_read(tmp_path, "import math", "import math, uuid"), "Mine")
    trimmed = used.trimmed_file()
    assert import_file(trimmed).Mine().value() == 107
    assert "unrelated" not in "".join(trimmed.sources.values())
    assert used.outside_imports() == {"math", "uuid"}  # nothing uses uuid, so it may have effects
