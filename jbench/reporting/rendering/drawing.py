"""Laying panels out as a figure of a column's width, as SVG or PDF, with one legend above the data."""

import io
import textwrap
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any, NamedTuple, cast

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.legend import Legend

from jbench.reporting.rendering.names import distinct

Draw = Callable[[Axes], None]
COLUMN = 3.3  # Inches: one column of a two-column paper.
PANELS = 6  # More than these go on in another figure.
# Okabe and Ito's colours, which colour-blind readers can tell apart.
BLUE, VERMILION, GREEN, GREY = "#0072B2", "#D55E00", "#009E73", "#666666"
_COLOURS = (VERMILION, BLUE, GREEN, "#CC79A7", "#E69F00", "#56B4E9", GREY)
_STYLE = {
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.limits": (-3, 4),
    "axes.formatter.useoffset": False,
    "figure.labelsize": 8,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "legend.frameon": False,
    "lines.linewidth": 1.2,
    "lines.markersize": 3.5,
    "svg.fonttype": "none",
    "svg.hashsalt": "jbench",
    "pdf.fonttype": 42,
    "text.parse_math": False,  # A dollar in a name is a dollar.
}


class Style(NamedTuple):
    """Each arm has its own marker and line too, so that a figure reads in grey."""

    colour: str
    marker: str
    line: Any

    def of_line(self, markers: bool = True) -> dict[str, Any]:
        return {"color": self.colour, "marker": self.marker if markers else "", "linestyle": self.line}


BASELINE = Style("black", "o", "--")


def idea_styles(n: int) -> list[Style]:
    lines = ("-", ":", "-.", (0, (5, 1)), (0, (3, 1, 1, 1, 1, 1)))
    return list(islice(map(Style, cycle(_COLOURS), cycle("s^DvP<X>"), cycle(lines)), n))


@dataclass(frozen=True)
class Plot:
    """A figure. `name` is the stem of its file, and `height` is in inches."""

    name: str
    caption: str
    panels: Sequence[Draw]
    height: float | None = None
    width: float = COLUMN

    def render(self, kind: str) -> bytes:
        columns = min(len(self.panels), 2)
        rows = -(-len(self.panels) // columns)
        height = self.height or (2.15 if columns == 1 else 0.3 + 1.35 * rows)
        with matplotlib.rc_context(cast(Any, _STYLE)), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")  # A page's browser has fonts of its own.
            figure = Figure(figsize=(self.width, height), layout="constrained")
            for i, draw in enumerate(self.panels):
                draw(figure.add_subplot(rows, columns, i + 1))
            _fit_labels(figure, columns)
            title_breaks = max(axes.get_title().count("\n") for axes in figure.axes)
            figure.set_figheight(height + 0.16 * _legend(figure) + 0.13 * rows * title_breaks)
            file = io.BytesIO()
            unstamped = dict.fromkeys(("Creator", "Date", "Format", "Type") if kind == "svg" else ("CreationDate",))
            figure.savefig(file, format=kind, metadata=unstamped)
        return file.getvalue()

    def draw_on(self, axes: Axes | None) -> Axes:
        """The first panel on a user's axes, in their style. Without any, on a new figure of pyplot's."""
        if axes is None:
            from matplotlib import pyplot

            _, axes = pyplot.subplots(figsize=(1.6 * COLUMN, 1.6 * (self.height or 2.15)), layout="constrained")
        with matplotlib.rc_context({"text.parse_math": False}):
            self.panels[0](axes)
            if handles := _legend_handles([axes]):
                _name_entries(axes.legend(handles.values(), ["x"] * len(handles)), handles)
        return axes


def paged(name: str, caption: str, panels: Sequence[Draw]) -> list[Plot]:
    """As many figures as the panels need, numbered from the second."""
    starts = range(0, len(panels), PANELS)
    return [
        Plot(f"{name}-{page}" if page > 1 else name, caption, panels[start : start + PANELS])
        for page, start in enumerate(starts, 1)
    ]


def scale(axes: Axes, which: str, low: float, high: float) -> bool:
    """Use a log scale where the values are positive and spread out, and say whether it did."""
    if logarithmic := 0 < 4 * low < high:
        log_axis(axes, which, low, high)
    return logarithmic


def log_axis(axes: Axes, which: str, low: float, high: float, most: int = 5) -> None:
    axes.set(**{f"{which}scale": "log"})
    powers = 10.0 ** np.arange(np.floor(np.log10(low)), np.ceil(np.log10(high)) + 1)
    # The finest of these series that has no more ticks than there is room for.
    for leading in ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,)):
        ticks = [tick for tick in np.outer(powers, leading).ravel() if low / 1.05 <= tick <= high * 1.05]
        if len(ticks) <= most:
            break
    plain_ticks(getattr(axes, f"{which}axis"), ticker.FixedLocator(ticks[:: -(-len(ticks) // most) or 1]))


def plain_ticks(axis: Any, locator: ticker.Locator) -> None:
    axis.set_major_locator(locator)
    axis.set_major_formatter("{x:g}")
    axis.set_minor_locator(ticker.NullLocator())


def _fit_labels(figure: Figure, columns: int) -> None:
    """A label that all panels share is written once, and the others are wrapped to their panel."""
    for axes in figure.axes:
        axes.set_title(textwrap.fill(axes.get_title(), 44 if columns == 1 else 15))
    tall = len(figure.axes) > 2
    for which, shared_width, own_width in (("x", 52, 22), ("y", 52 if tall else 30 if columns == 1 else 22, 20)):
        labels = [getattr(axes, f"get_{which}label")() for axes in figure.axes]
        shared = len(set(labels)) == 1
        if shared and labels[0]:
            getattr(figure, f"sup{which}label")(textwrap.fill(labels[0], shared_width), multialignment="center")
        for axes, label in zip(figure.axes, labels, strict=True):
            getattr(axes, f"set_{which}label")("" if shared else textwrap.fill(label, own_width))


def _legend_handles(panels: Sequence[Axes]) -> dict[str, Any]:
    by_name: dict[str, Any] = {}
    for axes in panels:
        for line in axes.get_children():
            if label := getattr(line, "legend", None):
                by_name.setdefault(label, line)
    return dict(zip(distinct(by_name, 36).values(), by_name.values(), strict=True))


def _name_entries(legend: Legend, names: Iterable[str]) -> None:
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set_text(name)  # Given as a label, a name that starts with an underscore would be left out.


def _legend(figure: Figure) -> int:
    """One legend for all panels. Returns its rows."""
    if not (handles := _legend_handles(figure.axes)):
        return 0
    widths = figure.get_figwidth() / COLUMN
    columns = int(np.clip(50 * widths // (max(map(len, handles)) + 6), 1, 4 * widths))
    legend = figure.legend(
        handles.values(),
        ["x"] * len(handles),
        loc="outside upper center",
        ncols=columns,
        handlelength=2.2,
        columnspacing=0.9,
        handletextpad=0.4,
        labelspacing=0.25,
        borderaxespad=0.1,
    )
    _name_entries(legend, handles)
    return -(-len(handles) // columns)


def name_in_legend(artist: Any, name: str) -> None:
    artist.legend = name


def percent_axis(axes: Axes, which: str, percentages: Sequence[float]) -> None:
    """A few huge changes would flatten the rest, so beyond 100% the axis is logarithmic."""
    axis = getattr(axes, f"{which}axis")
    if max(map(abs, percentages), default=0) > 100:
        getattr(axes, f"set_{which}scale")("symlog", linthresh=10)
        axis.set_major_formatter("{x:g}")
        axis.get_major_locator().set_params(numticks=5)
    else:
        axis.set_major_locator(ticker.MaxNLocator(5))
