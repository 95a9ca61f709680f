import numpy as np
import pytest

from surg.data.importing.class_map import class_map_path, read_class_map
from surg.data.store.frames import Frames, decode_dataset
from tests.data import downloads


@pytest.fixture
def two_sources(root):
    downloads.frames_csv(root / "clinic")
    downloads.cholecseg8k(root / "public")
    return root / "clinic", root / "public"


def labels_by_source(dataset):
    found = {}
    for row, source in enumerate(dataset.index["source"].to_pylist()):
        found.setdefault(source, set()).update(np.unique(dataset.mask(row)).tolist())
    return found


def test_benchmark_has_the_18_classes_and_four_tasks(root, load):
    builders = ["isinet2017", "endovis2018_types", "cholecseg8k", "sar_rarp50"]
    for name in builders:
        getattr(downloads, name)(root / name)
    dataset = load(*(root / name for name in builders), class_map="benchmark18")
    assert len(dataset.classes) == 19
    assert dataset.tasks == ["13-1", "13-5", "9-3", "17-1"]
    assert dataset.default_task == "13-1"
    assert dataset.unlabelled == {}
    assert labels_by_source(dataset) == {
        "endovis2017": {0, 1, 4, 5, 6, 7},
        "endovis2018": {0, 1, 6, 8, 9, 10},
        "cholecseg8k": {0, 11, 12, 255},
        "sar-rarp50": {0, 16, 18, 255},
    }


def test_sources_merge_by_name_whatever_its_case(two_sources, load):
    dataset = load(*two_sources)
    assert dataset.classes[:4] == ["background", "grasper", "pince à clips", "Abdominal Wall"]
    hook = dataset.classes.index("L-hook Electrocautery")
    expected = {"clinic": {0, 1, 2, 255}, "cholecseg8k": {0, 1, hook, 255}}
    assert labels_by_source(dataset) == expected


def test_sources_of_one_name_keep_their_videos_apart(root, load):
    downloads.frames_csv(root / "a/data")
    downloads.frames_csv(root / "b/data")
    dataset = load(root / "a/data", root / "b/data")
    assert dataset.index["source"].to_pylist() == ["data"] * 4 + ["data-2"] * 4


def test_unlabelled_marks_reach_the_digest_and_the_frames(
    two_sources, load, import_error, tmp_path
):
    absent = load(*two_sources)
    marked = load(*two_sources, unlabelled=["cholecseg8k", "clinic:l-hook electrocautery"])
    assert marked.unlabelled == {
        "clinic": ["L-hook Electrocautery"],
        "cholecseg8k": ["pince à clips"],
    }
    assert marked.digest != absent.digest
    decode_dataset(marked, (8, 8), None, tmp_path / "frames.arrow")
    assert Frames(tmp_path / "frames.arrow").unlabelled[:, 2].tolist() == [False] * 3 + [True] * 3
    assert "not a class that it lacks" in import_error(*two_sources, unlabelled=["clinic:grasper"])
    assert "Did you mean 'clinic'" in import_error(*two_sources, unlabelled=["clinc"])


def test_edited_benchmark_map(two_sources, load, tmp_path):
    text = class_map_path("benchmark18").read_text("utf-8")
    text += "  clinic:\n    lacking: Unlabeled\n    rename: {pince à clips: clip applier}\n"
    (tmp_path / "mine.yaml").write_text(text.replace("\n", "\r\n"), "utf-8-sig")
    dataset = load(*two_sources, class_map=str(tmp_path / "mine.yaml"))
    assert labels_by_source(dataset)["clinic"] == {0, 10, 11, 255}
    assert set(dataset.classes[1:]) - set(dataset.unlabelled["clinic"]) == {
        "Grasper",
        "Clip Applier",
    }


def test_class_names_are_read_as_text(tmp_path):
    (tmp_path / "map.yaml").write_text("classes: [no, 012, 1e3, null]")
    assert read_class_map(tmp_path / "map.yaml").classes == ["no", "012", "1e3", "null"]


BOTH = "classes: [grasper, pince à clips]\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs a 'classes:' list"),
        ("classes: [grasper", "at line 1"),
        ("classes: [grasper]", "does not map these classes of clinic: pince à clips"),
        ("classes: [grasper, Grasper]", "twice"),
        (BOTH + BOTH, "'classes' is repeated on line 2"),
        (BOTH + "task: 1-1", "Did you mean 'tasks'"),
        (BOTH + "tasks: 2-1", "does not fit 2 classes"),
        (BOTH + "sources: {clinc: }", "Did you mean 'clinic'"),
        (BOTH + "sources: {clinic: {ignore: graspr}}", "Did you mean 'grasper'"),
        (BOTH + "sources: {clinic: {rename: {grasper: hook}}}", "'hook' is not among"),
        (BOTH + "sources: {clinic: {ignore: grasper, background: grasper}}", "two rules"),
        (BOTH + "sources: {clinic: {lacking: maybe}}", "'absent' or 'unlabelled'"),
        (f"classes: {list(range(255))}", "the limit is 254"),
    ],
)
def test_mistakes_in_a_class_map_are_named(root, import_error, text, message):
    downloads.frames_csv(root / "clinic")
    (root / "map.yaml").write_text(text, "utf-8")
    output = import_error(root / "clinic", class_map=str(root / "map.yaml"))
    assert message in output
    assert "map.yaml" in output
