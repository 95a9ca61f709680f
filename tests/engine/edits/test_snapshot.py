"""Which changes to a user's package count as edits to the code that a stage uses."""

import os
import uuid
from textwrap import dedent

import pytest

from surg.engine.edits.snapshot import CodeSnapshot, current_code

FILES = {
    "__init__.py": "from . import whole\n",
    "stage.py": '''
        import PACKAGE.dotted
        from PACKAGE import whole
        from PACKAGE.reexport import renamed
        from PACKAGE.starred import *

        from .losses import dice
        from .registry import LOSSES


        class Base:
            def prepare(self):
                return "base"


        class Train(Base):
            """Trains."""

            def run(self):
                from PACKAGE.lazy import late

                # Add them up.
                parts = [dice(), late(), renamed(), starred(), LOSSES["focal"]()]
                return sum(parts) + PACKAGE.dotted.by_path() + whole.by_attribute()


        class Other:
            def run(self):
                return "other"
    ''',
    "losses.py": """
        SMOOTH = 1.0
        UNUSED = 2.0
        OPTIONS = {}
        OPTIONS["gamma"] = 3


        def _helper():
            return SMOOTH * 4


        def dice():
            return _helper()


        def never_called():
            return 5
    """,
    "registry.py": """
        LOSSES = {}


        def register(function):
            LOSSES[function.__name__] = function


        @register
        def focal():
            return 6
    """,
    "lazy.py": "def late():\n    return 7\n",
    "dotted.py": "def by_path():\n    return 8\n\n\ndef beside_it():\n    return 80\n",
    "whole.py": "def by_attribute():\n    return 9\n\n\ndef beside_it():\n    return 90\n",
    "reexport.py": "from PACKAGE.origin import original as renamed\n",
    "origin.py": "def original():\n    return 10\n\n\ndef another():\n    return 11\n",
    "starred.py": "def starred():\n    return 12\n",
    "unimported.py": "def alone():\n    return 13\n",
}


class Package:
    """A package on the path, whose name no other test has used."""

    def __init__(self, site):
        self.name = f"lab_{uuid.uuid4().hex}"
        self.folder = site / self.name
        self.folder.mkdir()
        self.roots = frozenset({f"{self.name}.stage.Train"})
        for name, source in FILES.items():
            (self.folder / name).write_text(dedent(source).replace("PACKAGE", self.name))
            os.utime(self.folder / name, (0, 0))  # older than this process

    def replace(self, name, old, new):
        source = (self.folder / name).read_text()
        assert source.count(old) == 1
        (self.folder / name).write_text(source.replace(old, new))

    def edits(self):
        return CodeSnapshot().edits(self.roots)


@pytest.fixture
def package(tmp_path, monkeypatch):
    made = Package(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return made


@pytest.mark.parametrize(
    ("file", "old", "new", "changed"),
    [
        ("stage.py", "sum(parts)", "max(parts)", "Train"),
        ("stage.py", '"base"', '"basis"', "Base"),
        ("losses.py", "* 4", "* 40", "_helper"),
        ("losses.py", "SMOOTH = 1.0", "SMOOTH = 0.5", "SMOOTH"),
        ("losses.py", '["gamma"] = 3', '["gamma"] = 2', "<module>"),
        ("registry.py", "return 6", "return 60", "focal"),
        ("lazy.py", "return 7", "return 70", "late"),
        ("dotted.py", "return 8\n", "return 81\n", "by_path"),
        ("whole.py", "return 9\n", "return 91\n", "by_attribute"),
        ("origin.py", "return 10", "return 100", "original"),
        ("reexport.py", "original as", "another as", "renamed"),
        ("starred.py", "return 12", "return 120", "starred"),
    ],
)
def test_an_edit_to_used_code_is_found_and_named(package, file, old, new, changed):
    before = package.edits()
    package.replace(file, old, new)
    assert package.edits() != before
    assert (package.folder / file, changed) in CodeSnapshot().changes_since(before, package.roots)


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("stage.py", "# Add them up.", "# Sum them."),
        ("stage.py", '"""Trains."""', '"""Train a model.\n\n    At length.\n    """'),
        ("stage.py", "parts = [dice(),", "parts = [\n            dice( ),"),
        ("stage.py", '"other"', '"another"'),
        ("stage.py", "from .losses import dice", "from .losses import dice, never_called"),
        ("losses.py", "def dice():", 'def dice():\n    """Newly documented."""'),
        ("losses.py", "UNUSED = 2.0", "UNUSED = 20.0"),
        ("losses.py", "return 5", "return 50"),
        ("losses.py", "def dice():", "def added():\n    return 0\n\n\ndef dice():"),
        ("dotted.py", "return 80", "return 800"),
        ("whole.py", "return 90", "return 900"),
        ("origin.py", "return 11", "return 110"),
        ("unimported.py", "return 13", "return ("),
    ],
)
def test_any_other_change_is_no_edit(package, file, old, new):
    before = package.edits()
    package.replace(file, old, new)
    assert package.edits() == before
    assert not CodeSnapshot().changes_since(before, package.roots)


def test_excluded_definitions_and_modules_are_not_searched(package):
    before = package.edits()
    package.replace("losses.py", "* 4", "* 40")
    for excluded in ("losses", "losses.dice"):
        names = frozenset({f"{package.name}.{excluded}"})
        assert not CodeSnapshot().changes_since(before, package.roots, names)


def test_libraries_and_unedited_surg_add_nothing_to_a_key():
    roots = frozenset({"surg.recipes.surgcss.incremental.Base", "numpy.ndarray", "json.loads"})
    assert current_code().digest_of_edits(roots) is None


def test_a_process_that_may_run_older_code_gets_keys_of_its_own(package, monkeypatch):
    def digest_in(process):
        monkeypatch.setattr("surg.engine.edits.snapshot.PROCESS_ID", process)
        return current_code().digest_of_edits(package.roots)

    original = digest_in("one")
    assert digest_in("another") == original
    package.replace("losses.py", "* 4", "* 40")
    assert len({original, digest_in("one"), digest_in("another")}) == 3
    package.replace("losses.py", "* 40", "* 4")
    assert digest_in("one") == original
