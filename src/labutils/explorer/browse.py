"""The raw samples behind every median."""

import time

import ipywidgets as widgets
import pandas as pd

from labutils.common import paths
from labutils.common.errors import LabError
from labutils.common.files import write_whole
from labutils.explorer.medians import SIGNALS, Grouped, for_reading, group
from labutils.explorer.open_runs import Experiment, OpenRun
from labutils.explorer.panel import Panel, html_table, paragraphs, show_if
from labutils.explorer.sample_chart import Look, SampleChart, published_values
from labutils.explorer.widgets import LABELLED, Chart, set_options
from labutils.reporting.table_text import csv_bytes

_WHY_ABSENT = {
    "prefill_s": "the server has no prefill timer. The signal “caller's wait” has its times",
    "cached_reported": "the server did not report how many tokens it reused. The signal “cached tokens, expected” has "
    "the number that the prompts allow",
}


class BrowsePanel(Panel):
    def __init__(self) -> None:
        def menu(name: str, width: str = "290px") -> widgets.Dropdown:
            return widgets.Dropdown(description=name, layout={"width": width}, **LABELLED)

        def box(name: str, value: bool = False) -> widgets.Checkbox:
            return widgets.Checkbox(value, description=name, indent=False, layout={"width": "auto"})

        self.experiment, self.signal = menu("Experiment", "98%"), menu("Signal")
        set_options(self.signal, {label: name for name, label in SIGNALS.items()})
        self.case, self.sort = menu("Case"), menu("Sort by")
        self.descending, self.clean_only = box("descending"), box("hide disturbed trials")
        self.log_values, self.log_sweep = box("log scale", True), box("log scale across")
        self.overlay = box("article 1's values", True)
        self.about, self.chart, self.tables, self.saved = widgets.HTML(), Chart(), widgets.HTML(), widgets.HTML()
        self.shown = pd.DataFrame()
        self.export_csv, self.export_png = (widgets.Button(description=f"Export {kind}") for kind in ("CSV", "PNG"))
        self.export_csv.on_click(lambda _: self._export("csv", csv_bytes(self.shown)))
        self.export_png.on_click(lambda _: self.chart.ask_for_png())
        self.chart.on_png(lambda picture: self._export("png", picture))
        menus = [self.experiment, self.signal, self.case, self.sort]
        boxes = [self.descending, self.clean_only, self.log_values, self.log_sweep, self.overlay]
        exports = widgets.HBox([self.export_csv, self.export_png, self.saved])
        super().__init__([*menus, *boxes], [self.about, self.chart, exports, self.tables])

    def choose(self, experiment: str) -> None:
        """Show all of one experiment at the next redraw."""
        with self.quietly():
            self._offer_experiments()
            self.experiment.value = experiment
            set_options(self.case, {"all": ""})

    def draw(self) -> None:
        experiment = self._offer_experiments()[self.experiment.value]
        runs = [run for run in self.runs if self.experiment.value in run.notebooks]
        everything = pd.concat([run.samples(self.experiment.value) for run in runs], ignore_index=True)
        cases = list(everything.case.unique())
        set_options(self.case, {"all cases": ""} | {case: case for case in cases})
        grouped, signal = group(self._filtered(everything), runs), self.signal.value
        table = self._sorted(grouped)

        self.overlay.disabled, self.log_sweep.disabled = not published_values(grouped, signal), not grouped.swept
        has_values = bool(grouped.samples[signal].notna().any())
        self.log_values.disabled = not grouped.samples[signal].min() > 0  # zero has no place on such a scale
        about, tables = experiment.about, html_table(for_reading(table), "The samples")
        if has_values:
            look = Look(self.log_values.value, self.log_sweep.value, self.overlay.value)
            chart = SampleChart(grouped, signal, look, cases)
            chart.draw(self.chart, experiment.title)
            about += f" {chart.key}"
            tables = html_table(for_reading(chart.medians), f"Medians of {SIGNALS[signal]}") + tables
        show_if(self.chart, has_values)
        self.export_png.disabled = not has_values
        self.about.value = paragraphs([about]) + paragraphs(self._absences(grouped.samples, runs), "warning")
        self.tables.value, self.saved.value = tables, ""

    def _offer_experiments(self) -> dict[str, Experiment]:
        self.first_run()
        experiments: dict[str, Experiment] = {}
        for run in self.runs:
            if not run.notebooks.keys() <= experiments.keys():
                for name, experiment in run.experiments.items():
                    experiments.setdefault(name, experiment)
        if not experiments:
            raise LabError(
                "No notebook of this run has findings, so none of its trials count yet. See the notes on the left."
            )
        options: dict[str, str] = {}
        for name, experiment in experiments.items():
            options[f"{experiment.title} ({name})" if experiment.title in options else experiment.title] = name
        set_options(self.experiment, options)
        return experiments

    def _filtered(self, samples: pd.DataFrame) -> pd.DataFrame:
        if self.case.value:
            samples = samples[samples.case == self.case.value]
        if not self.clean_only.value:
            return samples
        if samples.disturbed.all():
            raise LabError("Every one of these trials was disturbed. Untick “hide disturbed trials” to see them.")
        return samples[~samples.disturbed]

    def _sorted(self, grouped: Grouped) -> pd.DataFrame:
        """Return the table of samples in the chosen order, and keep all their columns in that order for an export."""
        table = grouped.table()
        set_options(self.sort, {"order sent": ""} | {SIGNALS.get(name, name): name for name in table})
        if self.sort.value:
            # A user's tag can hold both numbers and text, which have no order between them.
            column = table[self.sort.value]
            column = column.map(str, na_action="ignore") if column.dtype == object else column
            table = table.loc[column.sort_values(ascending=not self.descending.value, kind="stable").index]
        elif self.descending.value:
            table = table[::-1]
        self.shown = grouped.samples.loc[table.index].drop(columns="variant").rename(columns={"variant_tag": "variant"})
        return table

    def _absences(self, samples: pd.DataFrame, runs: list[OpenRun]) -> list[str]:
        """Say which of the picked runs, or which part of one, is not in the chart, and why."""
        signal, lines = self.signal.value, []
        if without := [run.name for run in self.runs if self.experiment.value not in run.notebooks]:
            lines.append(f"This experiment is not in {', '.join(without)}.")
        present = set(samples.run)
        if hidden := [run.name for run in runs if run.name not in present]:
            lines.append(f"The chosen case, or hiding disturbed trials, leaves nothing of {', '.join(hidden)}.")
        lacking = samples.run[samples[signal].isna()]
        if len(lacking):
            names = ", ".join(lacking.unique())
            lines.append(f"{len(lacking):,} of these requests, in {names}, cannot be drawn: {_WHY_ABSENT[signal]}.")
        return lines

    def _export(self, suffix: str, content: bytes) -> None:
        name = "".join(letter for letter in self.experiment.value if letter.isalnum() or letter == "_")
        target = paths.reports() / "exports" / f"{name}-{time.strftime('%Y%m%d-%H%M%S')}.{suffix}"
        try:
            write_whole(target, content)
        except OSError as error:
            self.saved.value = paragraphs([f"Not saved: {error}"], "warning")
        else:
            self.saved.value = paragraphs([f"Saved {target.relative_to(paths.workspace())}"])
