"""Draws the report's charts as inline SVG, in which labels stay selectable text."""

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

from surg.report.contents import ReportContents, TrialRow, TrialTable
from surg.report.formatting import is_number

TEXT_COLOUR = "#1d2733"
MUTED_COLOUR = "#9aa7b5"
ACCENT_COLOUR = "#1f6fb2"
WINNER_COLOUR = "#f2a413"
STYLE: dict[str, Any] = {
    "text.parse_math": False,
    "svg.fonttype": "none",  # the browser renders the text, in any writing system
    "svg.hashsalt": "surg",
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": MUTED_COLOUR,
    "axes.formatter.useoffset": False,
    "axes.labelcolor": TEXT_COLOUR,
    "xtick.color": MUTED_COLOUR,
    "ytick.color": MUTED_COLOUR,
    "xtick.labelcolor": TEXT_COLOUR,
    "ytick.labelcolor": TEXT_COLOUR,
    "legend.frameon": False,
}
# The pairs of parameters that the SurgCSS paper varies together, with chart titles.
PAPER_PAIRS = {
    ("fuse.top_k", "fuse.lambda"): "top-k × λ",
    ("rebalance.alpha", "rebalance.beta"): "α × β",
}
MIN_SURFACE_TRIALS = 4
SURFACE_CELLS = 60  # along each axis
MAX_VECTOR_POINTS = 300  # more are rasterised, which keeps the page small
TIME_UNITS = (("hours", 3600), ("minutes", 60), ("seconds", 1))


def _as_svg[**P](draw: Callable[P, Figure]) -> Callable[P, str]:
    """Make a function that draws a figure return it as an `<svg>` element, in our style."""

    @wraps(draw)
    def draw_svg(*args: P.args, **kwargs: P.kwargs) -> str:
        buffer = io.StringIO()
        no_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        # Start from the defaults, since a user's matplotlibrc could pass class names to LaTeX.
        with style.context(["default", STYLE]), catch_warnings():
            filterwarnings("ignore", "Glyph .* missing")
            figure = draw(*args, **kwargs)
            figure.savefig(buffer, format="svg", dpi=160, transparent=True, metadata=no_metadata)
        document = buffer.getvalue()
        element = document[document.index("<svg") :]
        # Every chart gives its groups the same ids, and ids must be unique in a page.
        return re.sub(r'<g id="[\w.]+"', "<g", element)

    return draw_svg


def _new_figure(width: float, height: float) -> tuple[Figure, Axes]:
    figure = Figure((width, height), layout="constrained")
    return figure, figure.subplots()


def _scatter(axes: Axes, points: NDArray[np.float64], **options: Any) -> Any:
    """Draw points (N × 2) as dots: smaller, and rasterised, if there are many."""
    is_crowded = len(points) > MAX_VECTOR_POINTS
    if is_crowded and options["linewidths"]:
        options["linewidths"] = 0.15
    size = 7 if is_crowded else 24
    return axes.scatter(points[:, 0], points[:, 1], s=size, rasterized=is_crowded, **options)


def _mark_baseline_and_winner(
    axes: Axes, trials: TrialTable, position_of: Callable[[TrialRow], Sequence[float] | None]
) -> None:
    """Mark each of the two trials that has a position in this chart, and add the legend."""
    for number, label, marker, size, colour in (
        (0, "baseline", "D", 45, "white"),
        (trials.winner, "winner", "*", 170, WINNER_COLOUR),
    ):
        row = trials.find_complete(number)
        position = position_of(row) if row else None
        if position:
            x, y = position
            axes.scatter(
                x,
                y,
                s=size,
                label=label,
                marker=marker,
                color=colour,
                edgecolors=TEXT_COLOUR,
                linewidths=0.9,
                zorder=5,
                clip_on=False,
            )
    handles, _ = axes.get_legend_handles_labels()
    if handles:
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1.01), ncols=5, borderaxespad=0)


def _worst_score_shown(trials: TrialTable, scores: NDArray[np.float64]) -> float:
    """Return the score at which an axis or a colour scale ends.

    Without a limit, a few collapsed trials would take up most of the scale. The baseline and the
    winner are always within it.
    """
    signed_scores = trials.sign * scores  # higher is better
    low, best = np.quantile(signed_scores, [0.3, 1])
    marked_rows = (trials.find_complete(0), trials.find_complete(trials.winner))
    marked_scores = [trials.sign * row.metrics[trials.metric] for row in marked_rows if row]
    limit = min(2 * low - best, *marked_scores)
    worst = signed_scores.min()
    limit = max(limit, worst) if limit < best else worst
    return float(trials.sign * limit)


def _time_unit(seconds: float) -> tuple[str, int]:
    """Return the name and length of the largest unit that fits three times into `seconds`."""
    return next((unit for unit in TIME_UNITS if seconds >= 3 * unit[1]), TIME_UNITS[-1])


@_as_svg
def plot_progress(trials: TrialTable) -> Figure:
    """Plot each trial's score against the workers' time so far.

    Pruned and failed trials have no dot, but their time counts.
    """
    unit, unit_seconds = _time_unit(sum(row.seconds for row in trials.rows))
    end_times = np.cumsum([row.seconds / unit_seconds for row in trials.rows])
    positions = {
        row.number: (float(end_time), row.metrics[trials.metric])
        for row, end_time in zip(trials.rows, end_times, strict=True)
        if row.state == "COMPLETE"
    }
    points = np.array(list(positions.values()))  # trials × (time, score)
    figure, axes = _new_figure(9.6, 3.3)

    limit = _worst_score_shown(trials, points[:, 1])
    is_off_scale = trials.sign * points[:, 1] < trials.sign * limit
    dot_style = {"color": MUTED_COLOUR, "linewidths": 0}
    _scatter(axes, points[~is_off_scale], alpha=0.7, label="trial", **dot_style)
    if is_off_scale.any():
        points[is_off_scale, 1] = limit
        marker = "v" if trials.sign > 0 else "^"
        _scatter(axes, points[is_off_scale], marker=marker, label="far worse", **dot_style)

    best_so_far = trials.sign * np.maximum.accumulate(trials.sign * points[:, 1])
    times = [*points[:, 0], end_times[-1]]
    scores = [*best_so_far, best_so_far[-1]]
    axes.step(times, scores, where="post", color=ACCENT_COLOUR, linewidth=1.8, label="best so far")
    if 0 in positions:
        _, baseline_score = positions[0]
        axes.axhline(baseline_score, color=TEXT_COLOUR, linewidth=0.7, linestyle=(0, (4, 4)))
    axes.set(xlabel=f"workers' time, in {unit}", ylabel=trials.metric)
    _mark_baseline_and_winner(axes, trials, lambda row: positions[row.number])
    return figure


@_as_svg
def plot_pareto_front(trials: TrialTable, x_metric: str, y_metric: str) -> Figure:
    def position_of(row: TrialRow) -> tuple[float, float]:
        return row.metrics[x_metric], row.metrics[y_metric]

    figure, axes = _new_figure(4.8, 3.9)
    points = np.array([position_of(row) for row in trials.ranked])
    _scatter(axes, points, color=MUTED_COLOUR, alpha=0.7, linewidths=0)
    front_rows = [row for row in trials.ranked if row.number in trials.front]
    front = np.array(sorted(map(position_of, front_rows)))
    # The front of more than two objectives is no line in this plane.
    line_format = "o-" if len(trials.objectives) == 2 else "o"
    axes.plot(*front.T, line_format, color=ACCENT_COLOUR, markersize=5, linewidth=1, label="front")
    axes.set(xlabel=x_metric, ylabel=y_metric)
    _mark_baseline_and_winner(axes, trials, position_of)
    return figure


def surface_pairs(trials: TrialTable, by_importance: Sequence[str]) -> dict[tuple[str, str], str]:
    """Return the pairs of parameters to plot as surfaces, each with its title.

    They are the paper's pairs, where those were searched, or else the two most important numeric
    parameters.
    """

    def can_plot(pair: tuple[str, str]) -> bool:
        points = [point for row in trials.ranked if (point := _numeric_values(row, pair))]
        return len(points) >= MIN_SURFACE_TRIALS and bool(np.ptp(points, axis=0).all())

    paper_pairs = {pair: title for pair, title in PAPER_PAIRS.items() if can_plot(pair)}
    if paper_pairs:
        return paper_pairs
    numeric_keys = [key for key in by_importance or trials.param_keys if can_plot((key, key))]
    if len(numeric_keys) < 2:
        return {}
    pair = (numeric_keys[0], numeric_keys[1])
    return {pair: " × ".join(pair)} if can_plot(pair) else {}


def _numeric_values(row: TrialRow, pair: tuple[str, str]) -> list[float] | None:
    """Return the trial's values of both parameters, or None unless both are numbers."""
    values = [row.params.get(key, "") for key in pair]
    return values if all(map(is_number, values)) else None


@_as_svg
def plot_surface(contents: ReportContents, pair: tuple[str, str]) -> Figure:
    """Plot the score against two parameters: a dot per trial, over a smoothed surface."""
    trials = contents.trials
    # The best trial comes last, so that it is drawn on top.
    rows = [row for row in reversed(trials.ranked) if _numeric_values(row, pair)]
    points = np.array([_numeric_values(row, pair) for row in rows], float)  # trials × 2
    scores = np.array([row.metrics[trials.metric] for row in rows])
    figure, axes = _new_figure(4.8, 3.9)

    grids = []
    unit_positions = []  # along each axis, from 0 to 1
    for key, values, axis_name in zip(pair, points.T, "xy", strict=True):
        is_log = key in contents.log_scale_keys and values.min() > 0
        scaled = np.log(values) if is_log else values
        unit_positions.append((scaled - scaled.min()) / np.ptp(scaled))
        grid = np.linspace(scaled.min(), scaled.max(), SURFACE_CELLS)
        grids.append(np.exp(grid) if is_log else grid)
        axes.set(**{f"{axis_name}label": key})
        if is_log:
            _use_log_scale(axes, axis_name, values)

    low, high = sorted([_worst_score_shown(trials, scores), scores[-1]])
    if low == high:
        low = scores.min() - 0.01
        high = scores.max() + 0.01
    colour_map = "viridis" if trials.sign > 0 else "viridis_r"
    colours: dict[str, Any] = {"cmap": colour_map, "vmin": low, "vmax": high}
    surface = smooth_scores(unit_positions[0], unit_positions[1], scores.clip(low, high))
    axes.pcolormesh(*grids, surface, shading="gouraud", rasterized=True, **colours)
    dots = _scatter(
        axes, points, c=scores, edgecolors=TEXT_COLOUR, linewidths=0.4, clip_on=False, **colours
    )
    worse_end = "min" if trials.sign > 0 else "max"
    colour_bar = figure.colorbar(dots, label=trials.metric, extend=worse_end)
    colour_bar.outline.set_visible(False)
    _mark_baseline_and_winner(axes, trials, lambda row: _numeric_values(row, pair))
    return figure


def _use_log_scale(axes: Axes, axis_name: str, values: NDArray[np.float64]) -> None:
    axes.set(**{f"{axis_name}scale": "log"})
    axis = axes.xaxis if axis_name == "x" else axes.yaxis
    ticks_in_decade = (1,) if values.max() > 100 * values.min() else (1, 2, 5)
    axis.set_major_locator(LogLocator(subs=ticks_in_decade))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))  # no mathtext
    axis.set_minor_formatter(NullFormatter())


def smooth_scores(
    x: NDArray[np.float64], y: NDArray[np.float64], scores: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Return the Gaussian-weighted mean of the scores on a grid over the unit square, as y × x."""
    bandwidth = 0.2 * len(scores) ** -0.2  # more trials support finer detail
    cells = np.linspace(0, 1, SURFACE_CELLS)[:, None]
    x_weights = np.exp(-0.5 * ((cells - x) / bandwidth) ** 2)  # cells × trials
    y_weights = np.exp(-0.5 * ((cells - y) / bandwidth) ** 2)
    total_weight = np.maximum(y_weights @ x_weights.T, np.finfo(float).tiny)  # cells × cells
    return np.asarray((y_weights * scores) @ x_weights.T / total_weight)
