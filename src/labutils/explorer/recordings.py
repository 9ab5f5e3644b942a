"""A recording's requests as bars, and each break with its cause."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import ipywidgets as widgets
import pandas as pd

from labutils.common import paths
from labutils.common.errors import LabError
from labutils.explorer.panel import LABELLED, Chart, Panel, html_table, paragraphs, set_options
from labutils.plots import style
from labutils.traffic.audit import explanations
from labutils.traffic.audit.auditor import Audit, audit
from labutils.traffic.plots import draw_request_bars
from labutils.traffic.record import recordings


@lru_cache(maxsize=4)
def _audited(path: Path, version: int) -> Audit:
    return audit([path])


class RecordingsPanel(Panel):
    def __init__(self, named: Sequence[Path] = ()) -> None:
        self._named = named
        self.recording = widgets.Dropdown(description="Recording", layout={"width": "420px"}, **LABELLED)
        self.which = widgets.Dropdown(description="Break", **LABELLED)
        self.show_text = widgets.Checkbox(description="Show prompt text", indent=False)
        self.summary, self.chart, self.detail = widgets.HTML(), Chart(), widgets.HTML()
        super().__init__([self.recording, self.which, self.show_text], [self.summary, self.chart.widget, self.detail])

    def draw(self) -> None:
        folder = paths.recordings()
        own = sorted(recordings.find(folder) if folder.is_dir() else [], key=lambda file: -file.stat().st_mtime)
        files = {str(file): file for file in self._named} | {
            str(file.relative_to(folder)): file for file in own if file.stat().st_size
        }
        if not files:
            raise LabError("There is no recording under data/recordings. Make one with `make record` or `make agents`.")
        set_options(self.recording, files)
        path = files[self.recording.value]
        found = _audited(path, path.stat().st_mtime_ns)
        breaks = {
            f"{turn.index}: {turn.cause or 'server lost it'}": turn
            for turn in found.turns
            if turn.cause or turn.server_lost
        }
        set_options(self.which, breaks or ["none"])
        lines = explanations.break_lines(breaks[self.which.value], self.show_text.value) if breaks else []
        self.detail.value = paragraphs(lines)
        header, *rows = explanations.cost_rows(explanations.costs_by_cause(found.turns))
        self.summary.value = (
            paragraphs([explanations.overview_text(found.turns), " ".join(found.basis)])
            + paragraphs(found.notices[:5], style.RED)
            + (html_table(pd.DataFrame(rows, columns=header)) if rows else "")
        )
        with self.chart.drawing() as ax:
            draw_request_bars(found.turns, ax)
