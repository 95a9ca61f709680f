"""Draws a dataset's previews: a chart of class frequencies, and a contact sheet with overlays.

They are drawn with Pillow, since importing matplotlib would slow `surg data show` noticeably.
"""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from importlib.util import find_spec
from itertools import chain, zip_longest
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from surg.cores import usable_cores
from surg.data.store.dataset import IGNORE, SPLITS, UNUSED, Dataset
from surg.data.store.frames import resize_mask
from surg.data.store.overlay import PALETTE, overlay
from surg.data.store.summary import summarise
from surg.errors import UserError

TILE_WIDTH, TILE_HEIGHT = 320, 200
COLUMNS = 4
MAX_TILES = 24
LINE_HEIGHT = 22
MARGIN = 12
LABEL_WIDTH = 220
BAR_WIDTH = 560
SPLIT_COLOURS = dict(zip(SPLITS, ("#0072b2", "#e69f00", "#009e73"), strict=True))


@cache
def _font() -> ImageFont.FreeTypeFont:
    """Load matplotlib's DejaVu font, since Pillow's own has no accents."""
    spec = find_spec("matplotlib")
    assert spec and spec.origin
    return ImageFont.truetype(Path(spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf", 13)


def _draw_text(draw: ImageDraw.ImageDraw, x: float, y: int, text: str, width: int = 1000) -> None:
    """Draw one line of text, shortened in the middle to fit the width."""
    shown = text[:width]
    end_length = min(len(text), width // 3) // 2  # characters to keep at each end
    while _font().getlength(shown) > width and end_length:
        shown = f"{text[:end_length]}…{text[-end_length:]}"
        end_length -= 1
    draw.text((x, y + LINE_HEIGHT // 2), shown, "black", _font(), anchor="lm")


def _draw_legend_entry(
    draw: ImageDraw.ImageDraw, x: int, y: int, colour: str, text: str, width: int
) -> None:
    draw.rectangle((x, y + 4, x + 13, y + 17), colour)
    _draw_text(draw, x + 20, y, text, width - 28)


def long_tail_chart(dataset: Dataset, fold: int | None = None) -> Image.Image:
    """Draw a bar chart of the frames per class and split, commonest class first."""
    counts = summarise(dataset, fold)["class_frames_by_split"]
    totals = {name: sum(counts[split][name] for split in SPLITS) for name in dataset.classes[1:]}
    height = LINE_HEIGHT * (len(totals) + 1) + 3 * MARGIN
    chart = Image.new("RGB", (LABEL_WIDTH + BAR_WIDTH + 80, height), "white")
    draw = ImageDraw.Draw(chart)
    _draw_text(draw, MARGIN, MARGIN, "Frames that show each class")
    for position, (split, colour) in enumerate(SPLIT_COLOURS.items()):
        _draw_legend_entry(draw, LABEL_WIDTH + 80 * position, MARGIN, colour, split, 80)
    pixels_per_frame = BAR_WIDTH / max([1, *totals.values()])
    for line, name in enumerate(sorted(totals, key=lambda name: -totals[name]), start=1):
        x = float(LABEL_WIDTH)
        y = 2 * MARGIN + LINE_HEIGHT * line
        _draw_text(draw, MARGIN, y, name, LABEL_WIDTH - 2 * MARGIN)
        for split, colour in SPLIT_COLOURS.items():
            width = pixels_per_frame * counts[split][name]
            if width:
                draw.rectangle((x, y + 3, x + width, y + LINE_HEIGHT - 3), colour)
            x += width
        _draw_text(draw, x + 6, y, f"{totals[name]:,}")
    return chart


def _pick_example_rows(dataset: Dataset, fold: int | None) -> list[int]:
    """Pick random frames for each class in turn, rarest first, and fill up with any others."""
    is_used = np.array(dataset.splits(fold)) != UNUSED  # (frames,)
    areas = dataset.class_pixels()[:, 1:] * is_used[:, None]  # (frames, classes)
    rarest_first = np.argsort((areas > 0).sum(axis=0), kind="stable")
    rng = np.random.default_rng(0)
    rows_per_class = []
    for class_areas in areas.T[rarest_first]:
        if class_areas.any():
            # Only the larger half, so that a few pixels never represent a class.
            large = np.flatnonzero(class_areas >= np.median(class_areas[class_areas > 0]))
            rows_per_class.append(rng.permutation(large)[:MAX_TILES].tolist())
    interleaved = [row for row in chain(*zip_longest(*rows_per_class)) if row is not None]
    others = rng.permutation(len(dataset))[:MAX_TILES].tolist()
    unique_rows = list(dict.fromkeys(interleaved + others))
    return sorted(unique_rows[:MAX_TILES])


def _draw_tile(dataset: Dataset, row: int) -> tuple[Image.Image, set[int]]:
    """Return a frame's small overlay, and the mask values in it."""
    image = ImageOps.contain(dataset.image(row), (TILE_WIDTH, TILE_HEIGHT), Image.Resampling.BOX)
    labels = resize_mask(dataset.mask(row), (image.height, image.width))
    tile = Image.fromarray(overlay(np.asarray(image), labels))
    return tile, set(np.unique(labels).tolist())


def contact_sheet(dataset: Dataset, fold: int | None = None) -> Image.Image:
    """Draw a grid of example frames with overlays, below a legend of their classes."""
    rows = _pick_example_rows(dataset, fold)
    with ThreadPoolExecutor(min(COLUMNS, usable_cores())) as pool:
        tiles, ids_per_tile = zip(*pool.map(partial(_draw_tile, dataset), rows), strict=True)
    class_ids = sorted(set().union(*ids_per_tile) - {0})

    cell_width = TILE_WIDTH + MARGIN
    cell_height = max(tile.height for tile in tiles) + LINE_HEIGHT + MARGIN // 2
    legend_height = 2 * MARGIN + LINE_HEIGHT * math.ceil(len(class_ids) / COLUMNS)
    grid_height = cell_height * math.ceil(len(rows) / COLUMNS)
    page = Image.new("RGB", (MARGIN + COLUMNS * cell_width, legend_height + grid_height), "white")
    draw = ImageDraw.Draw(page)

    for position, class_id in enumerate(class_ids):
        line, column = divmod(position, COLUMNS)
        x, y = MARGIN + column * cell_width, MARGIN + line * LINE_HEIGHT
        name = "ignored" if class_id == IGNORE else dataset.classes[class_id]
        colour = f"#{PALETTE[class_id].tobytes().hex()}"
        _draw_legend_entry(draw, x, y, colour, name, TILE_WIDTH)

    splits = dataset.splits(fold)
    # Names can repeat between sources: both EndoVis years have a seq1/frame000.
    show_source = len(dataset.index["source"].unique()) > 1
    for position, (row, tile) in enumerate(zip(rows, tiles, strict=True)):
        line, column = divmod(position, COLUMNS)
        x, y = MARGIN + column * cell_width, legend_height + line * cell_height
        page.paste(tile, (x, y))
        name = dataset.index["name"][row].as_py()
        if show_source:
            name = f"{dataset.index['source'][row].as_py()}, {name}"
        _draw_text(draw, x, y + tile.height, f"{splits[row]}: {name}", TILE_WIDTH)
    return page


def write_previews(dataset: Dataset, folder: Path, fold: int | None = None) -> dict[str, Path]:
    """Save both previews in the folder, and return their paths by name."""
    suffix = "" if fold is None else f"_fold{fold}"
    paths = {}
    for name, draw in (("long_tail", long_tail_chart), ("contact_sheet", contact_sheet)):
        paths[name] = folder / f"{name}{suffix}.png"
        image = draw(dataset, fold)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            image.save(paths[name], compress_level=1)
        except OSError as error:
            raise UserError(
                f"Cannot write {paths[name]}: {error.strerror}. Name another folder with --out."
            ) from error
    return paths
