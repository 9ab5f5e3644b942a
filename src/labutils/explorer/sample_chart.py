"""The chart of one experiment's samples and their medians. Colour stands for the case, and shape for the run."""

import html
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from labutils.analysis.claims import published
from labutils.common.colors import PALETTE
from labutils.explorer.medians import SIGNALS, SWEPT, Grouped
from labutils.explorer.widgets import Chart

Trace = dict[str, Any]

MOST_DOTS = 400  # a browser draws more than these too slowly
TALL = 400
MOST_MARKS = 25  # on one line; the points between them can still be pointed at
ARTICLE_1 = "published: article 1, 13,220 tokens, qwen3:4b on an Apple M5"
_GREY = "#888888"
_DASHES = ["solid", "dash", "dot", "dashdot", "longdash"]
_SHAPES = ["circle", "square", "triangle-up", "x", "star", "cross", "triangle-down", "pentagon", "hourglass", "bowtie"]


@dataclass(frozen=True)
class Look:
    log_values: bool = True
    log_sweep: bool = False
    published: bool = True


def published_values(grouped: Grouped, signal: str) -> dict[str, tuple[int, float]]:
    """Return article 1's tokens and value for each case, where they can be set beside these samples."""
    if signal not in ("prefill_s", "prompt_tokens") or grouped.swept not in (None, "length"):
        return {}
    cases = set(grouped.samples.case)
    return {
        case: (tokens, seconds if signal == "prefill_s" else tokens)
        for case, (tokens, seconds) in published().cases.items()
        if case in cases
    }


class SampleChart:
    def __init__(self, grouped: Grouped, signal: str, look: Look, cases: list[str]) -> None:
        """`cases` are all of the experiment's, so that one keeps its colour when the others are filtered out."""
        self._grouped, self._signal, self._look = grouped, signal, look
        self._samples = grouped.samples.dropna(subset=signal)
        self.medians = grouped.medians(signal)
        self._colors = {case: PALETTE[index % len(PALETTE)] for index, case in enumerate(cases)}
        self._runs = list(self.medians.run.unique())
        self._shapes = {run: _shape(index) for index, run in enumerate(self._runs)}
        self._published = published_values(grouped, signal) if look.published else {}
        self._has_dots = len(self.medians) < len(self._samples) <= MOST_DOTS

    def draw(self, chart: Chart, title: str) -> None:
        values = _axis(SIGNALS[self._signal], self._samples[self._signal], self._look.log_values)
        swept = self._grouped.swept
        if swept and self.medians[swept].notna().any():
            along = _axis(html.escape(SWEPT.get(swept, swept)), self._samples[swept], self._look.log_sweep)
            data = [*self._lines(swept), *self._run_legend()]
            chart.show(html.escape(title), data, xaxis=along | {"rangemode": "normal"}, yaxis=values)
            return
        rows = list(self._row_names(self.medians).unique())
        ticks = {"tickvals": list(range(len(rows))), "ticktext": list(map(html.escape, rows))}
        data = [*self._rows(rows), *self._run_legend()]
        height = max(300, 130 + len(rows) * (18 if len(self._runs) == 1 else 26))
        layout = {"xaxis": values, "yaxis": ticks | {"range": [len(rows) - 0.5, -0.5]}}
        if height > TALL:  # its foot is out of view
            layout["legend"] = {"orientation": "h", "y": 1, "yanchor": "bottom"}
            layout["margin"], height = {"l": 10, "r": 10, "t": 100, "b": 10}, height + 40
        chart.show(html.escape(title), data, height, **layout)

    @property
    def key(self) -> str:
        """How to read the marks."""
        if self._has_dots:
            text = "Large marks are medians, and faint ones are single requests."
        elif len(self.medians) < len(self._samples):
            text = "The chart shows medians. There are too many single requests to draw at once."
        else:
            text = "Each point is a single request."
        if self._published:
            text += " Diamonds are article 1's values, for its 13,220 tokens."
        return text

    def _row_names(self, table: pd.DataFrame) -> pd.Series:
        """Name each row by its case or, where the cases come in many variants, by the variant alone."""
        names = table.case.where(table.variant == "", table.case + ", " + table.variant)
        return names.where(~table.variant.isin(self._variants_with_one_row), table.variant)

    @cached_property
    def _variants_with_one_row(self) -> list[str]:
        cases = self.medians[self.medians.variant != ""].groupby("variant").case.nunique()
        return list(cases.index[cases > 1]) if len(cases) > len(self._colors) else []

    def _rows(self, rows: list[str]) -> Iterator[Trace]:
        offsets = np.linspace(-0.35, 0.35, len(self._runs) + 2)[1:-1]

        def places(table: pd.DataFrame) -> list[float]:
            row = self._row_names(table).map({name: index for index, name in enumerate(rows)})
            return (row + table.run.map(dict(zip(self._runs, offsets, strict=True)))).tolist()

        for case, medians in self.medians.groupby("case", sort=False):
            if self._has_dots:
                dots = self._samples[self._samples.case == case]
                yield self._dots(dots) | {"x": dots[self._signal].tolist(), "y": places(dots)}
            yield self._marks(medians, case) | {"x": medians["median"].tolist(), "y": places(medians)}
        named = list(zip(self.medians.case, self._row_names(self.medians), strict=True))
        theirs = {name: self._published[case][1] for case, name in named if case in self._published}
        if theirs:
            yield _diamonds(list(theirs.values()), [rows.index(name) for name in theirs], theirs)

    def _lines(self, swept: str) -> Iterator[Trace]:
        variants = list(self.medians.variant.unique())
        ends = [self.medians[swept].min(), self.medians[swept].max()]
        for (case, variant), medians in self.medians.groupby(["case", "variant"], sort=False):
            dash = variants.index(variant) + list(self._colors).index(case) // len(PALETTE)  # colours can run out
            line = {"color": self._colors[case], "width": 1.5, "dash": _DASHES[dash % len(_DASHES)]}
            if medians[swept].isna().any():  # such a request has no place on the axis, so it is a level line
                level = medians[medians[swept].isna()]
                medians = pd.concat([medians.dropna(subset=swept), *(level.assign(**{swept: end}) for end in ends)])
                line["dash"] = "dot"
            elif self._has_dots:
                dots = self._samples[(self._samples.case == case) & (self._samples.variant == variant)]
                yield self._dots(dots) | {"x": dots[swept].tolist(), "y": dots[self._signal].tolist()}
            medians = medians.sort_values(["run", swept])
            marks = self._marks(medians, f"{case}, {variant}" if variant else case)
            if medians[swept].nunique() > MOST_MARKS:
                marks["marker"] |= {"size": 7, "maxdisplayed": MOST_MARKS}
            points = {"x": medians[swept].tolist(), "y": medians["median"].tolist()}
            yield marks | points
            starts = np.flatnonzero(medians.run != medians.run.shift())[1:]  # a gap there keeps two runs' lines apart
            gapped = {
                axis: np.insert(np.array(values, float), starts, np.nan).tolist() for axis, values in points.items()
            }
            yield gapped | {
                "mode": "lines",
                "line": line,
                "hoverinfo": "skip",
                "legendgroup": html.escape(case),
                "showlegend": False,
            }
        if self._published:
            tokens, values = map(list, zip(*self._published.values(), strict=True))
            yield _diamonds(tokens, values, dict(zip(self._published, values, strict=True)))

    def _marks(self, medians: pd.DataFrame, name: str) -> Trace:
        details = "median %{customdata[0]:,.5~r} of %{customdata[3]}"
        details += " (range %{customdata[1]:,.5~r} to %{customdata[2]:,.5~r})"
        trace = self._trace(medians, ["median", "min", "max", "count"], details)
        trace["marker"] |= {"size": 10, "line": {"color": "white", "width": 0.5}}
        return trace | {"name": html.escape(name), "showlegend": True}

    def _dots(self, samples: pd.DataFrame) -> Trace:
        trace = self._trace(samples, [self._signal, "repeat"], "%{customdata[0]:,.5~r} in repeat %{customdata[1]}")
        trace["marker"] |= {"size": 6, "opacity": 0.35}
        return trace

    def _trace(self, table: pd.DataFrame, columns: list[str], details: str) -> Trace:
        case, swept = table.case.iloc[0], self._grouped.swept
        place = f"<br>{html.escape(swept)}: %{{x:,}}" if swept and self.medians[swept].notna().any() else ""
        named = zip(table.run.tolist(), table.variant.tolist(), table.prompt_tokens.tolist(), strict=True)
        return {
            "mode": "markers",
            "cliponaxis": False,
            "marker": {"color": self._colors[case], "symbol": [self._shapes[run] for run in table.run.tolist()]},
            "legendgroup": html.escape(case),
            "showlegend": False,
            "text": [
                html.escape(f"{case}{variant and ', '}{variant} ({run}, {size:,.0f} tokens)")
                for run, variant, size in named
            ],
            "customdata": table[columns].to_numpy(float).tolist(),
            "hovertemplate": f"%{{text}}{place}<br>{SIGNALS[self._signal]}: {details}<extra></extra>",
        }

    def _run_legend(self) -> Iterator[Trace]:
        sizes = self.medians.groupby("run").prompt_tokens.agg(["min", "max"])
        models = self._samples.groupby("run").model.unique()
        for run in self._runs:
            low, high = sizes.loc[run]
            size = f"{low:,.0f}" if high < 1.01 * low else f"{low:,.0f} to {high:,.0f}"
            marker = {"color": _GREY, "symbol": self._shapes[run], "size": 9}
            name = html.escape(f"measured: {run}, {size} tokens, {' and '.join(models[run])}")
            yield {"x": [None], "y": [None], "mode": "markers", "marker": marker, "name": name, "legendrank": 2_000}


def _shape(index: int) -> str:
    return _SHAPES[index % len(_SHAPES)] + ("-open" if index // len(_SHAPES) % 2 else "")


def _diamonds(x: list[Any], y: list[Any], by_case: dict[str, float]) -> Trace:
    return {
        "x": x,
        "y": y,
        "mode": "markers",
        "name": ARTICLE_1,
        "legendrank": 3_000,
        "marker": {"symbol": "diamond-open", "size": 11, "color": _GREY, "line": {"width": 2}},
        "text": [html.escape(f"{case}: {value:,}") for case, value in by_case.items()],
        "hovertemplate": f"{ARTICLE_1}<br>%{{text}}<extra></extra>",
    }


def _axis(title: str, values: pd.Series, wants_log: bool) -> dict[str, Any]:
    axis: dict[str, Any] = {"title": {"text": title}, "tickformat": ",~r"}
    if not (wants_log and values.min() > 0):  # a logarithmic axis would silently drop zeros
        return axis | {"type": "linear", "rangemode": "tozero"}
    if values.max() > 300 * values.min():
        axis["dtick"] = 1  # a label for each power of ten
    elif values.max() > 5 * values.min():
        axis["dtick"] = "D2"  # and for 2 and 5 times that
    return axis | {"type": "log"}
