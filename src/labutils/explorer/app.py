"""A list of runs beside the panels. Only the panel in view is drawn."""

import gc
import importlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ipywidgets as widgets
from IPython.display import display

from labutils.common import paths
from labutils.common.paths import RUNS_GIVEN
from labutils.explorer.browse import BrowsePanel
from labutils.explorer.findings import FindingsPanel
from labutils.explorer.live import LivePanel
from labutils.explorer.open_runs import OpenRun, open_run_at
from labutils.explorer.panel import Panel, error_text, paragraphs
from labutils.explorer.recordings import RecordingsPanel
from labutils.explorer.what_if import WhatIfPanel
from labutils.explorer.widgets import PageRules, load_plotly
from labutils.runs.description import model_notices, run_facts
from labutils.runs.saved_run import PASSED_OVER, list_runs
from labutils.traffic.record.recordings import is_recording


class Explorer:
    """Offers `runs` (folders, zips or recordings), then those under data/, newest first, then the reference run."""

    def __init__(self, runs: Sequence[str | Path] = ()) -> None:
        given = [*runs, *filter(None, os.environ.get(RUNS_GIVEN, "").split("\n"))]
        named = [paths.resolve(run).absolute() for run in given]
        named_recordings = list(filter(is_recording, named))
        self._paths: dict[str, Path] = {}
        for path in dict.fromkeys([*(path for path in named if path not in named_recordings), *list_runs()]):
            self._paths[f"{path.name} ({len(self._paths) + 1})" if path.name in self._paths else path.name] = path
        self._opening, self._passed_over = self._first_readable()

        self.picker = widgets.SelectMultiple(
            options=list(self._paths), value=self._opening, rows=min(6, len(self._paths) + 1), layout={"width": "auto"}
        )
        self.about = widgets.HTML().add_class("lab-about")
        self.findings, self.browse = FindingsPanel(self._browse), BrowsePanel()
        self.what_if, self.live, self.recordings = WhatIfPanel(), LivePanel(), RecordingsPanel(named_recordings)
        self._panels: list[Panel] = [self.findings, self.browse, self.what_if, self.live, self.recordings]
        self.tabs = widgets.Tab(
            [panel.widget for panel in self._panels],
            titles=["Findings", "Browse", "What if", "Try it live", "Recordings"],
            layout={"flex": "1", "min_width": "0"},
        )
        if named_recordings:
            self.open(self.recordings)
        hint = widgets.HTML("<b>Runs</b> <span class='quiet'>(hold ⌘ or Ctrl for several)</span>")
        side = widgets.VBox([hint, self.picker, self.about], layout={"width": "210px", "flex": "none"})
        page = PageRules()
        page.on_msg(_load_the_rest)
        self.widget = widgets.HBox([page, side, self.tabs]).add_class("lab-explorer")
        self.picker.observe(self._show, "value")
        self.tabs.observe(self._show, "selected_index")
        self._show()

    def open(self, panel: Panel) -> None:
        self.tabs.selected_index = self._panels.index(panel)

    def _browse(self, experiment: str) -> None:
        self.browse.runs = self.findings.runs
        self.browse.choose(experiment)
        self.open(self.browse)

    def _first_readable(self) -> tuple[tuple[str, ...], list[str]]:
        """Return the run to open on, and a notice for each that was passed over."""
        notices = []
        for name, path in self._paths.items():
            try:
                open_run_at(path, name)
            except Exception as error:
                notices.append(f"{PASSED_OVER} {error_text(error)}")
            else:
                return (name,), notices
        return (), notices

    def _show(self, _: Any = None) -> None:
        runs: list[OpenRun] = []
        about = paragraphs(self._passed_over, "warning") if self.picker.value == self._opening else ""
        for name in self.picker.value:
            try:
                runs.append(open_run_at(self._paths[name], name))
                about += _about(runs[-1])
            except Exception as error:
                about += paragraphs([error_text(error)], "warning")
        self.about.value = about
        panel = self._panels[self.tabs.selected_index or 0]
        panel.runs = runs
        panel.refresh()

    def _ipython_display_(self) -> None:
        display(self.widget)


def _load_the_rest(*_: Any) -> None:
    """The first screen needs neither of these, so they load while it is being read."""
    load_plotly()
    importlib.import_module("scipy.optimize")
    gc.freeze()  # or a full collection over all that was imported stalls a click now and then


def _without_repeats(problems: list[str]) -> list[str]:
    """Name together the notebooks that are missing for one reason."""
    by_reason: dict[str, list[str]] = {}
    others = []
    for problem in problems:
        notebook, is_missing, reason = problem.partition(" is missing. ")
        if is_missing:
            by_reason.setdefault(reason, []).append(notebook)
        else:
            others.append(problem)
    return [f"Missing: {', '.join(notebooks)}. {reason}" for reason, notebooks in by_reason.items()] + others


def _about(run: OpenRun) -> str:
    manifest = run.saved.manifest
    facts = [f"{label}: {value}" for label, value in run_facts(manifest).items()]
    return (
        paragraphs([run.name], "lab-run")
        + paragraphs(_without_repeats(run.saved.problems), "warning")
        + paragraphs([*manifest.cuts, *model_notices(manifest), *facts], "quiet")
    )
