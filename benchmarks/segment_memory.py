"""Measures the peak memory of `surg run segment` on generated datasets of growing size.

    python -m benchmarks.segment_memory 3000 30000

DINOv2 would take hours on so many frames, so a stand-in gives maps of its shape. The frames have
half the default height and width. 30,000 of them need 17 GB of disk.
"""

import argparse
import io
import os
import resource
import tempfile

import numpy as np
from PIL import Image

from benchmarks.measure import measure
from surg.data.store.catalog import LabelledFrame, write_dataset

FRAMES_PER_VIDEO = 100
SETTINGS = ("data.size=[168,294]", "model.backbone=benchmarks/patch_encoder.py:PatchEncoder")


def png(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "png")
    return buffer.getvalue()


def generated_frames(count):
    """Yield small frames of noise, each with a bright bar. Every tenth video is for validation."""
    rng = np.random.default_rng(0)
    for number in range(count):
        video = number // FRAMES_PER_VIDEO
        mask = np.zeros((32, 56), np.uint8)
        mask[:, rng.integers(48) :][:, :8] = 1
        image = rng.integers(128, size=(32, 56, 3), dtype=np.uint8) + 127 * mask[..., None]
        yield LabelledFrame(
            name=str(number),
            video=str(video),
            source="generated",
            split="train" if video % 10 else "val",
            image=png(image),
            mask=png(mask),
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", type=int, nargs="+")
    for count in sorted(parser.parse_args().counts):
        with tempfile.TemporaryDirectory() as home:
            os.environ["SURG_HOME"] = home
            write_dataset("bars", ["background", "bar"], generated_frames(count))
            options = [f"--set={setting}" for setting in SETTINGS]
            run = measure("surg", "run", "segment", "--data", "bars", *options)
        peak_kb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss  # with mapped files
        print(f"{count} frames: {peak_kb / 1e6:.1f} GB, {run.seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
