"""The look that all figures share: colours, markers, ticks and the legend."""

import functools
import io
from collections.abc import Callable
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar

import matplotlib as mpl
from matplotlib import pyplot, style, ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from PIL import Image

from labutils.common.colors import BLUE, GREEN, ORANGE, PURPLE, RED

# Colour never works alone: each series also has its own marker and dashes.
SERIES = [(BLUE, "o", "-"), (RED, "s", "--"), (GREEN, "^", "-."), (PURPLE, "v", ":"), (ORANGE, "P", "-")]
PUBLISHED: dict[str, Any] = {
    "color": "black",
    "marker": "D",
    "markerfacecolor": "none",
    "linestyle": "none",
    "markersize": 7,
}
PUBLISHED_UNCACHED = (1.6, 11.1)  # per cent, among article 2's popular clients
STYLE: Any = dict(style.library["seaborn-v0_8-whitegrid"]) | {
    "font.family": "DejaVu Sans",
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "0.9",
    "legend.fontsize": 8,
    "lines.markersize": 4.5,
    "figure.figsize": (7, 2.9),
    "text.parse_math": False,  # a $ in a name is a $
}
mpl.rcParams["svg.hashsalt"] = "labutils"  # the same data gives the same file

P = ParamSpec("P")
Data = TypeVar("Data")


def styled(draw: Callable[Concatenate[Data, Axes, P], None]) -> Callable[..., Axes]:
    @functools.wraps(draw)
    def plot(samples: Data, ax: Axes | None = None, *args: P.args, **kwargs: P.kwargs) -> Axes:
        # The first figure sets up a notebook's inline plots, which leaving `rc_context` would undo.
        figure = None if ax else pyplot.figure(figsize=STYLE["figure.figsize"])
        with mpl.rc_context(STYLE):
            ax = figure.subplots() if figure else ax
            assert ax is not None
            draw(samples, ax, *args, **kwargs)
            ax.tick_params(labelsize=9, length=0)  # ticks are made later, outside this style
            if ax.get_legend_handles_labels()[0]:
                ax.legend(loc="upper left", bbox_to_anchor=(0, -0.2), ncols=2, frameon=False, borderaxespad=0)
        return ax

    return plot


def figure_bytes(ax: Axes, suffix: Literal["svg", "png"]) -> bytes:
    """Return the figure of these axes as a file, and close it. The same data gives the same bytes."""
    drawing, figure = io.BytesIO(), ax.get_figure(root=True)
    assert figure is not None
    figure.savefig(drawing, format=suffix, dpi=150, bbox_inches="tight", metadata={"Date": None})
    pyplot.close(figure)
    if suffix == "png":  # a chart has few colours, and with a palette its file is a third of the size
        picture, drawing = Image.open(drawing).convert("RGB"), io.BytesIO()
        picture.quantize(method=Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(drawing, "png")
    return drawing.getvalue()


def plain_ticks(axis: Axis) -> None:
    axis.set_major_formatter(lambda value, _: f"{value:,.10g}")
    axis.set_minor_locator(ticker.NullLocator())
    low, high = axis.get_view_interval()
    if axis.get_scale() == "log" and high < 4 * low:
        axis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
    elif axis.get_scale() == "log":
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,), numticks=12))
