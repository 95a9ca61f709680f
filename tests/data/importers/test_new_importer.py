"""Follows docs/datasets/new-importer.md, as someone who adds an importer would."""

import importlib
import sys

import pytest

from surg.data import importers as importers_package
from surg.data.importers import importers
from surg.errors import UserError
from tests.data import downloads
from tests.data.importers.test_contract import assert_matches
from tests.documented import blocks

IMPORTER_CODE, BUILDER_CODE = blocks("docs/datasets/new-importer.md", ["python"])


@pytest.fixture
def add_importer(tmp_path, monkeypatch):
    """Return a function that adds a file to the importers package, for this test only."""
    folder = tmp_path / "importers"
    folder.mkdir()
    # The folder goes first, in case someone has followed the page in this checkout.
    monkeypatch.setattr(importers_package, "__path__", [str(folder), *importers_package.__path__])
    module_name = f"{importers_package.__name__}.toolset"
    sys.modules.pop(module_name, None)

    def add(code):
        (folder / "toolset.py").write_text(code, "utf-8")
        importlib.invalidate_caches()
        importers.cache_clear()

    yield add
    sys.modules.pop(module_name, None)
    importers.cache_clear()


def test_the_documented_importer_reads_the_documented_download(add_importer, root, load):
    add_importer(IMPORTER_CODE)
    scope = vars(downloads).copy()
    exec(BUILDER_CODE, scope)
    download = scope["toolset"](root)
    dataset = load(root)
    assert_matches(dataset, download.frames)
    assert dataset.classes == ["background", "Grasper", "Hook"]
    assert set(dataset.splits()) == {"train", "val", "test"}
    assert load(root, formats=["toolset"]).digest == dataset.digest


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("IMPORTER =", "importer =", "toolset.py does not define IMPORTER"),
        ('Importer(name="toolset"', 'Importer(name="coco"', "Two importers are named 'coco'"),
    ],
)
def test_mistakes_in_a_new_importer_are_named(add_importer, old, new, message):
    add_importer(IMPORTER_CODE.replace(old, new))
    with pytest.raises(UserError, match=message):
        importers()
