"""The EndoVis metrics, and `surg score`, which computes them from folders of label maps."""

import json
from statistics import mean

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from surg.cli.main import app
from surg.data.store.run_length import RunLengthMask
from surg.errors import UserError
from surg.inference.score_folders import score_folders
from surg.metrics.accumulator import MetricAccumulator, run_length_confusion
from surg.metrics.confusion import confusion_matrix

NAMES = ["background", "a", "b", "c"]
MAIN_METRICS = ("challenge_iou", "isi_iou", "mc_iou")


def grid(text):
    """Parse a label map, with a digit per pixel and a slash between rows."""
    return np.array([list(map(int, row)) for row in text.split("/")], np.uint8)


EMPTY = grid("0000/0000/0000/0000")
WORKED_EXAMPLE = [
    (grid("1100/1100/0022/0022"), grid("1100/1000/0022/3300")),
    (grid("1111/0000/0000/0000"), grid("1100/0000/0000/0000")),
    (EMPTY, grid("0000/0220/0000/0000")),
]


def accumulate(frames, rules="isinet", videos=None, unlabelled=None):
    videos = np.zeros(len(frames), int) if videos is None else np.array(videos)
    accumulator = MetricAccumulator(NAMES, videos, rules)
    for video, (truth, predicted) in zip(videos, frames, strict=True):
        accumulator.add(video, RunLengthMask.of(truth), RunLengthMask.of(predicted), unlabelled)
    return accumulator


def main_scores(metrics):
    return [round(metrics[name], 2) for name in MAIN_METRICS]


def random_frames(seed):
    rng = np.random.default_rng(seed)

    def labels(values):
        return rng.choice([0, *rng.choice(values, rng.integers(3))], (3, 5)).astype(np.uint8)

    return [WORKED_EXAMPLE[0], *((labels([1, 2, 3, 255]), labels([1, 2, 3])) for _ in range(8))]


@pytest.mark.parametrize("extra", [[], [(EMPTY, EMPTY)]])
def test_worked_example(extra):
    assert main_scores(accumulate(WORKED_EXAMPLE + extra).frame_metrics()) == [56.25, 30.56, 29.17]


def test_tpsis_rules():
    assert main_scores(accumulate(WORKED_EXAMPLE, "tpsis").frame_metrics()) == [37.5, 30.56, 22.22]
    with_empty = accumulate([*WORKED_EXAMPLE, (EMPTY, EMPTY)], "tpsis").frame_metrics()
    assert main_scores(with_empty) == [round(100 * (9 / 8 + 1) / 4, 2), 47.92, 22.22]


def test_presence_and_absent_area():
    metrics = accumulate(WORKED_EXAMPLE).frame_metrics()
    assert metrics["presence_precision"] == pytest.approx(100 * 3 / 5)
    assert metrics["presence_recall"] == 100
    assert metrics["absent_area"] == pytest.approx(100 * 4 / 48)


def test_metrics_that_no_frame_defines_are_left_out():
    assert set(accumulate([(EMPTY, EMPTY)]).frame_metrics()) == {"absent_area"}
    missed = accumulate([(WORKED_EXAMPLE[1][0], EMPTY)]).frame_metrics()
    assert main_scores(missed) == [0, 0, 0]
    assert "class_iou/b" not in missed


@pytest.mark.parametrize("seed", range(20))
def test_agrees_with_sets_of_pixels(seed):
    frames = random_frames(seed)
    challenge, isi, per_class = [], [], {}
    for truth, predicted in frames:
        scores, true_scores = [], []
        for class_id in (1, 2, 3):
            true = set(np.flatnonzero(truth == class_id))
            found = set(np.flatnonzero((predicted == class_id) & (truth != 255)))
            if true | found:
                scores.append(100 * len(true & found) / len(true | found))
                if true:
                    true_scores.append(scores[-1])
                per_class.setdefault(class_id, []).append(scores[-1])
        if true_scores:
            challenge.append(mean(true_scores))
        if scores:
            isi.append(mean(scores))
        assert np.array_equal(
            run_length_confusion(RunLengthMask.of(truth), RunLengthMask.of(predicted), 4),
            confusion_matrix(truth, predicted, 4),
        )
    metrics = accumulate(frames, videos=[7, 3, 9] * 3).frame_metrics()
    expected = [mean(challenge), mean(isi), mean(map(mean, per_class.values()))]
    assert [metrics[name] for name in MAIN_METRICS] == pytest.approx(expected)


def test_counts_are_summed_per_video():
    accumulator = accumulate(WORKED_EXAMPLE, videos=[9, 4, 9])
    assert accumulator.videos.tolist() == [4, 9]
    assert np.array_equal(accumulator.terms[0], accumulate(WORKED_EXAMPLE[1:2]).terms[0])
    assert accumulator.confusion.sum((1, 2)).tolist() == [16, 32]


def test_predicting_an_unlabelled_class_is_not_penalised():
    unlabelled = np.array([False, False, False, True])
    assert accumulate(WORKED_EXAMPLE[:1], unlabelled=unlabelled).frame_metrics()["isi_iou"] == 62.5


@pytest.fixture
def folders(tmp_path):
    for side, folder in enumerate(("truth", "predicted")):
        (tmp_path / folder / "clip").mkdir(parents=True)
        for name, frame in zip(("A", "B", "clip/A"), WORKED_EXAMPLE, strict=True):
            Image.fromarray(frame[side]).save(tmp_path / folder / f"{name}.png")
    return tmp_path / "truth", tmp_path / "predicted"


def test_score_command(folders):
    arguments = ["score", *map(str, folders)]
    scores = json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)
    assert main_scores(scores) == [56.25, 30.56, 29.17]
    assert scores["miou"] == pytest.approx(100 * mean([32 / 41, 5 / 8, 2 / 6]))
    assert "37.50" in CliRunner().invoke(app, [*arguments, "--rules", "tpsis"]).stdout


def test_palette_and_coloured_label_maps(folders, tmp_path):
    colours = np.array([[0, 0, 0], [0, 255, 0], [255, 0, 0], [0, 0, 255]], np.uint8)
    for path in folders[1].rglob("*.png"):
        picture = Image.open(path).convert("P")
        picture.putpalette(colours.tobytes())
        picture.save(path)
    assert main_scores(score_folders(*folders)) == [56.25, 30.56, 29.17]
    for path in folders[1].rglob("*.png"):
        Image.open(path).convert("RGB").save(path)
    with pytest.raises(UserError, match=r"undeclared values.*--classes"):
        score_folders(*folders)
    table = tmp_path / "classes.csv"
    table.write_text("id,colour,name\n1,#00ff00,hook\n2,#ff0000,b\n3,#0000ff,c\n")
    assert score_folders(*folders, classes=table)["class_iou/hook"] == 62.5


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("B.png", None, r"no file for 1 true label map: .*B\.png.*--only-predicted"),
        ("Z.png", EMPTY, r"no file for 1 prediction: .*Z\.png"),
        ("B.png", EMPTY[:2], r"predicted/B\.png: is 4×2, but .*truth/B\.png is 4×4"),
        ("B.png", EMPTY + 255, r"B\.png: leaves out pixels"),
        ("B.png", b"no picture", r"B\.png: is not a PNG"),
        ("B.bmp", EMPTY, "name the same frame"),
    ],
)
def test_nothing_is_skipped_silently(folders, name, content, message):
    path = folders[1] / name
    if content is None:
        path.unlink()
    elif isinstance(content, bytes):
        path.write_bytes(content)
    else:
        Image.fromarray(content).save(path)
    with pytest.raises(UserError, match=message):
        score_folders(*folders)


def test_only_predicted(folders):
    (folders[1] / "A.png").unlink()
    scores = score_folders(*folders, only_predicted=True)
    assert (scores["frames"], scores["challenge_iou"]) == (2, 50)


def test_folders_without_label_maps_or_instruments(folders, tmp_path):
    with pytest.raises(UserError, match="is not a folder"):
        score_folders(tmp_path / "missing", folders[1])
    (tmp_path / "empty").mkdir()
    with pytest.raises(UserError, match="holds no label maps"):
        score_folders(folders[0], tmp_path / "empty")
    with pytest.raises(UserError, match="shows an instrument"):
        score_folders(folders[0] / "clip", folders[1] / "clip")
