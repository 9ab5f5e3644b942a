"""A list of runs above the panels. Only the panel in view is drawn."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ipywidgets as widgets
from IPython.display import display

from labutils.common import paths
from labutils.common.errors import LabError
from labutils.common.paths import RUNS_GIVEN
from labutils.explorer.browse import BrowsePanel
from labutils.explorer.live import LivePanel
from labutils.explorer.panel import paragraphs, saved_run
from labutils.explorer.recordings import RecordingsPanel
from labutils.explorer.what_if import WhatIfPanel
from labutils.plots import style
from labutils.runs.description import run_facts
from labutils.runs.saved_run import SavedRun, list_runs
from labutils.traffic.record.recordings import is_recording


class Explorer:
    """Offers `runs` (folders, zips or recordings), then those under data/, newest first, then the reference run."""

    def __init__(self, runs: Sequence[str | Path] = ()) -> None:
        import scipy.optimize  # noqa: F401  now, and not in the middle of the first click on What if

        given = [*runs, *filter(None, os.environ.get(RUNS_GIVEN, "").split("\n"))]
        named = [paths.resolve(run).absolute() for run in given]
        self._paths: dict[str, Path] = {}
        for path in dict.fromkeys([*(path for path in named if not is_recording(path)), *list_runs()]):
            self._paths[f"{path.name} ({len(self._paths) + 1})" if path.name in self._paths else path.name] = path
        names = list(self._paths)
        self.picker = widgets.SelectMultiple(options=names, value=names[:1], rows=6, layout={"min_width": "240px"})
        self.about = widgets.HTML(layout={"margin": "0 0 0 12px"})
        self.recordings = RecordingsPanel(list(filter(is_recording, named)))
        self.browse, self.what_if, self.live = BrowsePanel(), WhatIfPanel(), LivePanel()
        self._panels = self.browse, self.what_if, self.live, self.recordings
        titles = ["Browse", "What if", "Try it live", "Recordings"]
        self.tabs = widgets.Tab([panel.widget for panel in self._panels], titles=titles)
        self.tabs.selected_index = 3 if any(map(is_recording, named)) else 0
        self.widget = widgets.VBox([widgets.HBox([self.picker, self.about]), self.tabs])
        self.picker.observe(self._show, "value")
        self.tabs.observe(self._show, "selected_index")
        self._show()

    def _show(self, _: Any = None) -> None:
        runs: list[SavedRun] = []
        about = ""
        for name in self.picker.value:
            try:
                run = saved_run(self._paths[name])
            except LabError as error:
                about += paragraphs([str(error)], style.RED)
                continue
            run.name = name
            runs.append(run)
            facts = "; ".join(f"{label}: {value}" for label, value in run_facts(run.manifest).items())
            about += paragraphs([f"{name}. {facts}.", *run.manifest.cuts]) + paragraphs(run.problems, style.RED)
        self.about.value = about
        panel = self._panels[self.tabs.selected_index or 0]
        panel.runs = runs
        panel.refresh()

    def _ipython_display_(self) -> None:
        display(self.widget)
