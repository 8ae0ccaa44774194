"""One look for every picture, whatever the user's matplotlibrc says."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from io import BytesIO
from itertools import cycle
from typing import Any, ParamSpec

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator
from PIL import Image

from harness.report.text import printable

P = ParamSpec("P")

# Paul Tol's "muted" and "light" schemes, which colour-blind readers can tell apart, and a grey.
COLOURS = (
    *("#332288", "#88CCEE", "#44AA99", "#DDCC77", "#CC6677", "#AA4499"),
    *("#EE8866", "#117733", "#999933", "#882255", "#77AADD", "#FFAABB", "#555555"),
)
GREY, INK, RED = "#C8C8C8", "#333333", "#CC3311"
_WIDTH_INCHES = 8.6
_LABEL_GAP_PIXELS = 4
_STYLE = {
    "text.parse_math": False,  # so that $x$ in a name stays text
    "font.size": 9,
    "figure.dpi": 105,
    "figure.constrained_layout.h_pad": 0.08,
    "figure.constrained_layout.w_pad": 0.08,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#888888",
    "axes.axisbelow": True,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "grid.color": "#EAEAEA",
    "legend.frameon": False,
    "legend.fontsize": 8.5,
}


def png(draw: Callable[P, Axes]) -> Callable[P, bytes]:
    """Decorate a function that draws, so that it draws in our style and returns a PNG."""

    @wraps(draw)
    def render(*args: P.args, **kwargs: P.kwargs) -> bytes:
        style: Any = {**mpl.rcParamsDefault, **_STYLE}
        del style["backend"]
        with mpl.rc_context(style), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of letters that the font lacks
            figure: Any = draw(*args, **kwargs).figure
            canvas, file = figure.canvas, BytesIO()
            canvas.draw()
            if sum(_thin_out_ticks(axes.xaxis) for axes in figure.axes):
                canvas.draw()
        picture = Image.fromarray(np.asarray(canvas.buffer_rgba())[..., :3])
        picture.save(file, "PNG")
        return file.getvalue()

    return render


def _thin_out_ticks(axis: Axis) -> bool:
    """Hide each label of a drawn axis that would touch the one before it. True if any is hidden."""
    low, high = sorted(axis.get_view_interval())
    edge, is_thinned = -np.inf, False
    for tick in axis.get_major_ticks():
        if low <= tick.get_loc() <= high and tick.label1.get_text():
            box = tick.label1.get_window_extent()
            if box.x0 < edge + _LABEL_GAP_PIXELS:
                tick.label1.set_visible(False)
                is_thinned = True
            else:
                edge = box.x1
    return is_thinned


def panels(titles: Sequence[str], height_inches: float, sharey: bool = False) -> list[Axes]:
    """A new figure with a row of axes, one for each title."""
    figure = Figure((_WIDTH_INCHES, height_inches), layout="constrained")
    FigureCanvasAgg(figure)  # which can measure text
    row = figure.subplots(1, len(titles), sharey=sharey, squeeze=False)[0]
    for axes, title in zip(row, titles, strict=True):
        axes.set_title(short(title, 90 // len(titles)))
    return list(row)


def short(text: object, max_length: int = 48) -> str:
    line = printable(text)
    return line if len(line) <= max_length else line[: max_length - 1] + "…"


def legend(axes: Axes, columns: int = 5, last: Sequence[str] = ()) -> None:
    """One legend under the whole figure, in reading order, with the labels in `last` at its end.

    It has as many of the `columns` as fit.
    """
    figure: Any = axes.figure
    handles = {
        label: handle
        for panel in figure.axes
        for handle, label in zip(*panel.get_legend_handles_labels(), strict=True)
    }
    labels = sorted(handles, key=lambda label: label in last)
    for count in range(columns, 0, -1):
        ordered = [label for column in range(count) for label in labels[column::count]]
        drawn = figure.legend(
            map(handles.get, ordered), ordered, loc="outside lower center", ncols=count
        )
        if count == 1 or drawn.get_window_extent().width < figure.bbox.width:
            return
        drawn.remove()


def stack(axes: Axes, rows: Sequence[Mapping[str, float]], grey: str) -> None:
    """A stacked bar for each row, the first on top. A part has one colour in every report."""
    left = np.zeros(len(rows))
    colours = dict(zip((part for part in rows[0] if part != grey), cycle(COLOURS)))
    for part in rows[0]:
        widths = np.array([row.get(part, 0) for row in rows])
        if widths.max() > 1e-3 * max(sum(row.values()) for row in rows):
            colour = colours.get(part, GREY)
            axes.barh(range(len(rows)), widths, 0.7, left, color=colour, label=part)
        left += widths
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x")


def logarithmic(axis: Axis, formatted: Callable[[float], str]) -> None:
    """Put plain ticks on a log-scale axis. Call it once the data are drawn."""
    low, high = axis.get_view_interval()
    decades = np.log10(high / low)
    multiples = (1,) if decades > 2.3 else (1, 2, 5) if decades > 0.7 else (1, 1.5, 2, 3, 4, 5, 7)
    axis.set_major_locator(LogLocator(subs=multiples, numticks=12))
    axis.set_major_formatter(FuncFormatter(lambda value, _: formatted(value)))
    axis.set_minor_locator(NullLocator())
