"""Measures `surg predict` on a video: its speed against a plain loop, and its peak memory.

    python -m benchmarks.video_speed speed MODEL_FOLDER FRAMES_FOLDER --frames 200
    python -m benchmarks.video_speed memory MODEL_FOLDER FRAMES_FOLDER --frames 1000 10000

MODEL_FOLDER is a class-incremental model from `surg models save`. The video pans slowly over the
pictures in FRAMES_FOLDER.

The plain loop does one frame at a time with PyAV, Pillow and PyTorch, on all of torch's threads.
It has the same network, layout and precision, and the same encoder settings, and writes the same
label maps, overlay video and table; the files are compared. The careful loop is the plain one
without its two slowest steps: `argmax` over channels, and a new colour converter per frame.
No timing includes loading the model.
"""

import argparse
import csv
import json
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from subprocess import PIPE

import av
import numpy as np
import psutil
import torch
from av.video.reformatter import VideoReformatter
from PIL import Image

from surg.data.store.overlay import PALETTE
from surg.inference.bundle import open_bundle
from surg.inference.drawing import OverlayRenderer
from surg.inference.inputs import plan_prediction
from surg.inference.predict import run_prediction
from surg.inference.writing import ENCODER_OPTIONS, MIN_SEEN_AREA
from surg.progress import ignore_progress
from surg.registry.versions import BUNDLE_PATH

FRAMES_PER_PICTURE = 10


def make_video(folder: Path, path: Path, count: int, size: tuple[int, int] | None) -> Path:
    """Write a video of `count` frames that pans over the folder's pictures."""
    pictures = sorted(folder.iterdir())
    width, height = size or Image.open(pictures[0]).size
    with av.open(path, "w") as container:
        video = container.add_stream("libx264", 25, {"preset": "superfast"})
        video.codec_context.width = width
        video.codec_context.height = height
        for number in range(count):
            shift = number % FRAMES_PER_PICTURE
            if shift == 0:
                picture = Image.open(pictures[7 * number // FRAMES_PER_PICTURE % len(pictures)])
                wide = np.asarray(picture.resize((width + FRAMES_PER_PICTURE, height)))
            image = np.ascontiguousarray(wide[:, shift : shift + width])
            container.mux(video.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        container.mux(video.encode(None))
    return path


@torch.no_grad()
def predict_in_a_loop(segmenter, source: Path, out: Path, careful: bool) -> None:
    """Segment a video one frame at a time, and write the same files as `surg predict`."""
    names = {label: segmenter.classes[label] for label in sorted(segmenter.class_ids) if label}
    class_ids = np.array(segmenter.class_ids, np.uint8)
    renderer = OverlayRenderer(names, PALETTE)
    for folder in ("labels/video", "overlays", "tables"):
        (out / folder).mkdir(parents=True, exist_ok=True)
    converter = VideoReformatter()
    with (
        av.open(source) as reader,
        av.open(out / "overlays/video.mp4", "w") as writer,
        (out / "tables/video.csv").open("w", newline="") as file,
    ):
        video = writer.add_stream("libx264", 25, ENCODER_OPTIONS)
        table = csv.writer(file)
        table.writerow(["file", "frame", "seconds", "instruments", *names.values()])
        for number, frame in enumerate(reader.decode(video=0)):
            rgb = converter.reformat(frame, format="rgb24") if careful else frame
            image = rgb.to_ndarray(format="rgb24")
            small = Image.fromarray(image).resize(segmenter.size[::-1], Image.Resampling.BILINEAR)
            batch = torch.from_numpy(np.array(small))[None].to(segmenter.device)
            coarse = segmenter.model(batch).coarse_logits.contiguous()
            logits = torch.nn.functional.interpolate(coarse, image.shape[:2], mode="bilinear")
            upsampled_argmax = logits.max(1).indices if careful else logits.argmax(1)
            labels = class_ids[upsampled_argmax[0].cpu().numpy()]
            label_map = Image.fromarray(labels)
            label_map.putpalette(PALETTE.tobytes())
            label_map.save(out / f"labels/video/{number:06}.png", compress_level=1)
            picture = renderer.draw(image, labels)  # ours, which is faster than NumPy would be
            if len(picture) % 2:
                picture = np.concatenate([picture, picture[-1:]])
            if not number:
                video.codec_context.height, video.codec_context.width = picture.shape[:2]
            writer.mux(video.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
            areas = 100 * np.bincount(labels.ravel(), minlength=256)[list(names)] / labels.size
            named_areas = zip(names.values(), areas, strict=True)
            seen = [name for name, area in named_areas if area >= MIN_SEEN_AREA]
            cells = [source.name, number, f"{frame.time:.3f}", "; ".join(seen), *areas.round(3)]
            table.writerow(cells)
        writer.mux(video.encode(None))


def predict_with_surg(segmenter, source: Path, out: Path) -> None:
    run_prediction(segmenter, PALETTE, plan_prediction(source, out), None, ignore_progress)


def describe_differences(one: Path, other: Path) -> str:
    """Return a sentence on how the label maps, tables and overlays of two output folders differ."""
    unequal = pixels = 0
    label_paths = [sorted(folder.glob("labels/video/*.png")) for folder in (one, other)]
    for paths in zip(*label_paths, strict=True):
        labels, other_labels = (np.asarray(Image.open(path)) for path in paths)
        unequal += (labels != other_labels).sum()
        pixels += labels.size
    tables = [(folder / "tables/video.csv").read_text().splitlines()[1:] for folder in (one, other)]
    rows = sum(a.split(",")[:4] != b.split(",")[:4] for a, b in zip(*tables, strict=True))
    with av.open(one / "overlays/video.mp4") as a, av.open(other / "overlays/video.mp4") as b:
        frames = zip(a.decode(video=0), b.decode(video=0), strict=True)
        gaps = [np.abs(x.to_ndarray().astype(int) - y.to_ndarray()).mean() for x, y in frames]
    return (
        f"{unequal} of {pixels:,} labels and {rows} table rows differ; the overlay videos "
        f"differ by {np.mean(gaps):.1f} grey levels on average."
    )


def measure_speed(arguments: argparse.Namespace, scratch: Path) -> None:
    (count,) = arguments.frames or [200]
    video = make_video(arguments.pictures, scratch / "video.mp4", count, None)
    segmenter = open_bundle(arguments.model / BUNDLE_PATH)
    arms = {
        "plain loop": partial(predict_in_a_loop, careful=False),
        "careful loop": partial(predict_in_a_loop, careful=True),
        "surg predict": predict_with_surg,
    }
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in arms}
    for _ in range(arguments.repeats):  # in turns, so that all arms meet the same machine
        for name, arm in arms.items():
            wall = time.perf_counter()
            cpu = time.process_time()
            arm(segmenter, video, scratch / name)
            times[name].append((time.perf_counter() - wall, time.process_time() - cpu))
    print(
        f"Median of {arguments.repeats} runs of {count} frames, {torch.get_num_threads()} threads"
    )
    for name, runs in times.items():
        wall, cpu = (statistics.median(column) for column in zip(*runs, strict=True))
        rates = ", ".join(f"{count / seconds:.1f}" for seconds, _ in runs)
        cpu_ms = 1000 * cpu / count
        print(f"{name}: {count / wall:.1f} frames/s ({rates}), {cpu_ms:.1f} ms of CPU each")
    print(describe_differences(scratch / "plain loop", scratch / "surg predict"))


def measure_memory(arguments: argparse.Namespace, scratch: Path) -> None:
    """Print the peak memory of the whole command, on videos of small frames."""
    for count in arguments.frames or [1000, 10_000]:
        video = make_video(arguments.pictures, scratch / f"{count}.mp4", count, (224, 128))
        command = [Path(sys.executable).with_name("surg"), "predict", arguments.model, video]
        process = psutil.Popen([*command, "--out", scratch / "out", "--json"], stdout=PIPE)
        peak = 0
        while process.poll() is None:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.1)
        frames = json.load(process.stdout)["frames"]
        print(f"{frames:,} frames: peak resident memory {peak >> 20} MiB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "memory"])
    parser.add_argument("model", type=Path)
    parser.add_argument("pictures", type=Path)
    parser.add_argument("--frames", type=int, nargs="+")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        measure = measure_speed if arguments.what == "speed" else measure_memory
        measure(arguments, Path(scratch))


if __name__ == "__main__":
    main()
