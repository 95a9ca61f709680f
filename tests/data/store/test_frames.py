"""Tests that reading decoded frames holds a bounded part of their file in memory."""

import numpy as np
import psutil

from surg.data.store import frames as frames_module
from surg.data.store.frames import Frames, decode_dataset
from tests.continual.toys import store_toy, toy_pixels


def resident_bytes(path):
    return sum(mapped.rss for mapped in psutil.Process().memory_maps() if mapped.path == str(path))


def test_a_large_file_does_not_stay_in_memory(tmp_path, monkeypatch):
    path = tmp_path / "frames.arrow"
    decode_dataset(store_toy("toy", *toy_pixels()), (512, 512), None, path)
    frames = Frames(path)
    rows = np.arange(len(frames.split))
    images = frames.images(rows)
    assert resident_bytes(path) >= images.nbytes

    monkeypatch.setattr(frames_module, "MAX_RESIDENT_BYTES", 2**20)
    assert np.array_equal(frames.images(rows), images)
    assert resident_bytes(path) < 2**20
    assert np.array_equal(frames.images(rows), images)
