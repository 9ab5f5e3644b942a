"""What the panels share: controls that redraw, and text that stays text."""

import html
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import ipywidgets as widgets
import pandas as pd

from labutils.common.errors import LabError
from labutils.explorer.open_runs import OpenRun
from labutils.reporting.table_text import text_rows

ROWS_SHOWN = 100


def paragraphs(lines: Iterable[str], kind: str = "") -> str:
    """`kind` is a class of the style sheet, such as "warning" or "quiet"."""
    return "".join(f'<p class="{kind}">{html.escape(line)}</p>' for line in lines if line)


def html_rows(rows: Sequence[Sequence[str]]) -> str:
    header, *body = [[html.escape(cell) for cell in row] for row in rows]
    lines = [f"<tr><th>{'</th><th>'.join(header)}</th></tr>"]
    lines += [f"<tr><td>{'</td><td>'.join(row)}</td></tr>" for row in body]
    return f'<div class="lab-table"><table>{"".join(lines)}</table></div>'


def html_table(table: pd.DataFrame, title: str) -> str:
    if len(table) > ROWS_SHOWN:
        title += f" (the first {ROWS_SHOWN} of {len(table):,} rows)"
    shown = table.head(ROWS_SHOWN).astype(object)
    return paragraphs([title]) + html_rows(text_rows(shown.where(shown.notna(), "–")))


def error_text(error: Exception) -> str:
    if isinstance(error, LabError):
        return str(error)
    return f"This cannot be shown, because of a fault in the explorer ({type(error).__name__}: {error})."


class Panel:
    """Redraws when one of its controls changes. A failure's reason replaces the results, so stale ones never stay."""

    def __init__(self, controls: list[widgets.Widget], results: list[widgets.Widget]) -> None:
        self.runs: list[OpenRun] = []
        self.message = widgets.HTML()
        self.results = widgets.VBox(results)
        self._quiet = False
        row = widgets.Box(controls, layout={"flex_flow": "row wrap", "grid_gap": "0 10px"})
        self.widget = widgets.VBox([row, self.message, self.results])
        for control in controls:
            control.observe(self.refresh, [name for name in ("value", "problem") if control.has_trait(name)])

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
        try:
            with self.quietly():
                self.draw()
        except Exception as error:  # a widget's callback has nowhere else to show one
            self.message.value = paragraphs([error_text(error)], "warning")
        else:
            self.message.value = ""
        show_if(self.results, not self.message.value)

    def first_run(self) -> OpenRun:
        if not self.runs:
            raise LabError("Pick a run that can be opened, in the list on the left.")
        return self.runs[0]

    def draw(self) -> None:
        raise NotImplementedError


def show_if(widget: widgets.Widget, is_shown: bool) -> None:
    widget.layout.display = None if is_shown else "none"
