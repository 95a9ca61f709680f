"""The phantom: generated videos that look endoscopic, for demos and tests. Its scores are not real.

All instruments share one grey shaft and differ in jaws and collar, so they are easy to confuse.
Later classes are rarer.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from surg.data.readers.pictures import encode
from surg.data.store.catalog import LabelledFrame, dataset_names, open_dataset, write_dataset
from surg.data.store.dataset import SPLITS, Dataset

NAME = "phantom"
WIDTH, HEIGHT = 224, 128
DRAWING_SCALE = 2  # drawn larger and reduced, for smooth edges
VIDEOS = {"train": 24, "val": 8, "test": 8}
FRAMES_PER_VIDEO = 12

Outline = list[tuple[float, float]]  # in shaft widths: x along the shaft, 0 where the jaws begin


def _both_jaws(upper: Outline) -> list[Outline]:
    return [upper, [(x, -y) for x, y in upper]]


@dataclass(frozen=True)
class Instrument:
    name: str
    frequency: float
    collar: tuple[int, int, int]
    jaws: list[Outline]


INSTRUMENTS = [
    Instrument(
        "grasper", 10, (150, 150, 160), _both_jaws([(0, 0), (0, 0.5), (1.9, 0.9), (2, 0.5)])
    ),
    Instrument(
        "hook",
        7,
        (225, 222, 205),
        [[(0, 0.3), (1.7, 0.2), (1.7, -0.9), (1.35, -0.9), (1.35, -0.15), (0, -0.3)]],
    ),
    Instrument("scissors", 4.5, (190, 160, 70), _both_jaws([(0, -0.2), (0, 0.5), (2.2, 0.6)])),
    Instrument(
        "bipolar", 2.5, (70, 105, 185), _both_jaws([(0, 0.1), (0, 0.5), (1.6, 0.55), (1.6, 0.2)])
    ),
    Instrument(
        "clipper",
        1.5,
        (70, 150, 120),
        _both_jaws([(0, 0.1), (0, 0.5), (0.9, 0.9), (1.6, 0.5), (0.9, 0.5)]),
    ),
    Instrument("irrigator", 1, (135, 95, 180), [[(0, 0.4), (1.4, 0.4), (1.4, -0.4), (0, -0.4)]]),
]
CLASSES = ["background", *(instrument.name for instrument in INSTRUMENTS)]


PHANTOM_REMARK = "The phantom's frames are generated, so its scores say nothing about real surgery."


def is_phantom(dataset: Dataset) -> bool:
    videos = zip(*(dataset.index[key].to_pylist() for key in ("source", "video")), strict=True)
    # A dataset that was joined from it keeps these names, within longer ones.
    return all(NAME in source and video.startswith(SPLITS) for source, video in videos)


def default_preset(data: str) -> str:
    return "demo" if data == NAME else "small"


def find_dataset(name: str) -> Dataset:
    """Open a dataset by name; the phantom is generated when first asked for."""
    if name == NAME and name not in dataset_names():
        return make_phantom()
    return open_dataset(name)


def first_test_frame() -> Image.Image:
    """Return a frame of the phantom that no model was trained on."""
    dataset = find_dataset(NAME)
    return dataset.image(dataset.splits().index("test"))


def make_phantom(name: str = NAME, videos: dict[str, int] = VIDEOS, seed: int = 0) -> Dataset:
    frames = (
        frame
        for split_number, (split, count) in enumerate(videos.items())
        for number in range(count)
        for frame in _video(split, number, np.random.default_rng([seed, split_number, number]))
    )
    return write_dataset(name, CLASSES, frames, default_task="4-1")


def _video(split: str, number: int, rng: np.random.Generator) -> Iterator[LabelledFrame]:
    tissue, video = _tissue(rng), f"{split}{number:02}"
    frequencies = np.array([instrument.frequency for instrument in INSTRUMENTS])
    ports = rng.uniform(-0.5, 0.5, 2) + np.array([np.pi * 0.85, np.pi * 0.15])
    light = rng.uniform(0.85, 1.15) * rng.uniform(0.95, 1.05, 3)
    for time in range(FRAMES_PER_VIDEO):
        if time % 3 == 0:  # the surgeon changes instruments
            kinds = rng.choice(len(INSTRUMENTS), 2, p=frequencies / frequencies.sum())
            if time == 0:  # so that every split of six videos has every class
                kinds[0] = number % len(INSTRUMENTS)
            in_view = rng.integers(1, 3)
        left, top = time * 8, time * 4  # the camera drifts
        image = tissue.crop((left, top, left + WIDTH * DRAWING_SCALE, top + HEIGHT * DRAWING_SCALE))
        mask = Image.new("L", image.size)
        for kind, port in list(zip(kinds, np.roll(ports, time // 3), strict=True))[:in_view]:
            _draw_instrument(image, mask, int(kind), port, rng)
        yield LabelledFrame(
            name=f"{video}_{time:02}",
            video=video,
            source=NAME,
            split=split,
            image=encode(_through_the_lens(image, light, rng), "JPEG", quality=90),
            mask=encode(mask.resize((WIDTH, HEIGHT), Image.Resampling.NEAREST), "PNG"),
        )


def _tissue(rng: np.random.Generator) -> Image.Image:
    size = (WIDTH * DRAWING_SCALE + 96, HEIGHT * DRAWING_SCALE + 48)

    def clouds(cells: int) -> np.ndarray:
        coarse = Image.fromarray(rng.normal(size=(cells, 2 * cells)).astype(np.float32))
        return np.asarray(coarse.resize(size, Image.Resampling.BICUBIC))[..., None]

    organ = np.array([160, 62, 58]) + rng.normal(0, 10, 3) + clouds(3) * [25, 18, 14]
    fat = (clouds(3) + 0.3 * clouds(14) - 0.7).clip(0, 0.3) / 0.3
    vessels = np.exp(-((clouds(5) + 0.2 * clouds(16)) ** 2) / 0.003)
    glints = (clouds(40) - 2.5).clip(0, 0.4) * 400
    colour = (organ * (1 - fat) + fat * [205, 160, 85]) * (1 - vessels * [0.15, 0.45, 0.4])
    return Image.fromarray((colour + clouds(30) * 6 + glints).clip(0, 255).astype(np.uint8))


def _draw_instrument(
    image: Image.Image, mask: Image.Image, kind: int, port: float, rng: np.random.Generator
) -> None:
    instrument, angle = INSTRUMENTS[kind], port + rng.normal(0, 0.15)
    outwards = np.array([np.cos(angle), np.sin(angle)])
    tip = np.array(image.size) * (0.5 + outwards * 0.14 + rng.normal(0, 0.06, 2))
    axes = np.array([-outwards, [outwards[1], -outwards[0]]]) * rng.uniform(0.12, 0.17)

    def band(start: float, stop: float, half_width: float) -> Outline:
        return [(start, half_width), (stop, half_width), (stop, -half_width), (start, -half_width)]

    # The collar's colour is faintly repeated along the shaft, as a brand's would be.
    shaft = 0.7 * np.full(3, rng.uniform(45, 75)) + 0.3 * np.array(instrument.collar)
    parts = [(band(-20, 0, 0.5), shaft), (band(-1.8, 0, 0.52), np.array(instrument.collar))]
    parts += [(band(-20, 0, 0.06), shaft + 70)]
    parts += [(jaw, np.array([185, 188, 195])) for jaw in instrument.jaws]
    for outline, colour in parts:
        corners = [tuple(point) for point in tip + np.array(outline) @ axes * image.height]
        ImageDraw.Draw(image).polygon(corners, tuple(colour.astype(int)))
        ImageDraw.Draw(mask).polygon(corners, kind + 1)


def _through_the_lens(
    image: Image.Image, light: np.ndarray, rng: np.random.Generator
) -> Image.Image:
    pixels = np.asarray(image.reduce(DRAWING_SCALE).filter(ImageFilter.GaussianBlur(0.5)))
    y, x = np.ogrid[-1 : 1 : HEIGHT * 1j, -1 : 1 : WIDTH * 1j]
    vignette = 1.1 - 0.35 * (x**2 + y**2)
    lit = pixels * vignette[..., None] * light + rng.normal(0, 3, (HEIGHT, WIDTH, 1))
    return Image.fromarray(lit.clip(0, 255).astype(np.uint8))
