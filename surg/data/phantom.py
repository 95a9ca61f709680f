"""Generates the phantom: synthetic videos that look endoscopic, for demos and tests.

All instruments share one grey shaft and differ in jaws and collar, so they are easy to confuse.
Later classes are rarer. Scores on the phantom say nothing about real surgery.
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


def _symmetric_jaws(upper: Outline) -> list[Outline]:
    return [upper, [(x, -y) for x, y in upper]]


@dataclass(frozen=True)
class PhantomInstrument:
    name: str
    frequency: float  # relative to the others
    collar: tuple[int, int, int]  # its colour
    jaws: list[Outline]


INSTRUMENTS = [
    PhantomInstrument(
        "grasper", 10, (150, 150, 160), _symmetric_jaws([(0, 0), (0, 0.5), (1.9, 0.9), (2, 0.5)])
    ),
    PhantomInstrument(
        "hook",
        7,
        (225, 222, 205),
        [[(0, 0.3), (1.7, 0.2), (1.7, -0.9), (1.35, -0.9), (1.35, -0.15), (0, -0.3)]],
    ),
    PhantomInstrument(
        "scissors", 4.5, (190, 160, 70), _symmetric_jaws([(0, -0.2), (0, 0.5), (2.2, 0.6)])
    ),
    PhantomInstrument(
        "bipolar",
        2.5,
        (70, 105, 185),
        _symmetric_jaws([(0, 0.1), (0, 0.5), (1.6, 0.55), (1.6, 0.2)]),
    ),
    PhantomInstrument(
        "clipper",
        1.5,
        (70, 150, 120),
        _symmetric_jaws([(0, 0.1), (0, 0.5), (0.9, 0.9), (1.6, 0.5), (0.9, 0.5)]),
    ),
    PhantomInstrument(
        "irrigator", 1, (135, 95, 180), [[(0, 0.4), (1.4, 0.4), (1.4, -0.4), (0, -0.4)]]
    ),
]
CLASSES = ["background", *(instrument.name for instrument in INSTRUMENTS)]


PHANTOM_WARNING = (
    "The phantom's frames are generated, so its scores say nothing about real surgery."
)


def is_phantom(dataset: Dataset) -> bool:
    """Return whether all frames are the phantom's, also in a dataset joined for teaching."""
    sources = dataset.index["source"].to_pylist()  # joining adds text around the source's name
    videos = zip(sources, dataset.index["video"].to_pylist(), strict=True)
    return all(NAME in source and video.startswith(SPLITS) for source, video in videos)


def default_preset(data: str) -> str | None:
    """Return the preset for the dataset with this name, or None for the recipe's default."""
    return "demo" if data == NAME else None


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
    """Generate and store a phantom. `videos` gives the number of videos in each split."""
    frames = (
        frame
        for split_number, (split, count) in enumerate(videos.items())
        for number in range(count)
        for frame in _generate_video(
            split, number, np.random.default_rng([seed, split_number, number])
        )
    )
    return write_dataset(name, CLASSES, frames, default_task="4-1")


def _generate_video(split: str, number: int, rng: np.random.Generator) -> Iterator[LabelledFrame]:
    video = f"{split}{number:02}"
    tissue = _draw_tissue(rng)
    frequencies = np.array([instrument.frequency for instrument in INSTRUMENTS])
    # The angles from which the left and right instruments enter the view.
    ports = rng.uniform(-0.5, 0.5, 2) + np.array([np.pi * 0.85, np.pi * 0.15])
    light = rng.uniform(0.85, 1.15) * rng.uniform(0.95, 1.05, 3)  # a gain per colour channel
    for time in range(FRAMES_PER_VIDEO):
        if time % 3 == 0:  # the surgeon changes instruments
            kinds = rng.choice(len(INSTRUMENTS), 2, p=frequencies / frequencies.sum())
            if time == 0:  # so that every split of six videos has every class
                kinds[0] = number % len(INSTRUMENTS)
            visible_count = rng.integers(1, 3)
        left, top = time * 8, time * 4  # the camera drifts
        image = tissue.crop((left, top, left + WIDTH * DRAWING_SCALE, top + HEIGHT * DRAWING_SCALE))
        mask = Image.new("L", image.size)
        angles = np.roll(ports, time // 3)  # so that a single instrument changes sides
        for slot in range(visible_count):
            _draw_instrument(image, mask, int(kinds[slot]), angles[slot], rng)
        yield LabelledFrame(
            name=f"{video}_{time:02}",
            video=video,
            source=NAME,
            split=split,
            image=encode(_simulate_camera(image, light, rng), "JPEG", quality=90),
            mask=encode(mask.resize((WIDTH, HEIGHT), Image.Resampling.NEAREST), "PNG"),
        )


def _draw_tissue(rng: np.random.Generator) -> Image.Image:
    size = (WIDTH * DRAWING_SCALE + 96, HEIGHT * DRAWING_SCALE + 48)

    def smooth_noise(cells: int) -> np.ndarray:
        """Return (H, W, 1) noise that is finer with more cells."""
        coarse = Image.fromarray(rng.normal(size=(cells, 2 * cells)).astype(np.float32))
        return np.asarray(coarse.resize(size, Image.Resampling.BICUBIC))[..., None]

    organ = np.array([160, 62, 58]) + rng.normal(0, 10, 3) + smooth_noise(3) * [25, 18, 14]
    fat = (smooth_noise(3) + 0.3 * smooth_noise(14) - 0.7).clip(0, 0.3) / 0.3
    vessels = np.exp(-((smooth_noise(5) + 0.2 * smooth_noise(16)) ** 2) / 0.003)
    glints = (smooth_noise(40) - 2.5).clip(0, 0.4) * 400
    colour = (organ * (1 - fat) + fat * [205, 160, 85]) * (1 - vessels * [0.15, 0.45, 0.4])
    textured = colour + smooth_noise(30) * 6 + glints  # (H, W, 3)
    return Image.fromarray(textured.clip(0, 255).astype(np.uint8))


def _draw_instrument(
    image: Image.Image, mask: Image.Image, kind: int, port: float, rng: np.random.Generator
) -> None:
    instrument = INSTRUMENTS[kind]
    angle = port + rng.normal(0, 0.15)
    outwards = np.array([np.cos(angle), np.sin(angle)])
    tip = np.array(image.size) * (0.5 + outwards * 0.14 + rng.normal(0, 0.06, 2))
    # The directions along and across the shaft, scaled to its width as a share of the height.
    axes = np.array([-outwards, [outwards[1], -outwards[0]]]) * rng.uniform(0.12, 0.17)

    def rectangle(start: float, stop: float, half_width: float) -> Outline:
        return [(start, half_width), (stop, half_width), (stop, -half_width), (start, -half_width)]

    # The collar's colour is faintly repeated along the shaft, as a brand's would be.
    shaft = 0.7 * np.full(3, rng.uniform(45, 75)) + 0.3 * np.array(instrument.collar)
    parts = [
        (rectangle(-20, 0, 0.5), shaft),
        (rectangle(-1.8, 0, 0.52), np.array(instrument.collar)),
    ]
    parts += [(rectangle(-20, 0, 0.06), shaft + 70)]  # a highlight
    parts += [(jaw, np.array([185, 188, 195])) for jaw in instrument.jaws]
    for outline, colour in parts:
        corners = [tuple(point) for point in tip + np.array(outline) @ axes * image.height]
        ImageDraw.Draw(image).polygon(corners, tuple(colour.astype(int)))
        ImageDraw.Draw(mask).polygon(corners, kind + 1)


def _simulate_camera(
    image: Image.Image, light: np.ndarray, rng: np.random.Generator
) -> Image.Image:
    """Reduce a drawing to its final size, and add blur, lighting, a vignette and noise."""
    pixels = np.asarray(image.reduce(DRAWING_SCALE).filter(ImageFilter.GaussianBlur(0.5)))
    y, x = np.ogrid[-1 : 1 : HEIGHT * 1j, -1 : 1 : WIDTH * 1j]
    vignette = 1.1 - 0.35 * (x**2 + y**2)
    lit = pixels * vignette[..., None] * light + rng.normal(0, 3, (HEIGHT, WIDTH, 1))
    return Image.fromarray(lit.clip(0, 255).astype(np.uint8))
