"""What the panels share: controls that redraw, a quick chart, and text that stays text."""

import html
import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import ipywidgets as widgets
import matplotlib as mpl
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from labutils.common.errors import LabError
from labutils.plots import style
from labutils.reporting.table_text import text_rows
from labutils.runs import run_folder
from labutils.runs.saved_run import SavedRun, read_run

LABELLED = {"style": {"description_width": "initial"}}


def saved_run(path: Path) -> SavedRun:
    """Read once, and again only if a study has added to it."""
    changing = [path, path / run_folder.TRIALS, path / "findings"]
    return _read(path, tuple(file.stat().st_mtime_ns for file in changing if file.exists()))


@lru_cache(maxsize=64)
def _read(path: Path, version: tuple[int, ...]) -> SavedRun:
    return read_run(path)


def paragraphs(lines: Iterable[str], color: str = "inherit") -> str:
    return "".join(f'<p style="line-height:1.4;margin:4px 0;color:{color}">{html.escape(line)}</p>' for line in lines)


def html_table(table: pd.DataFrame) -> str:
    header, *body = (
        "".join(f'<td style="padding:0 9px">{html.escape(cell)}</td>' for cell in row) for row in text_rows(table)
    )
    rows = "".join(f"<tr>{row}</tr>" for row in body)
    return (
        '<div style="max-height:230px;overflow:auto">'
        '<table style="line-height:1.6;text-align:right;white-space:nowrap">'
        f'<tr style="font-weight:bold;border-bottom:1px solid">{header}</tr>{rows}</table></div>'
    )


class Chart:
    """One figure that is redrawn in place: building axes anew takes longer than a control may."""

    def __init__(self) -> None:
        self.widget = widgets.Image(format="png", layout={"max_width": "100%", "width": "900px"})
        with mpl.rc_context(style.STYLE):
            self.figure = Figure(figsize=(9, 3.1), dpi=110)
            self._ax = self.figure.add_axes((0.085, 0.15, 0.62, 0.75))
        self._canvas = FigureCanvasAgg(self.figure)

    @contextmanager
    def drawing(self) -> Iterator[Axes]:
        ax = self._ax
        with mpl.rc_context(style.STYLE):
            for artist in [*ax.lines, *ax.patches, *ax.texts]:
                artist.remove()
            ax.set(xscale="linear", yscale="linear")
            ax.relim()
            ax.autoscale()
            yield ax
            ax.legend(loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False)
            ax.set_title(ax.get_title("left"), y=1.0)  # a fixed place spares matplotlib a whole layout
            ax.xaxis.set_label_coords(0.5, -0.12)
            ax.yaxis.set_label_coords(-0.1, 0.5)
            self._canvas.draw()
        picture = io.BytesIO()
        Image.frombuffer("RGBA", self._canvas.get_width_height(), self._canvas.buffer_rgba()).convert("RGB").save(
            picture, "png", compress_level=1
        )
        self.widget.value = picture.getvalue()


class Panel:
    """Redraws when one of its controls changes. A failure replaces the results, so stale numbers never stay."""

    def __init__(self, controls: list[widgets.Widget], results: list[widgets.Widget]) -> None:
        self.runs: list[SavedRun] = []
        self.message = widgets.HTML()
        self._results = widgets.VBox(results)
        self._quiet = False
        self.widget = widgets.VBox(
            [widgets.Box(controls, layout={"flex_flow": "row wrap"}), self.message, self._results]
        )
        for control in controls:
            if control.has_trait("value"):
                control.observe(self.refresh, "value")

    @contextmanager
    def quietly(self) -> Iterator[None]:
        """Set several controls without a redraw for each."""
        before, self._quiet = self._quiet, True
        try:
            yield
        finally:
            self._quiet = before

    def refresh(self, _: Any = None) -> None:
        if self._quiet:
            return
        shown = "none"
        try:
            with self.quietly():
                self.draw()
            self.message.value, shown = "", "flex"
        except LabError as error:
            self.message.value = paragraphs([str(error)], style.RED)
        finally:
            self._results.layout.display = shown

    def draw(self) -> None:
        raise NotImplementedError


def set_options(control: widgets.Dropdown, options: Iterable[str]) -> None:
    """Change a menu, keeping the choice if it is still there."""
    options, chosen = tuple(options), control.value
    if options != control.options:
        control.options = options
        control.value = chosen if chosen in options else options[0]
