"""Draws the plots of the `diagnose` stage. Each class has the same colour as in overlays."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any
from warnings import catch_warnings, filterwarnings

import numpy as np
from numpy.typing import NDArray

from surg.data.store.overlay import PALETTE
from surg.metrics.confusion import Counts
from surg.metrics.embedding import Points

if TYPE_CHECKING:  # matplotlib takes most of a second to load, and most trials draw nothing
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_LABEL_LENGTH = 28
MARKERS = "osD^vP"  # colours alone do not tell eighteen classes apart
STYLE: dict[Any, Any] = {
    "text.usetex": False,  # class names are plain text, whatever a matplotlibrc says
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


@dataclass(frozen=True)
class PlotClasses:
    """The class of each of a model's channels: background, the base step's, then the added ones."""

    ids: Sequence[int]
    names: Sequence[str]
    base_count: int  # of the base step's classes, without background

    @property
    def labels(self) -> list[str]:
        """Return the names, with long ones shortened in the middle."""
        return [
            name if len(name) <= MAX_LABEL_LENGTH else f"{name[: MAX_LABEL_LENGTH - 9]}…{name[-8:]}"
            for name in self.names
        ]

    def style(self, channel: int) -> dict[str, Any]:
        """Return matplotlib's colour and marker arguments for a channel."""
        colour = PALETTE[self.ids[channel]] / 255 * 0.85  # darkened, to show on white
        return {"color": colour, "marker": MARKERS[channel % len(MARKERS)]}


@contextmanager
def _saved_figure(path: Path, width: float, height: float) -> Iterator["Figure"]:
    """Yield a new figure of this size in inches, and then save it."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context(STYLE), catch_warnings():
        filterwarnings("ignore", "Glyph .* missing")  # the CSV tables have such names in full
        figure = Figure((width, height), layout="constrained")
        yield figure
        figure.savefig(path, dpi=110)


def _add_legend(figure: "Figure", classes: PlotClasses, channels: Sequence[int]) -> None:
    from matplotlib.lines import Line2D

    handles = [Line2D([], [], linestyle="", **classes.style(channel)) for channel in channels]
    labels = [classes.labels[channel] for channel in channels]
    figure.legend(handles, labels, loc="outside right center", frameon=False)


def _figure_height(classes: PlotClasses) -> float:
    return max(3.8, 1.4 + 0.27 * len(classes.ids))


def _style_scatter_axes(axes: "Axes", title: str) -> None:
    axes.set(title=title, xticks=[], yticks=[])
    axes.spines[:].set(visible=True, color="0.8")


def draw_head_bias(
    path: Path, classes: PlotClasses, quantities: Mapping[str, Mapping[str, Points]]
) -> None:
    """Draw a bar chart of each quantity of the classifier, such as its bias.

    `quantities[quantity][head name]` has a value for each class.
    """
    positions = np.arange(len(classes.ids))
    with _saved_figure(path, 10, _figure_height(classes)) as figure:
        panels = figure.subplots(1, len(quantities), sharey=True)
        for axes, (quantity, heads) in zip(panels, quantities.items(), strict=True):
            thickness = 0.8 / len(heads)
            colours = ["0.7", "tab:blue"][-len(heads) :]
            for number, (head, values) in enumerate(heads.items()):
                offset = (number - (len(heads) - 1) / 2) * thickness
                axes.barh(positions + offset, values, thickness, color=colours[number], label=head)
            axes.axvline(0, color="black", linewidth=0.6)
            if 1 + classes.base_count < len(positions):  # a line between old and new classes
                axes.axhline(classes.base_count + 0.5, color="0.4", linestyle=":")
            axes.set_title(quantity)
            axes.locator_params("x", nbins=4)
        panels[0].set_yticks(positions, classes.labels)
        panels[0].invert_yaxis()
        handles, labels = panels[0].get_legend_handles_labels()
        figure.legend(handles, labels, loc="outside lower center", ncols=2, frameon=False)


def draw_weight_tsne(path: Path, classes: PlotClasses, heads: Points) -> None:
    """Draw a t-SNE of the classifier's rows, with a line from each one's first head to its last.

    `heads` is heads × classes × 2, with the scored head last.
    """
    with _saved_figure(path, 2.5 + _figure_height(classes), _figure_height(classes)) as figure:
        axes = figure.subplots()
        for channel, track in enumerate(heads.transpose(1, 0, 2)):
            style = classes.style(channel)
            axes.plot(*track.T, color=style["color"], linewidth=0.8)
            axes.plot(*track[0], markersize=11, markerfacecolor="none", **style)
            axes.plot(*track[-1], markersize=7 if len(heads) > 1 else 11, **style)
        hint = " (hollow: before rebalancing)" if len(heads) > 1 else ""
        _style_scatter_axes(axes, f"t-SNE of classifier weights{hint}")
        _add_legend(figure, classes, range(len(classes.ids)))


def draw_feature_tsne(
    path: Path, classes: PlotClasses, channels: NDArray[np.int64], panels: Mapping[str, Points]
) -> None:
    """Draw t-SNEs of instrument features side by side.

    `panels` maps a title to points × 2, and `channels` has each point's class.
    """
    present = np.unique(channels).tolist()
    with _saved_figure(
        path, 2 + _figure_height(classes) * len(panels), _figure_height(classes) + 0.4
    ) as figure:
        row = figure.subplots(1, len(panels), squeeze=False)[0]
        for axes, (title, points) in zip(row, panels.items(), strict=True):
            for channel in present:
                axes.scatter(*points[channels == channel].T, s=16, **classes.style(channel))
            _style_scatter_axes(axes, title)
        figure.suptitle("t-SNE of instrument features")
        _add_legend(figure, classes, present)


def _draw_heat_map(axes: "Axes", values: Points, **scale: Any) -> None:
    """Draw a matrix, with each cell's value written in it. `scale` goes to `imshow`."""
    image = axes.imshow(values, aspect="auto", **scale)
    for (row, column), value in np.ndenumerate(values):
        if not np.isnan(value):
            brightness = np.mean(image.to_rgba(np.array(value))[:3])
            colour = "white" if brightness < 0.45 else "black"
            axes.text(column, row, str(round(value)), ha="center", va="center", color=colour)
    axes.spines[:].set_visible(False)


def draw_confusion(path: Path, classes: PlotClasses, confusion: Counts) -> None:
    """Draw a confusion matrix (truth × prediction), with each row in per cent."""
    totals = confusion.sum(1, keepdims=True)
    percentages = np.where(totals > 0, 100 * confusion / np.maximum(totals, 1), np.nan)
    positions = range(len(classes.ids))
    side = 3 + 0.36 * len(classes.ids)
    with _saved_figure(path, side + 0.6, side) as figure:
        axes = figure.subplots()
        _draw_heat_map(axes, percentages, cmap="Blues", vmin=0, vmax=100)
        axes.set_xticks(positions, classes.labels, rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(positions, classes.labels)
        axes.set(title="Share of each true class's pixels (%)", xlabel="predicted", ylabel="true")


def draw_forgetting(
    path: Path, classes: PlotClasses, steps: Sequence[str], scores: Points, lost: Points
) -> None:
    """Draw each class's IoU after each step, and the points that it has lost since it was learned.

    `scores` and `lost` are steps × instruments.
    """
    with _saved_figure(path, 5 + 1.1 * len(steps), _figure_height(classes)) as figure:
        left, right = figure.subplots(1, 2, sharey=True)
        _draw_heat_map(left, scores.T, cmap="Blues", vmin=0, vmax=100)
        _draw_heat_map(right, lost.T, cmap="RdBu_r", vmin=-100, vmax=100)
        for axes, title in ((left, "IoU (%)"), (right, "Points lost since first learned")):
            axes.set_xticks(range(len(steps)), steps, rotation=30, ha="right")
            axes.set_title(title)
        right.tick_params(left=False)
        left.set_yticks(range(len(classes.ids) - 1), classes.labels[1:])
