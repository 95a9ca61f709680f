"""Tests the special cases of individual layouts."""

import json
import shutil

import numpy as np
import pytest
from pycocotools import mask as coco_mask

from tests.data import downloads
from tests.data.endovis_downloads import TYPES_2017, TYPES_2018
from tests.data.expected import LEFT, RIGHT, Download, draw_image, draw_mask, save

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")


def classes_in_frame(dataset, row):
    return [name for name, n in zip(dataset.classes, dataset.class_pixels()[row], strict=True) if n]


def write_without_year(root, *sequences, value=4):
    for number in sequences:
        name = f"seq{number}_frame000.png"
        Download(root).add(f"images/{name}", f"annotations/{name}", "", [(value, "")])


def test_unknown_year_stops_the_import(root, load, import_error):
    write_without_year(root, 1, 2, 3)
    assert "Give --year 2017 or --year 2018" in import_error(root)
    assert classes_in_frame(load(root, year=2017), 0) == ["background", "Vessel Sealer"]
    assert classes_in_frame(load(root, year=2018), 0) == ["background", "Monopolar Curved Scissors"]


def test_year_is_inferred_from_names_and_sequences_but_never_guessed(root, load, import_error):
    write_without_year(root / "EndoVis18", 1)
    write_without_year(root / "eight", 1, 8)
    write_without_year(root / "endovis_2017_and_2018", 1)
    write_without_year(root / "backup 2017", 1)
    assert load(root / "EndoVis18").classes == TYPES_2018
    assert load(root / "eight").classes == TYPES_2017
    assert "has no sequence 8" in import_error(root / "eight", year=2018)
    assert "--year" in import_error(root / "endovis_2017_and_2018")
    assert "--year" in import_error(root / "backup 2017")


def test_joint_numbering(root, load, import_error):
    write_without_year(root, 16, value=9)
    assert "--joint-ids" in import_error(root)
    assert classes_in_frame(load(root, joint_ids=True), 0) == ["background", "Clip Applier"]


def test_both_years_in_one_folder_merge_by_name(root, load):
    downloads.isinet2017(root)
    downloads.isinet2018(root)
    dataset = load(root)
    assert dataset.classes == [*TYPES_2017, *TYPES_2018[5:]]
    assert classes_in_frame(dataset, 8) == [
        "background",
        "Bipolar Forceps",
        "Monopolar Curved Scissors",
    ]


def test_sequence_in_isinet_train_and_val_is_refused(root, import_error):
    downloads.isinet2018(root)
    name = "ISINet_Train_Val/val/{}/seq_1_frame001.png"
    Download(root).add(name.format("images"), name.format("annotations"), "", [(1, "")])
    assert "video 'seq1' of endovis2018 is in train" in import_error(root)


def test_parts_of_a_download_may_be_named_one_by_one(root, load):
    downloads.endovis2018_types(root)
    assert load(*root.iterdir()).digest == load(root).digest


def test_endovis_2017_missing_mask_file_and_unknown_type(root, load, import_error):
    first, second, *_ = downloads.endovis2017(root / "Vessel_Sealer").frames
    first.masks[1].rename(first.masks[1].with_name("frame001.png"))
    dataset = load(root)
    assert "seq1/frame000" not in dataset.index["name"].to_pylist()  # one instrument is missing
    assert classes_in_frame(dataset, 1) == ["background", "Large Needle Driver"]
    second.masks[0].parent.rename(second.masks[0].parents[1] / "Stapler_labels")
    assert "Stapler_labels: must name one instrument type" in import_error(root)


def test_endovis_2017_instrument_whose_folder_is_missing_or_empty(root, import_error):
    first, second, *_ = downloads.endovis2017(root).frames
    shutil.rmtree(first.masks[-1].parent)
    second.masks[0].unlink()
    _, other, driver = import_error(root).splitlines()
    assert "dataset_1/ground_truth: has 0 folders of Other masks, but was published with 1" in other
    assert "dataset_3/ground_truth: has 1 folder of Large Needle Driver masks" in driver


@pytest.mark.parametrize(
    ("build", "output"),
    [
        (downloads.ternaus, "endovis2017 lacks 3 of its 8 published videos"),
        (downloads.isinet2017, None),
        (downloads.isinet2018, "endovis2018 lacks 11 of its 15 published videos"),
        (downloads.cholecseg8k, "cholecseg8k lacks 14 of its 17 published videos"),
        (downloads.sar_rarp50, "sar-rarp50 lacks 47 of its 50 published videos"),
    ],
)
def test_a_partial_download_is_noted(root, load, build, output):
    build(root)
    notes = [note.partition(",")[0] for note in load(root).notes if "published videos" in note]
    assert notes == ([output] if output else [])


def test_cholecseg8k_order_colour_masks_and_undeclared_values(root, load):
    first, second, *_ = downloads.cholecseg8k(root).frames
    first.masks[0].unlink()
    colours = draw_mask([(LEFT, (170, 255, 0)), (RIGHT, (255, 255, 255))], (127, 127, 127))
    save(first.image.with_name("frame_99_endo_color_mask.png"), colours)
    save(second.masks[0], draw_mask([(LEFT, 31), (RIGHT, 36), (np.s_[0], 0)], 50))
    dataset = load(root)
    assert dataset.index["name"].to_pylist()[:2] == [f"video01_00080/frame_{n}" for n in (99, 100)]
    assert np.array_equal(dataset.mask(0), draw_mask([(LEFT, 5), (RIGHT, 255)]))
    assert np.array_equal(dataset.mask(1), draw_mask([(LEFT, 5), (RIGHT, 255), (np.s_[0], 255)]))
    assert any(note.endswith("are ignored: 36.") for note in dataset.notes)


def test_sar_rarp50_short_missing_and_extracted_videos(root, load, import_error):
    frame = downloads.sar_rarp50(root).frames[-1]
    beyond = shutil.copy(frame.masks[0], frame.masks[0].with_name("000000120.png"))
    assert "ends after 63 frames, but there are masks for frames 120" in import_error(root)
    beyond.unlink()
    frame.image.unlink()
    assert "video_41: has no video_left.avi" in import_error(root)
    save(frame.image.parent / "rgb/000000060.png", draw_image(7))
    assert np.array_equal(load(root).image(4), draw_image(7))


def edit_coco(root, change):
    path = root / "annotations/instances_Train.json"
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def test_coco_compressed_runs_stacking_and_boxes(root, load):
    over, box = np.s_[0:12, 10:30], np.s_[24:32, 0:30]
    runs = coco_mask.encode(np.asfortranarray(draw_mask([(over, 1)])))
    runs["counts"] = runs["counts"].decode()
    added = [
        {"image_id": 1, "category_id": 2, "segmentation": runs, "attributes": {"z_order": -1}},
        {"image_id": 1, "category_id": 1, "segmentation": [], "bbox": [0, 24, 30, 8]},
    ]
    downloads.coco(root)
    edit_coco(root, lambda document: document["annotations"].extend(added))
    expected = draw_mask([(box, 255), (over, 2), (LEFT, 1), (RIGHT, 2)])
    assert np.array_equal(load(root).mask(0), expected)


def test_coco_frames_without_shapes_are_kept_only_on_request(root, load):
    downloads.coco(root)
    edit_coco(root, lambda document: document.update(annotations=document["annotations"][2:]))
    assert len(load(root)) == 3
    assert classes_in_frame(load(root, keep_empty=True), 0) == ["background"]


@pytest.mark.parametrize(
    ("part", "key", "value", "message"),
    [
        ("annotations", "category_id", 9, "category 9"),
        ("annotations", "image_id", 9, "image 9"),
        ("annotations", "segmentation", [[1, 2, 3, 4]], "three or more"),
        ("annotations", "segmentation", [[0, 0, 1e12, 0, 5, 5]], "far outside"),
        ("annotations", "segmentation", "none", "malformed"),
        ("annotations", "segmentation", {"size": [32, 48], "counts": [5, 5]}, "do not add up"),
        ("annotations", "segmentation", {"size": [32, 48], "counts": "55"}, "malformed"),
        ("annotations", "segmentation", {"size": [9, 9], "counts": [81]}, "not the image's"),
        ("images", "file_name", "gone.png", "'gone.png' is not in"),
        ("images", "width", 10**6, "8192"),
        ("images", "id", 2, "one id to two"),
    ],
)
def test_coco_mistakes_are_named(root, import_error, part, key, value, message):
    downloads.coco(root)
    edit_coco(root, lambda document: document[part][0].update({key: value}))
    assert any(
        "instances_Train.json" in line and message in line
        for line in import_error(root).splitlines()
    )


def test_unknown_packed_and_mixed_folders(root, load, import_error):
    assert "does not exist" in import_error(root)
    root.mkdir()
    assert "no known layout" in import_error(root)
    (root / "video_01.zip").touch()
    assert "Unpack" in import_error(root)
    downloads.ternaus(root)
    downloads.cholecseg8k(root)
    assert "several layouts: cholecseg8k and ternaus" in import_error(root)
    assert "Did you mean 'ternaus'" in import_error(root, formats=["ternaus17"])
    assert len(load(root, formats=["ternaus"])) == 5
