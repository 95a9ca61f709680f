"""Tests that every importer must pass, run on every layout."""

import json

import numpy as np
import pytest
from PIL import Image

from surg.data.importers import importers
from surg.data.importing import import_dataset
from surg.data.store.catalog import dataset_names
from surg.data.store.dataset import IGNORE
from tests.data.downloads import LAYOUTS, coco, sar_rarp50
from tests.data.expected import IGNORED, draw_image, draw_mask

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")


@pytest.fixture(params=LAYOUTS, ids=lambda build: build.__name__)
def layout(request):
    return request.param


@pytest.fixture
def download(layout, root):
    return layout(root)


def assert_matches(dataset, frames):
    assert len(dataset) == len(frames)
    ids = {name: number for number, name in enumerate(dataset.classes)} | {IGNORED: IGNORE}
    waiting = list(frames)
    for row, entry in enumerate(dataset.index.to_pylist()):
        image = np.asarray(dataset.image(row))
        expected_frame = min(waiting, key=lambda frame: abs(frame.shade - int(image[5, 5, 0])))
        waiting.remove(expected_frame)
        assert image.shape[:2] == expected_frame.shape
        corners = np.s_[:: expected_frame.shape[0] - 1, :: expected_frame.shape[1] - 1]
        assert np.allclose(
            image[corners], draw_image(expected_frame.shade, expected_frame.shape)[corners], atol=6
        )
        expected = draw_mask(
            [(where, ids[name]) for where, name in expected_frame.regions], 0, expected_frame.shape
        )
        assert np.array_equal(dataset.mask(row), expected)
        counts = [np.count_nonzero(expected == number) for number in range(len(dataset.classes))]
        assert entry["class_pixels"] == counts
        assert entry["video"] == expected_frame.video
        assert expected_frame.in_test in (None, entry["split"] == "test")


def test_every_importer_has_a_test_layout():
    assert set(LAYOUTS.values()) == set(importers())


def test_layout_is_recognised_and_read(download, load):
    dataset = load(download.root)
    assert_matches(dataset, download.frames)
    assert dataset.classes[0] == "background"
    assert set(dataset.splits()) == {"train", "val", "test"}


def test_paths_hidden_files_and_extension_case_change_nothing(layout, download, load, tmp_path):
    clean = load(download.root, formats=[LAYOUTS[layout]])
    moved = download.root.rename(tmp_path / "Données d'opération [2]")
    for path in [path for path in moved.rglob("*") if path.is_file()]:
        (path.parent / ".DS_Store").write_bytes(b"\0\0\0\1Bud1")
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7")
        path.rename(path.with_suffix(path.suffix.upper()))
    (moved / "loop").symlink_to(moved)
    assert load(moved, name="other").digest == clean.digest


def as_palette(image):
    if image.mode == "RGB":  # as an optimiser would: the colours stay, and the indices are new
        return image.convert("P", palette=Image.Palette.ADAPTIVE)
    image.putpalette(bytes((37 * n + 11) % 256 for n in range(768)))
    return image


def as_rgba(image):
    image = image.convert("RGBA")
    image.putalpha(Image.linear_gradient("L").resize(image.size))
    return image


def as_16_bit(image):
    pixels = np.atleast_3d(image)
    grey = (pixels == pixels[..., :1]).all()
    return Image.fromarray(pixels[..., 0].astype(np.uint16)) if grey else image


@pytest.mark.parametrize(
    "layout", [b for b in LAYOUTS if b is not coco], ids=lambda build: build.__name__
)
def test_mask_encodings_give_the_same_dataset(download, load):
    masks = {path: Image.open(path).copy() for frame in download.frames for path in frame.masks}
    clean = load(download.root).digest
    for encode in (as_palette, as_rgba, as_16_bit, lambda image: image.convert("RGB")):
        for path, image in masks.items():
            encode(image.copy()).save(path, "PNG", compress_level=1)
        assert load(download.root).digest == clean, encode.__name__


def test_all_problems_are_listed_by_file_and_nothing_is_left(layout, download, import_error, home):
    first, second, third = download.frames[-3:]
    whole = first.image.read_bytes()
    first.image.write_bytes(whole[: len(whole) // 2])
    expected = {first.image: ("truncated", "cannot be decoded")}
    if layout is coco:
        Image.new("RGB", (20, 10)).save(second.image)
        expected[second.image] = ("20×10",)
    else:
        Image.open(second.masks[-1]).resize((20, 10), Image.Resampling.NEAREST).save(
            second.masks[-1]
        )
        expected[second.masks[-1]] = ("20×10",)
    if third.masks and not download.allows_undeclared:
        Image.new("L", Image.open(third.masks[0]).size, 99).save(third.masks[0])
        expected[third.masks[0]] = ("undeclared values: 99",)
    lines = import_error(download.root).splitlines()
    for path, causes in expected.items():
        assert any(str(path) in line and cause in line for line in lines for cause in causes)
    assert dataset_names() == []
    assert [path for path in (home / "datasets").iterdir() if path.name != ".lock"] == []


def test_frame_without_a_mask_is_skipped_and_counted(layout, download):
    lost, *remaining = download.frames
    for path in lost.masks:
        path.unlink()
    if layout is coco:
        path = download.root / "annotations/instances_Train.json"
        document = json.loads(path.read_text())
        path.write_text(json.dumps(document | {"annotations": document["annotations"][2:]}))
    if layout is sar_rarp50:  # only extracted frames are files that could lack a mask
        lost.image = lost.image.parent / "rgb/000000000.png"
        lost.image.parent.mkdir()
        Image.fromarray(draw_image(lost.shade)).save(lost.image)
    imported = import_dataset([download.root], "set")
    assert imported.skipped == [str(lost.image)]
    assert any("Skipped 1 frame without a mask" in note for note in imported.dataset.notes)
    assert_matches(imported.dataset, remaining)
