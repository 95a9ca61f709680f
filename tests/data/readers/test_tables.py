"""Tests frames.csv, classes.csv and paired folders, as users really make them."""

import unicodedata

import numpy as np
import pytest

from tests.data.downloads import CLASSES_CSV, OWN_CLASSES, frames_csv
from tests.data.expected import LEFT, Download, draw_mask, save


def edit(path, change):
    path.write_bytes(change(path.read_text("utf-8")).encode())


def as_excel(text):
    header, *rows = text.replace(",", ";").replace("/", "\\").splitlines()
    lines = ["Study 12, export;;;", ";;;", header.title(), rows[0], ";;;", *rows[1:], "", ""]
    return "\ufeff" + "\r\n".join(lines)


def quoted(text):
    return "\n".join('"' + line.replace(",", '","') + '"' for line in text.splitlines())


SAVED_FORMS = {
    "excel": as_excel,
    "separator line": lambda text: "sep=;\n" + text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "old mac": lambda text: text.replace("\n", "\r"),
    "quoted": quoted,
    "padded": lambda text: text.replace(",", " ,\xa0 "),
    "index column": lambda text: "".join(
        f"{n},{line}" for n, line in enumerate(text.splitlines(True))
    ),
    "trailing separator": lambda text: text.replace("\n", ",\n"),
    "decomposed accents": lambda text: unicodedata.normalize("NFD", text),
    "split spellings": lambda text: text.replace(",val", ",Validation").replace(",train", ",TRAIN"),
    "floats": lambda text: text.replace("\n7,", "\n7.0,"),
    "other headings": lambda text: text.replace("image,", "image_path,").replace(
        "id,", "Class ID,"
    ),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_saved_forms_give_the_same_dataset(root, load, form):
    frames_csv(root)
    clean = load(root / "frames.csv").digest
    for name in ("frames.csv", "classes.csv"):
        edit(root / name, SAVED_FORMS[form])
    assert load(root / "frames.csv").digest == clean


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("frames.csv", "1.png,a,train", "1.png,A,test", "video 'a' of download is in train"),
        ("frames.csv", "b,val", "b,vla", "line 4: the split 'vla'"),
        ("frames.csv", ",b,", ",,", "line 4: the video is empty"),
        ("frames.csv", "frame 2", "frame 9", "line 4: no image is at"),
        ("frames.csv", "frame 1", "frame 0", "listed twice"),
        ("frames.csv", ",b,", ",b,c,", "line 4 has more cells"),
        ("frames.csv", ",b,", ',"b,', "line 4 has a line break"),
        ("frames.csv", "image,", "picture,", "header row that names 'image' and 'mask'"),
        ("frames.csv", "video,", "image,", "both give the image"),
        ("frames.csv", "seg/", "lost/", "no frame with a mask"),
        ("classes.csv", "7,", "1,", "1 already names another class"),
        ("classes.csv", "7,", "7.5,", "line 4: the id '7.5'"),
        ("classes.csv", "7,", "8,", "undeclared values: 7"),
        ("classes.csv", "grasper", "", "line 3: the name is empty"),
        (
            "classes.csv",
            "1,grasper\n",
            "".join(f"{n},c{n}\n" for n in range(8, 300)),
            "limit is 254",
        ),
    ],
    ids=lambda value: value[:20],
)
def test_mistakes_are_named(root, import_error, name, old, new, message):
    frames_csv(root)
    edit(root / name, lambda text: text.replace(old, new))
    assert message in import_error(root)


def test_other_encodings_are_refused(root, import_error):
    frames_csv(root)
    (root / "classes.csv").write_text(CLASSES_CSV, "cp1252")
    assert "classes.csv: is not UTF-8" in import_error(root)


def test_missing_classes_file_shows_the_values_to_declare(root, load, import_error):
    frames_csv(root)
    elsewhere = (root / "classes.csv").rename(root.parent / "names.csv")
    assert "0, 1, 7, 255" in import_error(root)
    assert load(root, classes=elsewhere).classes == ["background", "grasper", "pince à clips"]


def test_without_a_split_column_whole_videos_are_drawn(root, load):
    frames_csv(root)
    edit(root / "frames.csv", lambda text: text.replace("split", "remark"))
    splits = load(root).splits()
    assert splits[0] == splits[1]
    assert set(splits) == {"train", "val", "test"}


@pytest.mark.parametrize(
    ("table", "value", "fill", "expected"),
    [
        ("id,name\n255,tool", 255, 0, 1),
        ("id,name\n0,tissue\n3,tool", 3, 0, 1),
        ("id,name\n0,tool\n3,Background", 0, 3, 1),
        ("id,name\n1,tool\n2,hook\n3,Tool", 3, 0, 1),
        ("id,name\n9,hook\n1,tool", 9, 0, 2),
        ("name,color\ntool,#ff0080", (255, 0, 128), (0, 0, 0), 1),
        ('name,colour\nhook,1 2 3\ntool,"(9, 8, 7)"', (9, 8, 7), (0, 0, 0), 2),
        ("id,name,color\n1,tool,#ffffff", (255, 255, 255), (0, 0, 0), 1),
        ("name,color\ntool,#ffffff", 255, 0, 1),
        ("name,R,G,B\ntool,255,255,255", (255, 255, 255), (0, 0, 0), 1),
    ],
)
def test_ways_to_declare_classes(root, load, table, value, fill, expected):
    Download(root).add("images/a.png", "masks/a.png", "", [(value, "")], fill=fill)
    (root / "classes.csv").write_text(table)
    assert np.array_equal(load(root).mask(0), draw_mask([(LEFT, expected)]))


def test_binary_masks_are_not_taken_for_empty(root, import_error):
    Download(root).add("images/a.png", "masks/a.png", "", [(255, "")])
    (root / "classes.csv").write_text("id,name\n1,tool")
    assert "declare 255" in import_error(root)


def write_paired_folders(root, names):
    for name in names:
        Download(root).add(name.format("images"), name.format("masks"), "", OWN_CLASSES)
    (root / "classes.csv").write_text(CLASSES_CSV, "utf-8")


@pytest.mark.parametrize(
    ("names", "pattern", "videos"),
    [
        (["{}/4_100.png", "{}/4_25.png", "{}/10_5.png"], None, ["4", "4", "10"]),
        (["{}/a/1.png", "{}/a/2.png", "{}/b/1.png"], None, ["a", "a", "b"]),
        (["a/{}/1.png", "b/{}/1.png"], None, ["a", "b"]),
        (["{}/frame_001.png", "{}/frame_002.png"], None, ["video", "video"]),
        (["train/{}/001.png", "valid/{}/001.png"], None, ["train", "val"]),
        (["{}/9-p1.png", "{}/9-p2.png"], r"-(p\d)", ["p1", "p2"]),
    ],
)
def test_videos_are_inferred_from_names(root, load, names, pattern, videos):
    write_paired_folders(root, names)
    assert load(root, video_pattern=pattern).index["video"].to_pylist() == videos


def test_video_in_two_split_folders_is_refused(root, import_error):
    write_paired_folders(root, ["{}/train/op1_001.png", "{}/test/op1_002.png"])
    assert "video 'op1' of download is in test (test/op1_002.png) and train" in import_error(root)


def test_two_different_images_for_one_mask_are_refused(root, import_error):
    write_paired_folders(root, ["{}/a.png"])
    save(root / "images/a.jpg", draw_mask([], (1, 2, 3)))
    assert "is for the same frame as" in import_error(root)


def test_blank_frames_and_copies_across_splits_are_reported(root, load):
    first, second, _, last = frames_csv(root).frames
    assert load(root).notes == []
    last.image.write_bytes(first.image.read_bytes())
    save(second.image, draw_mask([(LEFT, (3, 2, 5))], (1, 1, 1)))
    blank, copies = load(root).notes
    assert "1 blank frame: vidéos/frame 1.png" in blank
    assert "vidéos/frame 0.png (train) = vidéos/frame 3.png (test)" in copies
