"""A dataset in pictures: its long tail, and a contact sheet with overlays.

Drawn with Pillow, since importing matplotlib would take much of the time that `show` may.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.util import find_spec
from itertools import chain, zip_longest
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from surg.data.store.dataset import IGNORE, SPLITS, UNUSED, Dataset
from surg.data.store.frames import resize_mask
from surg.data.store.overlay import PALETTE, overlay
from surg.data.store.summary import summarise
from surg.errors import UserError

TILE, COLUMNS, MOST_TILES = (320, 200), 4, 24
LINE, MARGIN = 22, 12
LABEL_WIDTH, BAR_WIDTH = 220, 560
SPLIT_COLOURS = dict(zip(SPLITS, ("#0072b2", "#e69f00", "#009e73"), strict=True))


@cache
def _font() -> ImageFont.FreeTypeFont:
    """matplotlib's DejaVu, since Pillow's own font has no accents."""
    spec = find_spec("matplotlib")
    assert spec and spec.origin
    return ImageFont.truetype(Path(spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf", 13)


def _write(draw: ImageDraw.ImageDraw, x: float, y: int, text: str, room: int = 1000) -> None:
    """One line of text, shortened in the middle to fit."""
    keep, shown = min(len(text), room // 3) // 2, text[:room]
    while _font().getlength(shown) > room and keep:
        shown, keep = f"{text[:keep]}…{text[-keep:]}", keep - 1
    draw.text((x, y + LINE // 2), shown, "black", _font(), anchor="lm")


def _key(draw: ImageDraw.ImageDraw, x: int, y: int, colour: str, text: str, room: int) -> None:
    draw.rectangle((x, y + 4, x + 13, y + 17), colour)
    _write(draw, x + 20, y, text, room - 28)


def long_tail_chart(dataset: Dataset, fold: int | None = None) -> Image.Image:
    """Frames per class and split, commonest class first."""
    by_split = summarise(dataset, fold)["class_frames_by_split"]
    totals = {name: sum(each[name] for each in by_split.values()) for name in dataset.classes[1:]}
    size = (LABEL_WIDTH + BAR_WIDTH + 80, LINE * (len(totals) + 1) + 3 * MARGIN)
    draw = ImageDraw.Draw(chart := Image.new("RGB", size, "white"))
    _write(draw, MARGIN, MARGIN, "Frames that show each class")
    for place, (split, colour) in enumerate(SPLIT_COLOURS.items()):
        _key(draw, LABEL_WIDTH + 80 * place, MARGIN, colour, split, 80)
    scale = BAR_WIDTH / max([1, *totals.values()])
    for place, name in enumerate(sorted(totals, key=lambda name: -totals[name])):
        x, y = float(LABEL_WIDTH), 2 * MARGIN + LINE * (place + 1)
        _write(draw, MARGIN, y, name, LABEL_WIDTH - 2 * MARGIN)
        for split, colour in SPLIT_COLOURS.items():
            if width := scale * by_split[split][name]:
                draw.rectangle((x, y + 3, x + width, y + LINE - 3), colour)
            x += width
        _write(draw, x + 6, y, f"{totals[name]:,}")
    return chart


def telling_rows(dataset: Dataset, fold: int | None = None) -> list[int]:
    """Frames for each class in turn, rarest first, spread over the dataset."""
    pixels = dataset.class_pixels()[:, 1:] * (np.array(dataset.splits(fold)) != UNUSED)[:, None]
    rng, candidates = np.random.default_rng(0), []
    for column in pixels.T[np.argsort((pixels > 0).sum(axis=0), kind="stable")]:
        if column.any():  # the larger half, so that no speck stands for a class
            large = np.flatnonzero(column >= np.median(column[column > 0]))
            candidates.append(rng.permutation(large)[:MOST_TILES].tolist())
    in_turn = (row for row in chain(*zip_longest(*candidates)) if row is not None)
    others = rng.permutation(len(dataset))[:MOST_TILES].tolist()
    return sorted(list(dict.fromkeys(chain(in_turn, others)))[:MOST_TILES])


def _tile(dataset: Dataset, row: int) -> tuple[Image.Image, set[int]]:
    image = ImageOps.contain(dataset.image(row), TILE, Image.Resampling.BOX)
    labels = resize_mask(dataset.mask(row), (image.height, image.width))
    return Image.fromarray(overlay(np.asarray(image), labels)), set(np.unique(labels).tolist())


def contact_sheet(dataset: Dataset, fold: int | None = None) -> Image.Image:
    rows, splits = telling_rows(dataset, fold), dataset.splits(fold)
    with ThreadPoolExecutor(COLUMNS) as pool:
        tiles, labels = zip(*pool.map(lambda row: _tile(dataset, row), rows), strict=True)
    merged = len(dataset.index["source"].unique()) > 1  # both EndoVis years have a seq1/frame000
    shown = sorted(set().union(*labels) - {0})
    cell = (TILE[0] + MARGIN, max(tile.height for tile in tiles) + LINE + MARGIN // 2)
    top = 2 * MARGIN + LINE * -(-len(shown) // COLUMNS)
    size = (MARGIN + COLUMNS * cell[0], top + cell[1] * -(-len(rows) // COLUMNS))
    draw = ImageDraw.Draw(page := Image.new("RGB", size, "white"))
    for place, number in enumerate(shown):
        x, y = MARGIN + place % COLUMNS * cell[0], MARGIN + place // COLUMNS * LINE
        name = "ignored" if number == IGNORE else dataset.classes[number]
        _key(draw, x, y, f"#{PALETTE[number].tobytes().hex()}", name, TILE[0])
    for place, (row, tile) in enumerate(zip(rows, tiles, strict=True)):
        x, y = MARGIN + place % COLUMNS * cell[0], top + place // COLUMNS * cell[1]
        page.paste(tile, (x, y))
        source, name = (dataset.index[key][row].as_py() for key in ("source", "name"))
        caption = f"{splits[row]}: {source}, {name}" if merged else f"{splits[row]}: {name}"
        _write(draw, x, y + tile.height, caption, TILE[0])
    return page


def write_previews(dataset: Dataset, folder: Path, fold: int | None = None) -> dict[str, Path]:
    paths = {}
    for name, draw in (("long_tail", long_tail_chart), ("contact_sheet", contact_sheet)):
        paths[name] = folder / f"{name}{'' if fold is None else f'_fold{fold}'}.png"
        picture = draw(dataset, fold)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            picture.save(paths[name], compress_level=1)
        except OSError as error:
            raise UserError(
                f"Cannot write {paths[name]}: {error.strerror}. Name another folder with --out."
            ) from error
    return paths
