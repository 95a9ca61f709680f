"""The pictures of the `diagnose` stage. A class has the colour that it has in overlays."""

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

LONGEST_NAME = 28
MARKERS = "osD^vP"  # colours alone do not tell eighteen classes apart
STYLE: dict[Any, Any] = {
    "text.usetex": False,  # names are text, whatever a matplotlibrc says
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


@dataclass(frozen=True)
class Classes:
    """A model's channels: background, the base step's instruments, then the added ones."""

    ids: Sequence[int]
    names: Sequence[str]
    base_count: int

    @property
    def labels(self) -> list[str]:
        return [
            name if len(name) <= LONGEST_NAME else f"{name[: LONGEST_NAME - 9]}…{name[-8:]}"
            for name in self.names
        ]

    def style(self, channel: int) -> dict[str, Any]:
        colour = PALETTE[self.ids[channel]] / 255 * 0.85  # darkened, to show on white
        return {"color": colour, "marker": MARKERS[channel % len(MARKERS)]}


@contextmanager
def _figure(path: Path, width: float, height: float) -> Iterator["Figure"]:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context(STYLE), catch_warnings():
        filterwarnings("ignore", "Glyph .* missing")  # the tables spell such names in full
        figure = Figure((width, height), layout="constrained")
        yield figure
        figure.savefig(path, dpi=110)


def _legend(figure: "Figure", classes: Classes, channels: Sequence[int]) -> None:
    from matplotlib.lines import Line2D

    handles = [Line2D([], [], linestyle="", **classes.style(channel)) for channel in channels]
    labels = [classes.labels[channel] for channel in channels]
    figure.legend(handles, labels, loc="outside right center", frameon=False)


def _height(classes: Classes) -> float:
    return max(3.8, 1.4 + 0.27 * len(classes.ids))


def _bare(axes: "Axes", title: str) -> None:
    axes.set(title=title, xticks=[], yticks=[])
    axes.spines[:].set(visible=True, color="0.8")


def draw_head_bias(
    path: Path, classes: Classes, figures: Mapping[str, Mapping[str, Points]]
) -> None:
    """`figures` maps a quantity, then a head's name, to a value for each class."""
    places = np.arange(len(classes.ids))
    with _figure(path, 10, _height(classes)) as figure:
        panels = figure.subplots(1, len(figures), sharey=True)
        for axes, (quantity, heads) in zip(panels, figures.items(), strict=True):
            thickness = 0.8 / len(heads)
            colours = ["0.7", "tab:blue"][-len(heads) :]
            for number, (head, values) in enumerate(heads.items()):
                offset = (number - (len(heads) - 1) / 2) * thickness
                axes.barh(places + offset, values, thickness, color=colours[number], label=head)
            axes.axvline(0, color="black", linewidth=0.6)
            if 1 + classes.base_count < len(places):
                axes.axhline(classes.base_count + 0.5, color="0.4", linestyle=":")
            axes.set_title(quantity)
            axes.locator_params("x", nbins=4)
        panels[0].set_yticks(places, classes.labels)
        panels[0].invert_yaxis()
        shown = panels[0].get_legend_handles_labels()
        figure.legend(*shown, loc="outside lower center", ncols=2, frameon=False)


def draw_weight_tsne(path: Path, classes: Classes, heads: Points) -> None:
    """`heads` is heads × classes × 2, the scored head last."""
    with _figure(path, 2.5 + _height(classes), _height(classes)) as figure:
        axes = figure.subplots()
        for channel, track in enumerate(heads.transpose(1, 0, 2)):
            style = classes.style(channel)
            axes.plot(*track.T, color=style["color"], linewidth=0.8)
            axes.plot(*track[0], markersize=11, markerfacecolor="none", **style)
            axes.plot(*track[-1], markersize=7 if len(heads) > 1 else 11, **style)
        hint = " (hollow: before rebalancing)" if len(heads) > 1 else ""
        _bare(axes, f"t-SNE of classifier weights{hint}")
        _legend(figure, classes, range(len(classes.ids)))


def draw_feature_tsne(
    path: Path, classes: Classes, channels: NDArray[np.int64], panels: Mapping[str, Points]
) -> None:
    """`panels` maps a title to points, whose classes are in `channels`."""
    shown = np.unique(channels).tolist()
    with _figure(path, 2 + _height(classes) * len(panels), _height(classes) + 0.4) as figure:
        row = figure.subplots(1, len(panels), squeeze=False)[0]
        for axes, (title, points) in zip(row, panels.items(), strict=True):
            for channel in shown:
                axes.scatter(*points[channels == channel].T, s=16, **classes.style(channel))
            _bare(axes, title)
        figure.suptitle("t-SNE of instrument features")
        _legend(figure, classes, shown)


def _heat_map(axes: "Axes", values: Points, **scale: Any) -> None:
    image = axes.imshow(values, aspect="auto", **scale)
    for (row, column), value in np.ndenumerate(values):
        if not np.isnan(value):
            dark = np.mean(image.to_rgba(np.array(value))[:3]) < 0.45
            colour = "white" if dark else "black"
            axes.text(column, row, str(round(value)), ha="center", va="center", color=colour)
    axes.spines[:].set_visible(False)


def draw_confusion(path: Path, classes: Classes, confusion: Counts) -> None:
    totals = confusion.sum(1, keepdims=True)
    shares = np.where(totals > 0, 100 * confusion / np.maximum(totals, 1), np.nan)
    places, side = range(len(classes.ids)), 3 + 0.36 * len(classes.ids)
    with _figure(path, side + 0.6, side) as figure:
        axes = figure.subplots()
        _heat_map(axes, shares, cmap="Blues", vmin=0, vmax=100)
        axes.set_xticks(places, classes.labels, rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(places, classes.labels)
        axes.set(title="Share of each true class's pixels (%)", xlabel="predicted", ylabel="true")


def draw_forgetting(
    path: Path, classes: Classes, steps: Sequence[str], scores: Points, lost: Points
) -> None:
    """`scores` and `lost` are steps × instruments."""
    with _figure(path, 5 + 1.1 * len(steps), _height(classes)) as figure:
        left, right = figure.subplots(1, 2, sharey=True)
        _heat_map(left, scores.T, cmap="Blues", vmin=0, vmax=100)
        _heat_map(right, lost.T, cmap="RdBu_r", vmin=-100, vmax=100)
        for axes, title in ((left, "IoU (%)"), (right, "Points lost since first learned")):
            axes.set_xticks(range(len(steps)), steps, rotation=30, ha="right")
            axes.set_title(title)
        right.tick_params(left=False)
        left.set_yticks(range(len(classes.ids) - 1), classes.labels[1:])
