"""The page's charts, as SVG whose words stay text."""

import io
import re
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any
from warnings import catch_warnings, filterwarnings

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter
from numpy.typing import NDArray

from surg.report.contents import Contents, TrialRow, TrialTable
from surg.report.wording import is_number

INK, MUTED, ACCENT, WINNER = "#1d2733", "#9aa7b5", "#1f6fb2", "#f2a413"
STYLE: dict[str, Any] = {
    "text.parse_math": False,
    "svg.fonttype": "none",  # the browser sets the text, in any script
    "svg.hashsalt": "surg",
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": MUTED,
    "axes.formatter.useoffset": False,
    "axes.labelcolor": INK,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "xtick.labelcolor": INK,
    "ytick.labelcolor": INK,
    "legend.frameon": False,
}
PUBLISHED_PAIRS = {
    ("fuse.top_k", "fuse.lambda"): "top-k × λ",
    ("rebalance.alpha", "rebalance.beta"): "α × β",
}
FEWEST_FOR_A_SURFACE = 4
SURFACE_CELLS = 60
MOST_SHAPES = 300  # more points than this are drawn as one picture, which keeps the page light
TIME_UNITS = (("hours", 3600), ("minutes", 60), ("seconds", 1))


def _svg[**P](draw: Callable[P, Figure]) -> Callable[P, str]:
    @wraps(draw)
    def drawn(*arguments: P.args, **options: P.kwargs) -> str:
        buffer = io.StringIO()
        # From the defaults, since a user's matplotlibrc could hand names to LaTeX.
        with style.context(["default", STYLE]), catch_warnings():
            filterwarnings("ignore", "Glyph .* missing")
            no_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
            draw(*arguments, **options).savefig(
                buffer, format="svg", dpi=160, transparent=True, metadata=no_metadata
            )
        text = buffer.getvalue()
        # Every chart numbers its groups alike, and ids must be unique in a page.
        return re.sub(r'<g id="[\w.]+"', "<g", text[text.index("<svg") :])

    return drawn


def _canvas(width: float, height: float) -> tuple[Figure, Axes]:
    figure = Figure((width, height), layout="constrained")
    return figure, figure.subplots()


def _dots(axes: Axes, points: NDArray[np.float64], **look: Any) -> Any:
    if crowded := len(points) > MOST_SHAPES:
        look["linewidths"] = 0.15 * bool(look["linewidths"])
    return axes.scatter(
        points[:, 0], points[:, 1], s=7 if crowded else 24, rasterized=crowded, **look
    )


def _mark(
    axes: Axes, trials: TrialTable, place: Callable[[TrialRow], Sequence[float] | None]
) -> None:
    """The published setting and the winner, where they have a place; and the legend."""
    for number, label, marker, size, colour in (
        (0, "published", "D", 45, "white"),
        (trials.winner, "winner", "*", 170, WINNER),
    ):
        if (row := trials.numbered(number)) and (point := place(row)):
            look = {"marker": marker, "color": colour, "edgecolors": INK, "linewidths": 0.9}
            axes.scatter(*point, s=size, label=label, zorder=5, clip_on=False, **look)  # type: ignore[arg-type,misc]
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1.01), ncols=5, borderaxespad=0)


def _edge_of_interest(trials: TrialTable, scores: NDArray[np.float64]) -> float:
    """The worst score that a scale shows. A few collapsed trials would otherwise take all of it."""
    low, high = np.quantile(trials.sign * scores, [0.3, 1])
    marked = [row for row in (trials.numbered(0), trials.numbered(trials.winner)) if row]
    edge = min(2 * low - high, *(trials.sign * row.metrics[trials.metric] for row in marked))
    worst = (trials.sign * scores).min()
    return float(trials.sign * (max(edge, worst) if edge < high else worst))


@_svg
def progress(trials: TrialTable) -> Figure:
    """Pruned and failed trials have no dot, but their time counts."""
    total = sum(row.seconds for row in trials.rows)
    unit, length = next((pair for pair in TIME_UNITS if total >= 3 * pair[1]), TIME_UNITS[-1])
    spent = np.cumsum([row.seconds / length for row in trials.rows])
    places = {
        row.number: (float(until), row.metrics[trials.metric])
        for row, until in zip(trials.rows, spent, strict=True)
        if row.state == "COMPLETE"
    }
    points = np.array(list(places.values()))
    figure, axes = _canvas(9.6, 3.3)
    edge = _edge_of_interest(trials, points[:, 1])
    far = trials.sign * points[:, 1] < trials.sign * edge
    _dots(axes, points[~far], color=MUTED, alpha=0.7, linewidths=0, label="trial")
    if far.any():
        points[far, 1], marker = edge, "v" if trials.sign > 0 else "^"
        _dots(axes, points[far], color=MUTED, marker=marker, linewidths=0, label="far worse")
    best = trials.sign * np.maximum.accumulate(trials.sign * points[:, 1])
    steps = [*points[:, 0], spent[-1]], [*best, best[-1]]
    axes.step(*steps, where="post", color=ACCENT, linewidth=1.8, label="best so far")
    if 0 in places:
        axes.axhline(places[0][1], color=INK, linewidth=0.7, linestyle=(0, (4, 4)))
    axes.set(xlabel=f"workers' time, in {unit}", ylabel=trials.metric)
    _mark(axes, trials, lambda row: places[row.number])
    return figure


@_svg
def pareto(trials: TrialTable, across: str, up: str) -> Figure:
    def place(row: TrialRow) -> tuple[float, float]:
        return row.metrics[across], row.metrics[up]

    figure, axes = _canvas(4.8, 3.9)
    everyone = np.array([place(row) for row in trials.ranked])
    _dots(axes, everyone, color=MUTED, alpha=0.7, linewidths=0)
    front = np.array(sorted(place(row) for row in trials.ranked if row.number in trials.front))
    line = "-" if len(trials.objectives) == 2 else ""  # more would not lie on a line here
    axes.plot(*front.T, f"o{line}", color=ACCENT, markersize=5, linewidth=1, label="front")
    axes.set(xlabel=across, ylabel=up)
    _mark(axes, trials, place)
    return figure


def surface_pairs(trials: TrialTable, by_importance: Sequence[str]) -> dict[tuple[str, str], str]:
    """Pairs of keys, with titles: the published pairs, or else the two numbers that matter most."""

    def spans(pair: tuple[str, str]) -> bool:
        points = [point for row in trials.ranked if (point := _place(row, pair))]
        return len(points) >= FEWEST_FOR_A_SURFACE and bool(np.ptp(points, axis=0).all())

    if pairs := {pair: title for pair, title in PUBLISHED_PAIRS.items() if spans(pair)}:
        return pairs
    numbers = [key for key in by_importance or trials.keys if spans((key, key))]
    if len(numbers) > 1 and spans(pair := (numbers[0], numbers[1])):
        return {pair: " × ".join(pair)}
    return {}


def _place(row: TrialRow, pair: tuple[str, str]) -> list[float] | None:
    values = [row.params.get(key, "") for key in pair]
    return values if all(map(is_number, values)) else None


@_svg
def surface(contents: Contents, pair: tuple[str, str]) -> Figure:
    trials = contents.trials
    rows = [row for row in reversed(trials.ranked) if _place(row, pair)]  # the best on top
    points = np.array([_place(row, pair) for row in rows], float)
    scores = np.array([row.metrics[trials.metric] for row in rows])
    figure, axes = _canvas(4.8, 3.9)
    grids, spread = [], []
    for key, values, axis in zip(pair, points.T, (axes.xaxis, axes.yaxis), strict=True):
        logarithmic = key in contents.logarithmic and values.min() > 0
        scaled = np.log(values) if logarithmic else values
        spread.append((scaled - scaled.min()) / np.ptp(scaled))
        space = np.geomspace if logarithmic else np.linspace
        grids.append(space(values.min(), values.max(), SURFACE_CELLS))
        axes.set(**{f"{axis.axis_name}label": key})  # type: ignore[attr-defined]
        if logarithmic:
            axes.set(**{f"{axis.axis_name}scale": "log"})  # type: ignore[attr-defined]
            steps = (1,) if values.max() > 100 * values.min() else (1, 2, 5)
            axis.set_major_locator(LogLocator(subs=steps))
            axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))  # no mathtext
            axis.set_minor_formatter(NullFormatter())
    low, high = sorted([_edge_of_interest(trials, scores), scores[-1]])
    if low == high:
        low, high = scores.min() - 0.01, scores.max() + 0.01
    palette = "viridis" if trials.sign > 0 else "viridis_r"
    colours: dict[str, Any] = {"cmap": palette, "vmin": low, "vmax": high}
    smooth = smoothed(spread[0], spread[1], scores.clip(low, high))
    axes.pcolormesh(*grids, smooth, shading="gouraud", rasterized=True, **colours)
    dots = _dots(axes, points, c=scores, edgecolors=INK, linewidths=0.4, clip_on=False, **colours)
    bar = figure.colorbar(dots, label=trials.metric, extend="min" if trials.sign > 0 else "max")
    bar.outline.set_visible(False)
    _mark(axes, trials, lambda row: _place(row, pair))
    return figure


def smoothed(
    across: NDArray[np.float64], up: NDArray[np.float64], scores: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Cells up × across the unit square: the mean of the scores nearby, by a Gaussian weight."""
    reach = 0.2 * len(scores) ** -0.2  # more trials can bear finer detail
    cells = np.linspace(0, 1, SURFACE_CELLS)[:, None]
    near_across, near_up = (np.exp(-0.5 * ((cells - at) / reach) ** 2) for at in (across, up))
    weight = np.maximum(near_up @ near_across.T, np.finfo(float).tiny)
    return np.asarray((near_up * scores) @ near_across.T / weight)
