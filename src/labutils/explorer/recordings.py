"""A recording's requests as bars, and each break with its cause."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import ipywidgets as widgets
import pandas as pd

from labutils import paths, plots
from labutils.errors import LabError
from labutils.explorer.panel import LABELLED, Chart, Panel, html_table, offer, paragraphs
from labutils.traffic import findings, recordings
from labutils.traffic.audit import Audit, audit
from labutils.traffic.plots import bars


@lru_cache(maxsize=4)
def _audited(path: Path, version: int) -> Audit:
    return audit([path])


class Recordings(Panel):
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
        offer(self.recording, files)
        path = files[self.recording.value]
        found = _audited(path, path.stat().st_mtime_ns)
        breaks = {
            f"{turn.index}: {turn.cause or 'server lost it'}": turn
            for turn in found.turns
            if turn.cause or turn.server_lost
        }
        offer(self.which, breaks or ["none"])
        lines = findings.explained(breaks[self.which.value], self.show_text.value) if breaks else []
        self.detail.value = paragraphs(lines)
        header, *rows = findings.cost_rows(findings.ranked(found.turns))
        self.summary.value = (
            paragraphs([findings.overview(found.turns), " ".join(found.basis)])
            + paragraphs(found.notices[:5], plots.RED)
            + (html_table(pd.DataFrame(rows, columns=header)) if rows else "")
        )
        with self.chart.drawing() as ax:
            bars(found.turns, ax)
