"""Tests how the names of files and folders decide splits, videos and the EndoVis year."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from surg.data.checks.mask_values import Legend
from surg.data.readers.masks import MaskFile
from tests.data.expected import LEFT, RIGHT, Download, draw_image, draw_mask, save

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")

CLASSES = "id,name\n1,grasper\n"


def write_paired_folders(folder, names, masks="masks", value=1):
    for name in names:
        Download(folder).add(f"images/{name}.png", f"{masks}/{name}.png", "", [(value, "")])


def column(dataset, name):
    return dataset.index[name].to_pylist()


def as_folders(folder, names):
    write_paired_folders(folder, names)
    return folder


def as_table(folder, names):
    write_paired_folders(folder, names)
    rows = [f"{folder.name}/images/{name}.png,{folder.name}/masks/{name}.png" for name in names]
    folder.with_suffix(".csv").write_text("\n".join(["image,mask", *rows]))
    return folder.with_suffix(".csv")


def as_coco(folder, names):
    write_paired_folders(folder, names, masks="unused")
    size, outline = {"width": 48, "height": 32}, {"segmentation": [[0, 0, 20, 0, 20, 20]]}
    document = {
        "images": [{"id": name, "file_name": f"{name}.png", **size} for name in names],
        "annotations": [{"image_id": name, "category_id": 1, **outline} for name in names],
        "categories": [{"id": 1, "name": "grasper"}],
    }
    (folder / "annotations").mkdir(exist_ok=True)
    (folder / "annotations/instances_default.json").write_text(json.dumps(document))
    return folder


def frames_of(*videos):
    return [f"op{video}_{frame}" for video in videos for frame in (0, 1)]


@pytest.mark.parametrize("write", [as_folders, as_table, as_coco])
def test_paths_named_for_splits_set_the_split(root, load, import_error, write):
    train = write(root / "train", frames_of(1, 2, 3))
    test = write(root / "test", frames_of(4, 5, 6))
    (root / "classes.csv").write_text(CLASSES)
    dataset = load(train, test)
    assert set(column(dataset, "source")) == {root.name}
    assert [split == "test" for split in dataset.splits()] == [False] * 6 + [True] * 6
    if write is not as_table:
        assert load(root).digest == dataset.digest
    assert "train" in load(test, classes=root / "classes.csv").splits()  # alone, it is just a name
    write(root / "test", frames_of(3, 4))
    assert "video 'op3' of download is in" in import_error(train, test)


@pytest.mark.parametrize("write", [as_folders, as_table, as_coco])
def test_a_leading_frame_number_is_not_a_video(root, load, import_error, write):
    named = write(root / "a", [f"045{frame}_op{video}" for video in (1, 2) for frame in (0, 1)])
    bare = write(root / "b", [f"045{frame}_{video}" for video in (1, 2) for frame in (0, 1)])
    (classes := root / "classes.csv").write_text(CLASSES)
    assert column(load(named, classes=classes), "video") == ["op1", "op1", "op2", "op2"]
    assert "whether 0450 or 1 numbers its video" in import_error(bare, classes=classes)


@pytest.mark.parametrize("form", ["{}2017", "{}_data", "{} images"])
def test_split_folders_are_not_videos(root, load, form):
    for split, videos in (("train", (1, 2)), ("test", (3,))):
        write_paired_folders(root, [f"{form.format(split)}/{name}" for name in frames_of(*videos)])
    (root / "classes.csv").write_text(CLASSES)
    dataset = load(root)
    assert column(dataset, "video") == ["op1", "op1", "op2", "op2", "op3", "op3"]
    assert dataset.splits()[4:] == ["test", "test"]


@pytest.mark.parametrize("form", ["seq{}/0001", "seq{}_frame001"])
def test_a_classes_file_makes_endovis_like_names_own_data(root, load, import_error, form):
    write_paired_folders(root, [form.format(number) for number in (1, 8)], masks="annotations")
    elsewhere = root.with_name("classes.csv")
    elsewhere.write_text(CLASSES)
    assert "--format folders" in import_error(root, classes=elsewhere)
    elsewhere.rename(root / "classes.csv")
    assert load(root).classes == ["background", "grasper"]


def write_type_masks(folder, *sequences):
    write_paired_folders(
        folder, [f"seq{number}_frame000" for number in sequences], "annotations", value=4
    )
    return folder


def type_by_source(dataset):
    names = [dataset.classes[pixels[1:].argmax() + 1] for pixels in dataset.class_pixels()]
    return dict(zip(column(dataset, "source"), names, strict=True))


BOTH_YEARS = {"endovis2017": "Vessel Sealer", "endovis2018": "Monopolar Curved Scissors"}


def test_a_date_is_not_read_as_the_year(root, load):
    write_type_masks(root / "2018-11-05/fold0", 1, 3)
    assert type_by_source(load(root)) == {"endovis2017": "Vessel Sealer"}


def test_year_option_leaves_named_folders_alone(root, load):
    named, unnamed = write_type_masks(root / "endovis_2017", 1), write_type_masks(root / "more", 1)
    assert type_by_source(load(named, unnamed, year=2018)) == BOTH_YEARS


def test_the_2018_download_does_not_set_the_year_of_other_masks(root, load, import_error):
    scene = [((0, 255, 0), "")]
    download = Download(root / "download")
    download.add(
        "seq_2/left_frames/frame000.png", "seq_2/labels/frame000.png", "", scene, fill=(0, 0, 0)
    )
    types = write_type_masks(root / "types", 1, 2)
    assert f"{types}: does not tell whether" in import_error(download.root, types)
    assert type_by_source(load(download.root, types, year=2017)) == {
        "endovis2017": "Vessel Sealer",
        "endovis2018-scene": "Shaft",
    }


def test_the_2018_download_gives_frames_to_a_folder_of_both_years(root, load):
    save(root / "download/seq_2/left_frames/frame000.png", draw_image(50))
    save(root / "sam/endovis_2018/val/annotations/seq2/00000.png", draw_mask([(LEFT, 4)]))
    write_paired_folders(root / "sam/endovis_2017/0", ["seq1/00000"], "annotations", value=4)
    assert type_by_source(load(root / "download", root / "sam")) == BOTH_YEARS


def test_black_padding_of_a_palette_is_not_background(tmp_path):
    mask = draw_mask([(LEFT, 1), (RIGHT, 255)])
    image = Image.fromarray(mask)
    image.putpalette([0, 0, 0, 255, 0, 0] + [0, 0, 0] * 254)
    image.save(tmp_path / "mask.png")
    legend = Legend({0: 0, (0, 0, 0): 0, 1: 1, (255, 0, 0): 1, 255: 255})
    assert np.array_equal(MaskFile(tmp_path / "mask.png", legend).read().to_array(), mask)


@pytest.mark.parametrize("name", ["~$frames.csv", "x" * 300], ids=["tilde", "too long"])
def test_impossible_paths_are_one_message(root, import_error, name):
    assert "Name a dataset's folder" in import_error(Path(name))
    assert "neither a file" in import_error(write_type_masks(root, 8), class_map=name)
