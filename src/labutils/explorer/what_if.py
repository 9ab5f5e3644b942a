"""Sliders over the cost model of the chosen run."""

import html
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import ipywidgets as widgets
import pandas as pd

from labutils import tables
from labutils.analysis import what_if
from labutils.analysis.claims import published
from labutils.analysis.cost_model import POOR_FIT, CostModel
from labutils.analysis.resume import Resume
from labutils.common.colors import BLUE, RED
from labutils.common.errors import LabError
from labutils.explorer.open_runs import OpenRun
from labutils.explorer.panel import Panel, html_rows, paragraphs
from labutils.explorer.widgets import LABELLED, Chart, NumberField, set_options
from labutils.stats import NO_HIT, format_quantity, format_seconds, time_unit

OPENING = "92% cached"
YOUR_OWN = "Your own"
FAR_BEYOND = 4  # times the longest measured prompt
_NO_FIGURE = "Article 2 says that a break costs little at the start and a long pause at turn 200, and gives no figure."
_ABOUT = {
    "97% cached": "This conversation only appends, which gives article 2's hit rate of 97%.",
    OPENING: "A word near the tail is rewritten in every turn, which lowers the hit rate from 97% to article 2's 92%.",
    "Break at turn 2": _NO_FIGURE,
    "Break at turn 200": _NO_FIGURE,
}


class WhatIfPanel(Panel):
    def __init__(self) -> None:
        self.fields = {
            "length": NumberField("Conversation length (tokens)", 1_000, 260_000, 10),
            "head": NumberField("First request (tokens)", 100, 50_000, 10),
            "turn_tokens": NumberField("Tokens per turn", 50, 5_000, 10),
            "first_break": NumberField("First break at turn (0: none)", 0, 400),
            "break_every": NumberField("Then every N turns (0: never)", 0, 200),
            "position": NumberField("Break position (0%: head)", 0, 1, 0.0005, is_share=True),
        }
        self.preset = widgets.ToggleButtons(options=[*what_if.PRESETS, YOUR_OWN], style={"button_width": "auto"})
        self.model = widgets.Dropdown(description="Model", layout={"width": "320px"}, **LABELLED)
        self.summary, self.chart = widgets.HTML(), Chart()
        self._fits: dict[tuple[str, int], dict[str, CostModel]] = {}
        self._resumes: dict[tuple[str, int, str], Resume | None] = {}
        top = widgets.HBox(
            [self.preset, self.model], layout={"width": "100%", "flex_flow": "row wrap", "grid_gap": "0 16px"}
        )
        super().__init__([top, *self.fields.values()], [self.summary, self.chart])
        self.model.observe(self.refresh, "value")
        self.preset.observe(self._take_preset, "value")
        with self.quietly():
            self.preset.value = OPENING

    def _take_preset(self, change: Any) -> None:
        if change.new != YOUR_OWN:
            with self.quietly():
                for name, value in asdict(what_if.PRESETS[change.new]).items():
                    self.fields[name].set(value)
            self.refresh()

    def _conversation(self) -> what_if.PlannedConversation:
        if problems := [field.problem for field in self.fields.values() if field.problem]:
            raise LabError(" ".join(problems))
        values: dict[str, Any] = {name: round(field.value) for name, field in self.fields.items()}
        values["position"] = round(self.fields["position"].value, 8)
        return what_if.PlannedConversation(**values)

    def draw(self) -> None:
        conversation = self._conversation()
        self.preset.value = next((name for name, each in what_if.PRESETS.items() if each == conversation), YOUR_OWN)
        run = self.first_run()
        costs = self._cost_models(run)
        set_options(self.model, {"the one measured nearest this length": ""} | {name: name for name in costs})
        # The first model that was measured at this length, or else the one that came nearest.
        model = self.model.value or max(costs, key=lambda name: min(costs[name].longest, conversation.length))
        cost = costs[model]
        resume = self._resume(run, model)
        turns = what_if.predict(cost, conversation, resume)

        source = f"Predicted for {model} from the run “{run.name}”, and not measured. Waits are to the first token."
        self.summary.value = (
            paragraphs([_ABOUT.get(self.preset.value, "")])
            + html_rows(self._rows(turns, model))
            + paragraphs([source + self._measured(run)], "quiet")
            + paragraphs(
                [
                    *what_if.remarks(conversation, turns),
                    *_cautions(run, model, cost, turns),
                    *_on_steps(run, model, resume),
                ],
                "warning",
            )
        )
        self._draw_chart(turns, model)

    def _cost_models(self, run: OpenRun) -> dict[str, CostModel]:
        key = (str(run.saved.folder), len(run.saved.records))
        if key not in self._fits:
            self._fits[key] = {}
            for model in run.saved.manifest.models.values():
                with suppress(LabError):  # it has too few samples
                    self._fits[key][model.in_words] = tables.waiting_model(run.saved.samples, model.name)
        if not self._fits[key]:
            raise LabError(f"The run “{run.name}” has too few samples to predict from. Pick a run of the whole study.")
        return self._fits[key]

    def _resume(self, run: OpenRun, model: str) -> Resume | None:
        key = (str(run.saved.folder), len(run.saved.records), model)
        if key not in self._resumes:
            names = [each.name for each in run.saved.manifest.models.values() if each.in_words == model]
            self._resumes[key] = tables.resume_points(run.saved.samples[run.saved.samples.model.isin(names)])
        return self._resumes[key]

    def _rows(self, turns: pd.DataFrame, model: str) -> list[list[str]]:
        sent, clean_s = turns.prompt_tokens.sum(), turns.clean_predicted_s.sum()

        def row(name: str, cached: pd.Series, seconds: float) -> list[str]:
            times = format_quantity(seconds / clean_s, "×")
            return [name, f"{cached.sum() / sent:.1%}", f"{sent - cached.sum():,}", format_seconds(seconds), times]

        rows = [
            [
                f"on {model}",
                "hit rate, expected",
                "tokens read, expected",
                "waiting, predicted",
                "÷ no break, predicted",
            ]
        ]
        if breaks := turns.broken.sum():
            name = f"a break in {breaks:,} of {len(turns):,} turns"
            rows.append(row(name, turns.cached_expected, turns.predicted_s.sum()))
        rows.append(row("no break", turns.clean_cached_expected, clean_s))
        if self.preset.value == OPENING:
            column = ["published in article 2", published().claims["prefill-2.7x"].published_text, ""]
            rows = [[*cells, extra] for cells, extra in zip(rows, column, strict=True)]
        return rows

    def _measured(self, run: OpenRun) -> str:
        outcome = run.saved.outcomes["prefill-2.7x"]
        if self.preset.value != OPENING or not outcome.estimate or outcome.verdict == "inconclusive":
            return ""
        model = run.saved.manifest.models["main"].in_words
        measured = format_quantity(outcome.estimate.value, "×")
        return f" The run measured {measured} for this case, on {model} at {outcome.tokens or 0:,} tokens."

    def _draw_chart(self, turns: pd.DataFrame, model: str) -> None:
        unit, unit_s = time_unit(turns.predicted_s.sum())

        def line(name: str, seconds: pd.Series, color: str, dash: str) -> dict[str, Any]:
            return {
                "x": turns.turn.tolist(),
                "y": (seconds.cumsum() / unit_s).tolist(),
                "customdata": turns.prompt_tokens.tolist(),
                "name": name,
                "mode": "lines" if len(turns) > 1 else "markers",
                "showlegend": True,
                "line": {"color": color, "dash": dash},
                "hovertemplate": f"%{{y:,.3~r}} {unit} by turn %{{x}}, at %{{customdata:,}} tokens",
            }

        data = [line("no break, predicted", turns.clean_predicted_s, BLUE, "dash")]
        title = "nothing breaks the cache"
        if turns.broken.any():
            data.insert(0, line("with the breaks, predicted", turns.predicted_s, RED, "solid"))
            extra = format_seconds(turns.predicted_s.sum() - turns.clean_predicted_s.sum())
            title = f"{'the breaks add' if turns.broken.sum() > 1 else 'the break adds'} {extra} of waiting"
        shapes = []
        if turns.extrapolated.any():
            span = {"x0": int(turns.turn[turns.extrapolated].iloc[0]), "x1": len(turns), "y0": 0, "y1": 1}
            look = {"fillcolor": "rgba(128,128,128,0.15)", "line": {"width": 0}, "layer": "below", "showlegend": True}
            shapes.append({"type": "rect", "yref": "paper", "name": "beyond the measured lengths"} | span | look)
        waiting = {"title": {"text": f"total wait ({unit})"}, "rangemode": "tozero"}
        self.chart.show(
            html.escape(f"On {model}, {title}"),
            data,
            250,
            xaxis={"title": {"text": "turn"}},
            yaxis=waiting,
            shapes=shapes,
            legend={},
        )


def _on_steps(run: OpenRun, model: str, resume: Resume | None) -> list[str]:
    if resume and not resume.is_plain:
        return [
            f"{model} resumes in steps. These figures follow the run's edits of a prompt of {resume.tokens:,} tokens."
        ]
    if any(each.stepped and each.in_words == model for each in run.saved.manifest.models.values()):
        return [f"{model} resumes in steps, and this run has not found where. A break can cost more than is shown."]
    return []


def _cautions(run: OpenRun, model: str, cost: CostModel, turns: pd.DataFrame) -> list[str]:
    cautions = []
    if turns.extrapolated.any():
        text = f"Extrapolating: this run measured {model} only up to {cost.longest:,} tokens."
        if turns.prompt_tokens.max() > FAR_BEYOND * cost.longest:
            text += " So far beyond that, the times are rough guesses."
        cautions.append(text)
    if cost.error > POOR_FIT:
        cautions.append(
            f"Our formula misses some of this run's own times by {cost.error:.0%}, so take this as a sketch."
        )
    if run.saved.outcomes["speedup"].verdict == "not_reproduced":
        cautions.append(NO_HIT)
    return cautions
