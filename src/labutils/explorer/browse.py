"""The raw samples behind every median."""

import time
from typing import Any

import ipywidgets as widgets
import pandas as pd
from matplotlib.axes import Axes

from labutils.analysis.claims import published
from labutils.common import paths
from labutils.common.errors import LabError
from labutils.common.files import write_whole
from labutils.explorer.panel import LABELLED, Chart, Panel, html_table, paragraphs, set_options
from labutils.plots import style
from labutils.reporting.table_text import csv_bytes
from labutils.runs.samples import RUN_COLUMNS, SAMPLE_COLUMNS

ALL = "all"
ROWS_SHOWN = 100
SIGNALS = {
    "server's prefill time (s)": "prefill_s",
    "caller's wait (s)": "wait_s",
    "prompt tokens": "prompt_tokens",
    "cached tokens, reported": "cached_reported",
    "cached tokens, expected": "cached_expected",
}
SWEPT = {
    "length": "prompt length (tokens)",
    "position": "position of the edit (share of the prompt)",
    "turn": "turn",
    "step": "step",
    "max_output": "output tokens allowed",
}


class BrowsePanel(Panel):
    def __init__(self) -> None:
        def menu(name: str, **more: Any) -> widgets.Dropdown:
            return widgets.Dropdown(description=name, layout={"width": "270px"}, **LABELLED, **more)

        def box(name: str, value: bool = False) -> widgets.Checkbox:
            return widgets.Checkbox(value, description=name, indent=False, layout={"width": "auto"})

        self.experiment, self.signal = menu("Experiment"), menu("Signal", options=SIGNALS)
        self.case, self.sort = menu("Case"), menu("Sort by")
        self.descending, self.clean_only = box("descending"), box("hide disturbed trials")
        self.log_x, self.log_y, self.overlay = box("log x"), box("log y", True), box("articles' values", True)
        self.chart, self.tables, self.saved = Chart(), widgets.HTML(), widgets.HTML()
        self.shown = pd.DataFrame()
        self.export_csv, self.export_png = (widgets.Button(description=f"Export {kind}") for kind in ("CSV", "PNG"))
        self.export_csv.on_click(lambda _: self._export("csv", csv_bytes(self.shown)))
        self.export_png.on_click(lambda _: self._export("png", bytes(self.chart.widget.value)))
        menus = [self.experiment, self.signal, self.case, self.sort]
        boxes = [self.descending, self.clean_only, self.log_x, self.log_y, self.overlay]
        exports = widgets.HBox([self.export_csv, self.export_png, self.saved])
        super().__init__([*menus, *boxes], [self.chart.widget, exports, self.tables])

    def _samples(self) -> pd.DataFrame:
        held = {run.name: dict.fromkeys(trial.experiment for trial in run.records) for run in self.runs}
        if not any(held.values()):
            raise LabError("Pick a run that has finished trials.")
        set_options(self.experiment, dict.fromkeys(name for names in held.values() for name in names))
        name = self.experiment.value
        samples = pd.concat(
            [run.experiment(name).assign(run=run.name) for run in self.runs if name in held[run.name]],
            ignore_index=True,
        )
        set_options(self.case, [ALL, *samples.case.unique()])
        if self.case.value != ALL:
            samples = samples[samples.case == self.case.value]
        return samples[~samples.disturbed] if self.clean_only.value else samples

    def draw(self) -> None:
        samples, signal = self._samples(), self.signal.value
        if samples[signal].isna().all():
            raise LabError(f"These samples hold no {self.signal.label}. Pick another signal.")
        swept = next((name for name in SWEPT if name in samples), None)
        # A median must not span trials that had other parameters or another endpoint.
        trials = [trial for run in self.runs for trial in run.records if trial.experiment == self.experiment.value]
        settings = {"endpoint", "trial_status", *(name for trial in trials for name in trial.parameters)} & set(
            samples
        ) - {swept}
        varied = [name for name in sorted(settings) if samples.groupby("run")[name].nunique().max() > 1]
        if samples.groupby(["run", *varied], dropna=False).parameters.nunique().max() > 1:
            varied.append("parameters")
        keys = ["run", *varied, "case", *filter(None, [swept])]
        medians = (
            samples.groupby(keys, sort=False, dropna=False)[signal].agg(["median", "min", "max", "count"]).reset_index()
        )
        own = [name for name in samples if name not in (*SAMPLE_COLUMNS, *RUN_COLUMNS, *keys)]
        columns = [*keys, "repeat", *SIGNALS.values(), "disturbed", *own]
        set_options(self.sort, ["order sent", *columns])
        if self.sort.value in columns:
            samples = samples.sort_values(self.sort.value, ascending=not self.descending.value, kind="stable")
        elif self.descending.value:
            samples = samples[::-1]
        self.shown = samples

        with self.chart.drawing() as ax:
            self._plot(ax, samples, medians, swept, varied)
        self.saved.value = ""
        self.tables.value = (
            paragraphs([f"Medians of {self.signal.label}{_first_of(medians)}"])
            + html_table(medians.head(ROWS_SHOWN))
            + paragraphs([f"The {len(samples):,} samples behind them{_first_of(samples)}"])
            + html_table(samples[columns].head(ROWS_SHOWN))
        )

    def _plot(
        self, ax: Axes, samples: pd.DataFrame, medians: pd.DataFrame, swept: str | None, varied: list[str]
    ) -> None:
        signal, cases = self.signal.value, sorted(samples.case.unique())
        several = samples.run.nunique() > 1
        series = ["run", *varied, *(["case"] if swept else [])]

        def place(rows: pd.DataFrame, index: int) -> pd.Series:
            return rows[swept] if swept else rows.case.map(cases.index) + 0.08 * index

        raw = dict(iter(samples.groupby(series)))
        for index, (key, middle) in enumerate(medians.sort_values(swept or "case").groupby(series)):
            color, marker, dashes = style.SERIES[index % len(style.SERIES)]
            label = ", ".join(map(str, key[1:] if key[1:] and not several else key))
            ax.plot(place(raw[key], index), raw[key][signal], ".", color=color, alpha=0.35)
            look: dict[str, Any] = {
                "linestyle": dashes if swept else "none",
                "markersize": 3 if len(middle) > 20 else 7,
            }
            ax.plot(place(middle, index), middle["median"], color=color, marker=marker, label=label[:44], **look)

        theirs = {case: values for case, values in published().cases.items() if case in cases}
        comparable = bool(theirs) and signal in ("prefill_s", "prompt_tokens") and swept in (None, "length")
        self.overlay.disabled, self.log_x.disabled = not comparable, not swept
        if comparable and self.overlay.value:
            x = [tokens if swept else cases.index(case) - 0.1 for case, (tokens, _) in theirs.items()]
            y = [seconds if signal == "prefill_s" else tokens for tokens, seconds in theirs.values()]
            ax.plot(x, y, label="published (Apple M5, qwen3:4b)", **style.PUBLISHED)

        # A logarithmic axis would silently drop zeros.
        if self.log_y.value and samples[signal].min() > 0:
            ax.set_yscale("log")
        if swept and self.log_x.value:
            if samples[swept].min() > 0:
                ax.set_xscale("log")
            else:
                ax.set_xscale("symlog", linthresh=0.1)
        ax.set(title=f"{self.experiment.value}: medians and samples", ylabel=self.signal.label)
        ax.set_xlabel(SWEPT[swept] if swept else "case")
        style.plain_ticks(ax.yaxis)
        if swept:
            style.plain_ticks(ax.xaxis)
        else:
            ax.set_xticks(range(len(cases)), cases)
            ax.set_xlim(-0.5, len(cases) - 0.5)

    def _export(self, suffix: str, content: bytes) -> None:
        name = "".join(letter for letter in self.experiment.value if letter.isalnum() or letter == "_")
        target = paths.reports() / "exports" / f"{name}-{time.strftime('%Y%m%d-%H%M%S')}.{suffix}"
        try:
            write_whole(target, content)
        except OSError as error:
            self.saved.value = paragraphs([f"Not saved: {error}"], style.RED)
        else:
            self.saved.value = paragraphs([f"Saved {target.relative_to(paths.workspace())}"])


def _first_of(rows: pd.DataFrame) -> str:
    return f" (the first {ROWS_SHOWN} of {len(rows):,}; the CSV has every sample)" if len(rows) > ROWS_SHOWN else ""
