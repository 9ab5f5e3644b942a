"""Sliders over the cost model of the chosen run."""

from dataclasses import asdict
from typing import Any

import ipywidgets as widgets
import pandas as pd

from labutils import tables
from labutils.analysis import what_if
from labutils.analysis.cost_model import POOR_FIT, CostModel
from labutils.common.errors import LabError
from labutils.explorer.panel import LABELLED, Chart, Panel, html_table, paragraphs, set_options
from labutils.plots import style
from labutils.stats import NO_HIT, format_quantity


class WhatIfPanel(Panel):
    def __init__(self) -> None:
        def slider(name: str, low: int, high: int, step: int = 1) -> widgets.IntSlider:
            return widgets.IntSlider(min=low, max=high, step=step, description=name, readout_format=",d", **look)

        look: dict[str, Any] = {"layout": {"width": "460px"}, "style": {"description_width": "205px"}}
        self.sliders = {
            "length": slider("Conversation length (tokens)", 1_000, 260_000, 10),
            "head": slider("First request (tokens)", 100, 50_000, 10),
            "turn_tokens": slider("Tokens per turn", 50, 5_000, 10),
            "first_break": slider("First break at turn (0: none)", 0, 400),
            "break_every": slider("Then every N turns (0: never)", 0, 200),
            "position": widgets.FloatSlider(
                max=1, step=0.0005, description="Break position (0%: head)", readout_format=".1%", **look
            ),
        }
        self.model = widgets.Dropdown(description="Model", **LABELLED)
        self.presets = {name: widgets.Button(description=name) for name in what_if.PRESETS}
        for button in self.presets.values():
            button.on_click(lambda clicked: self.show(what_if.PRESETS[clicked.description]))
        self.summary, self.chart = widgets.HTML(), Chart()
        self._fits: dict[tuple[str, int, str], CostModel] = {}
        presets = widgets.HBox(list(self.presets.values()))
        super().__init__([self.model, presets, *self.sliders.values()], [self.summary, self.chart.widget])
        with self.quietly():
            self.show(what_if.PRESETS["92% cached"])

    def show(self, conversation: what_if.PlannedConversation) -> None:
        with self.quietly():
            for name, value in asdict(conversation).items():
                self.sliders[name].value = value
        self.refresh()

    def draw(self) -> None:
        if not self.runs or not self.runs[0].records:
            raise LabError("Pick a run that has finished trials.")
        run = self.runs[0]
        set_options(self.model, dict.fromkeys(model.name for model in run.manifest.models.values()))
        key = (str(run.folder), len(run.records), self.model.value)
        if key not in self._fits:
            self._fits[key] = tables.waiting_model(run.samples, self.model.value)
        cost = self._fits[key]
        turns = what_if.predict(
            cost, what_if.PlannedConversation(**{name: slider.value for name, slider in self.sliders.items()})
        )

        sent, seconds = turns.prompt_tokens.sum(), [turns.predicted_s.sum(), turns.clean_predicted_s.sum()]
        table = {
            "": [f"breaks in {turns.broken.sum()} of {len(turns)} turns", "no break"],
            "hit rate, expected": [f"{turns[name].sum() / sent:.1%}" for name in turns.filter(like="cached_expected")],
            "seconds waited, predicted": seconds,
            "÷ no break": [f"{format_quantity(total / seconds[1])}×" for total in seconds],
        }
        cautions = []
        if turns.extrapolated.any():
            cautions.append(f"Extrapolating: this run measured {self.model.value} only up to {cost.longest:,} tokens.")
        if cost.error > POOR_FIT:
            cautions.append(
                f"The cost model fits this run poorly (errors up to {cost.error:.0%}); take it as a sketch."
            )
        if run.outcomes["speedup"].verdict == "not_reproduced":
            cautions.append(NO_HIT)
        source = f"Predicted from {run.name}, not measured. Waits are to the first token."
        self.summary.value = html_table(pd.DataFrame(table)) + paragraphs([source]) + paragraphs(cautions, style.RED)

        with self.chart.drawing() as ax:
            ax.plot(turns.turn, turns.predicted_s.cumsum(), color=style.RED, label="with the breaks, predicted")
            ax.plot(turns.turn, turns.clean_predicted_s.cumsum(), "--", color=style.BLUE, label="no break, predicted")
            if turns.extrapolated.any():
                first = turns.turn[turns.extrapolated].iloc[0]
                ax.axvspan(first - 0.5, len(turns) + 0.5, color="0.93", zorder=0, label="extrapolated")
            title = f"The breaks add {format_quantity(seconds[0] - seconds[1], 's')} of waiting"
            ax.set(title=title, xlabel="turn", ylabel="total wait (s)", ylim=(0, None))
            style.plain_ticks(ax.yaxis)
