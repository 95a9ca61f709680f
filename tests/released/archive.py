"""The stored home of release e274b21, and what that release answered. See `make_home.py`."""

import hashlib
import json
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image

from tests.support import surg_json

FOLDER = Path(__file__).parent
FRAME = FOLDER / "frame.png"
ANSWERS = json.loads((FOLDER / "answers.json").read_text())
# Other CPUs round differently, which can flip a few border pixels.
MOST_CHANGED_PIXELS = 8


def unpack_home(home):
    with tarfile.open(FOLDER / "home.tar.xz") as archive:
        archive.extractall(home.parent / "unpacked", filter="data")
    return (home.parent / "unpacked" / "home").rename(home)


def snapshot(home):
    """Return every path in the home, with a digest of each file."""
    return {
        path.relative_to(home): path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest()
        for path in home.rglob("*")
    }


def assert_same_labels(labels, recorded_rows):
    recorded = np.array([[int(digit) for digit in row] for row in recorded_rows])
    assert np.count_nonzero(recorded) > 10 * MOST_CHANGED_PIXELS
    assert np.shape(labels) == recorded.shape
    assert np.count_nonzero(labels != recorded) <= MOST_CHANGED_PIXELS


def read_frame():
    with Image.open(FRAME) as image:
        return np.asarray(image)


def continue_sweep(name, trials, **environment):
    """Run the command that began the sweep, with another number of trials."""
    return surg_json(*ANSWERS["commands"][name], "--trials", trials, **environment)
