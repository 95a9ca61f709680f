"""Tests the store's digests, its versions, and its recovery from interrupted imports."""

import io
import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from surg.data.store import catalog, draft
from surg.data.store.dataset import SPLITS
from surg.data.store.frames import Frames, decode_dataset
from surg.errors import UserError
from tests.data.downloads import frames_csv
from tests.data.expected import LEFT, draw_image, draw_mask, save


def start_sweep(home, name, dataset):
    (home / "sweeps" / name).mkdir(parents=True)
    (home / "sweeps" / name / "dataset").write_text(f"{dataset.id}\n")


def stored(home):
    return {path.name for path in (home / "datasets").iterdir() if path.is_dir()}


def replace_in(path, old, new):
    assert old in path.read_text("utf-8")
    path.write_text(path.read_text("utf-8").replace(old, new), "utf-8")


def change_one_pixel(path):
    pixels = np.array(Image.open(path))
    pixels[30, 1] += 1
    save(path, pixels)


CHANGES = {
    "pixel": lambda root: change_one_pixel(root / "vidéos/frame 0.png"),
    "label": lambda root: change_one_pixel(root / "seg/0.png"),
    "class name": lambda root: replace_in(root / "classes.csv", "grasper", "forceps"),
    "grouping": lambda root: replace_in(root / "frames.csv", "1.png,a,", "1.png,a2,"),
    "split": lambda root: replace_in(root / "frames.csv", "b,val\n", "b,test\n"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_digest_covers_content(root, load, change):
    frames_csv(root)
    before = load(root).digest
    CHANGES[change](root)
    assert load(root).digest != before


def test_digest_covers_folds(root, load):
    frames_csv(root)
    assert load(root, folds=2).digest != load(root).digest


def test_digest_ignores_names_paths_row_order_and_encoding(root, load, tmp_path):
    frames_csv(root)
    before = load(root).digest
    moved = root.rename(tmp_path / "elsewhere")
    (moved / "vidéos").rename(moved / "pictures")
    header, *rows = (moved / "frames.csv").read_text("utf-8").splitlines()
    text = "\n".join([header, *reversed(rows)]).replace("vidéos", "pictures").replace(",c,", ",z,")
    (moved / "frames.csv").write_text(text)
    for number, (mode, kind) in enumerate([("RGBA", "PNG"), ("RGB", "BMP"), ("RGB", "TIFF")]):
        path = moved / f"pictures/frame {number}.png"
        Image.open(path).convert(mode).save(path, kind)
    assert load(moved, name="other").digest == before


def test_reimport_keeps_what_a_sweep_uses_and_frees_the_rest(root, load, home):
    frames_csv(root)
    first = load(root)
    pixels = np.array(first.image(0))
    start_sweep(home, "dwf", first)
    CHANGES["pixel"](root)
    second = load(root)
    assert catalog.open_dataset("set").id == second.id != first.id
    assert np.array_equal(catalog.dataset_by_id(first.id).image(0), pixels)
    CHANGES["label"](root)
    third = load(root)
    assert stored(home) == {first.id, third.id}


def test_remove_names_the_sweeps_unless_forced(root, load, home):
    frames_csv(root)
    dataset = load(root)
    start_sweep(home, "dwf", dataset)
    start_sweep(home, "cdl", dataset)
    with pytest.raises(UserError, match=r"cdl, dwf.*--force"):
        catalog.remove_dataset("set")
    assert len(catalog.open_dataset("set")) == 4
    catalog.remove_dataset("set", force=True)
    assert stored(home) == set()
    with pytest.raises(UserError, match="no longer"):
        catalog.dataset_by_id(dataset.id)
    assert load(root).id == dataset.id


def test_removing_a_name_keeps_data_that_has_another_name(root, load):
    frames_csv(root)
    assert load(root, name="one").id == load(root, name="two").id
    catalog.remove_dataset("one")
    assert catalog.dataset_names() == ["two"]
    assert catalog.open_dataset("two").image(3).size == (48, 32)


KILLED_IMPORT = """
import os, signal, sys
from pathlib import Path
from surg.data.store import catalog, draft
from surg.data.importing import import_dataset
{killed_at} = lambda *args, **named: os.kill(os.getpid(), signal.SIGKILL)
import_dataset([Path(sys.argv[1])], "set")
"""


@pytest.mark.parametrize("killed_at", ["draft.FrameRecord", "catalog.write_atomically"])
def test_killed_import_harms_nothing_and_is_cleaned_up(root, load, home, killed_at):
    frames_csv(root)
    before = load(root)
    shutil.copytree(root, changed := root.with_name("changed"))
    CHANGES["pixel"](changed)
    killed = subprocess.run(
        [sys.executable, "-c", KILLED_IMPORT.format(killed_at=killed_at), changed]
    )
    assert killed.returncode == -9
    assert len(stored(home)) > 1
    assert catalog.open_dataset("set").id == before.id
    assert np.array_equal(catalog.open_dataset("set").image(0), draw_image(20))
    load(root, name="next")
    assert stored(home) == {before.id}


def test_full_disk_is_one_message_and_harms_nothing(root, load, import_error, home, monkeypatch):
    def no_space(*args, **named):
        raise OSError(28, "No space left on device")

    frames_csv(root)
    before = load(root)
    monkeypatch.setattr(draft.Draft, "add", no_space)
    assert "No space left" in import_error(root)
    assert stored(home) == {before.id}


def test_running_import_survives_another(root, load):
    frames_csv(root)
    with catalog.open_draft(["background", "hook"]) as running:
        load(root)
        assert running.folder.is_dir()


def test_newer_format_is_refused(root, load):
    frames_csv(root)
    path = load(root).folder / "manifest.json"
    path.write_text(json.dumps({"format": 99}))
    with pytest.raises(UserError, match=r"format 99.*Upgrade"):
        catalog.open_dataset("set")


def test_damaged_dataset_is_reported_and_importing_again_fixes_it(root, load):
    frames_csv(root)
    (load(root).folder / "pixels.arrow").write_bytes(b"ARROW1")
    with pytest.raises(UserError, match="Import it again"):
        catalog.open_dataset("set").image(0)
    assert np.array_equal(load(root).image(0), draw_image(20))


def test_written_frames_come_back_and_decode_without_new_values(tmp_path):
    def png(pixels):
        Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG")
        return buffer.getvalue()

    mask = draw_mask([(LEFT, 2), (np.s_[30:], 255)])
    frames = [
        catalog.LabelledFrame(
            name=s, video=s, source="x", split=s, image=png(draw_image(n)), mask=png(mask)
        )
        for n, s in enumerate(SPLITS)
    ]
    written = catalog.write_dataset("made", ["background", "a", "b"], frames, default_task="1-1")
    dataset = pickle.loads(pickle.dumps(written))
    assert dataset.default_task == "1-1"
    assert dataset.class_pixels().tolist() == [[30 * 48 - 192, 0, 192]] * 3
    decode_dataset(dataset, (21, 37), None, tmp_path / "frames.arrow")
    decoded = Frames(tmp_path / "frames.arrow")
    assert decoded.rows("val").tolist() == [1]
    assert set(decoded.masks(decoded.rows("val")).ravel()) == {0, 2, 255}
    assert decoded.images(decoded.rows("test"))[0, 0, 0].tolist() == [2, 90, 90]


def test_data_package_needs_no_heavy_library():
    code = """
import sys
import surg.data.importing, surg.data.store.catalog, surg.data.store.frames
import surg.data.store.overlay, surg.data.store.preview
surg.data.importers.importers()
heavy = {"torch", "ray", "optuna", "mlflow", "cv2", "av", "pycocotools"} & set(sys.modules)
sys.exit(str(heavy) if heavy else 0)
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
