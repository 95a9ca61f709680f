"""Tests imports of real files against published counts and independently read masks."""

import numpy as np
from PIL import Image

from surg.data.importing import import_dataset
from surg.data.store.summary import summarise


def test_endoscapes(real_data, load):
    dataset = load(real_data / "endoscapes/frames.csv")
    summary = summarise(dataset)
    assert summary["frames"] == {"train": 315, "val": 76, "test": 102}
    assert summary["classes"] == ["background", "grasper", "hook", "clipper", "bipolar"]
    counts = [list(each.values())[1:] for each in summary["class_frames_by_split"].values()]
    assert counts == [[212, 176, 21, 13], [48, 37, 10, 7], [63, 35, 12, 6]]
    assert "22 blank frames" in dataset.notes[0]
    assert "22 frames are identical across splits" in dataset.notes[1]
    for row in range(0, len(dataset), 40):
        image = real_data / "endoscapes" / dataset.index["name"][row].as_py()
        mask = real_data / "endoscapes/instruments" / f"{image.stem}.png"
        assert np.array_equal(dataset.image(row), Image.open(image))
        assert np.array_equal(dataset.mask(row), Image.open(mask))


def test_cholecseg8k_agrees_with_its_colour_masks(real_data):
    clip = real_data / "cholecseg8k/video48/video48_00561"
    imported = import_dataset([real_data / "cholecseg8k"], "cholec")
    dataset = imported.dataset
    assert imported.skipped == [str(clip / "frame_633_endo.png")]
    assert dataset.splits() == ["train"] * 6
    assert dataset.class_pixels()[:, 9].tolist() == [0, 0, 46, 0, 0, 0]
    colours = {5: (170, 255, 0), 2: (255, 114, 114), 0: (127, 127, 127), 255: (255, 255, 255)}
    for row, number in enumerate(range(561, 612, 10)):
        coloured = np.asarray(Image.open(clip / f"frame_{number}_endo_color_mask.png"))
        for class_id, colour in colours.items():
            expected = (coloured[..., :3] == colour).all(axis=-1)
            assert np.array_equal(np.asarray(dataset.mask(row)) == class_id, expected)
