import json
import threading

import numpy as np
import pytest
from PIL import Image

from surg.cli.main import app, run_with_error_handling
from surg.data.importing import decoding, import_dataset
from surg.data.store.overlay import PALETTE
from tests.data.downloads import frames_csv


@pytest.fixture
def surg_data(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            run_with_error_handling(lambda: app(["data", *map(str, arguments)]))
        return ended.value.code, *capsys.readouterr()

    return run


def test_import_show_list_and_remove(root, surg_data, tmp_path):
    frames_csv(root).frames[0].masks[0].unlink()
    status, out, err = surg_data("import", root / "frames.csv", "--name", "own", "--json")
    assert (status, json.loads(out)["skipped"]) == (0, 1)
    assert "Skipped 1 frame" in err

    shown = json.loads(surg_data("show", "own", "--json", "--out", tmp_path / "pictures")[1])
    assert shown["frames"] == {"train": 1, "val": 1, "test": 1}
    assert shown["classes"] == ["background", "grasper", "pince à clips"]
    assert shown["class_frames"] == dict.fromkeys(shown["classes"], 3)
    tinted = np.array([36, 90, 90]) // 2 + PALETTE[1] // 2
    assert (np.asarray(Image.open(shown["contact_sheet"])) == tinted).all(axis=-1).sum() > 1000
    assert Image.open(shown["long_tail"]).width > 500

    [listed] = json.loads(surg_data("list", "--json")[1])["datasets"]
    assert (listed["name"], listed["frames"], listed["sweeps"]) == ("own", 3, [])
    assert surg_data("remove", "own")[0] == 0
    assert json.loads(surg_data("list", "--json")[1]) == {"datasets": []}


def test_names_are_shown_as_text(root, surg_data):
    frames_csv(root)
    (root / "classes.csv").write_text("id,name\n1,[bold]a[/x] :smile:\n7,b\x1b[2J")
    surg_data("import", root, "--name", "own")
    out = surg_data("show", "own")[1]
    assert "[bold]a[/x] :smile:" in out
    assert "\x1b" not in out


def test_list_shows_earlier_versions_and_damage(root, load, surg_data, home):
    frames_csv(root)
    (home / "sweeps/dwf").mkdir(parents=True)
    (home / "sweeps/dwf/dataset").write_text(load(root).id)
    (load(root, folds=2).folder / "manifest.json").write_text("{")
    out = surg_data("list")[1]
    assert all(words in out for words in ("damaged", "earlier version", "dwf"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["show", "onw"], "Did you mean 'own'"),
        (["show", "own", "--fold", "0"], "no folds"),
        (["remove", "../own"], "No dataset is named"),
        (["import", ".", "--name", "a/b"], "cannot name a dataset"),
        (["import", ".", "--name", "phantom"], "generated dataset"),
        (["class-map", "benchmark"], "Did you mean 'benchmark18'"),
    ],
)
def test_mistakes_end_with_status_2(root, load, surg_data, arguments, message):
    frames_csv(root)
    load(root, name="own")
    status, out, err = surg_data(*arguments)
    assert (status, out) == (2, "")
    assert message in err


def test_import_decodes_on_every_core_at_once_and_reports_progress(root, monkeypatch):
    def read_together(*arguments):
        together.wait(timeout=20)
        return read_image(*arguments)

    frames_csv(root)
    together, read_image, reports = threading.Barrier(4), decoding.read_image, []
    monkeypatch.setattr(decoding, "usable_cores", lambda: 4)
    monkeypatch.setattr(decoding, "read_image", read_together)
    import_dataset([root], "own", report=lambda *state: reports.append(state))
    assert reports[-1] == ("Checking frames", 4, 4)
