"""The first tab: the four headlines, every claim, and the evidence for the one that is chosen."""

import base64
import os
import shlex
from collections.abc import Callable
from html import escape
from pathlib import Path

import ipywidgets as widgets

from labutils.analysis.claims import published
from labutils.analysis.verdicts import Outcome, verdict_name
from labutils.common import paths
from labutils.explorer.medians import for_reading, group
from labutils.explorer.open_runs import OpenRun
from labutils.explorer.panel import Panel, html_rows, html_table, paragraphs, show_if
from labutils.explorer.sample_chart import Look, SampleChart
from labutils.explorer.widgets import Chart, Choices
from labutils.reporting.claim_rows import claim_row, what_it_needs
from labutils.runs import run_folder
from labutils.runs.findings_files import item_file
from labutils.runs.records import Group
from labutils.runs.saved_run import SavedRun
from labutils.stats import format_quantity


class FindingsPanel(Panel):
    def __init__(self, browse: Callable[[str], None]) -> None:
        """`browse` opens an experiment in that panel."""
        self.claims = Choices()
        self.back = widgets.Button(description="All claims", icon="arrow-left")
        self.to_browse = widgets.Button(description="Browse these samples", layout={"width": "auto"})
        self.verdict, self.chart, self.evidence = widgets.HTML(), Chart(), widgets.HTML()
        self.detail = widgets.VBox([widgets.HBox([self.back, self.to_browse]), self.verdict, self.chart, self.evidence])
        self._experiment = ""
        super().__init__([], [self.claims, self.detail])
        self.claims.observe(self.refresh, "value")
        self.back.on_click(lambda _: setattr(self.claims, "value", ""))
        self.to_browse.on_click(lambda _: browse(self._experiment))

    def draw(self) -> None:
        run, chosen = self.first_run(), self.claims.value
        if chosen:
            try:
                self._draw_claim(run, run.saved.outcomes[chosen])
            except Exception:
                self.claims.value = ""  # the way back is hidden with the results
                raise
        else:
            which = f"the run “{run.name}”"
            if run.saved.folder == paths.reference_run():
                which = "the reference run, which comes with the lab"
            if len(self.runs) > 1:
                which += " (the first that is picked)"
            cards = "".join(_card(outcome, run.saved) for outcome in run.saved.headlines)
            hint = paragraphs([f"Findings of {which}. Choose a claim to see its figure and samples."])
            self.claims.html = f'{hint}<div class="lab-cards">{cards}</div>{_all_claims(run.saved)}'
        show_if(self.claims, not chosen)
        show_if(self.detail, bool(chosen))

    def _draw_claim(self, run: OpenRun, outcome: Outcome) -> None:
        self.verdict.value = _verdict(outcome, run.saved)
        evidence = _from_the_report(outcome, run.saved) if outcome.estimate else ""
        groups = _groups_behind(outcome, run.saved)
        if groups:
            self._experiment = groups[0].experiment
            samples = run.samples(self._experiment)
            grouped = group(samples[samples.trial.isin([key for each in groups for key in each.keys])], [run])
            signal = "prefill_s" if (grouped.samples.clock == "server").all() else "wait_s"
            chart = SampleChart(grouped, signal, Look(), list(samples.case.unique()))
            experiment = run.experiments[self._experiment]
            chart.draw(self.chart, experiment.title)
            about = paragraphs([f"{experiment.about} {chart.key}"], "quiet")
            evidence = about + evidence + html_table(for_reading(grouped.table()), "The samples behind this verdict")
        self.evidence.value = evidence
        show_if(self.chart, bool(groups))
        show_if(self.to_browse, bool(groups))


def _groups_behind(outcome: Outcome, run: SavedRun) -> list[Group]:
    claim = published().claims[outcome.id]
    groups = run.findings[claim.notebook].groups.values() if outcome.estimate else []
    return [each for each in groups if each.experiment in claim.experiments and each.keys]


def _measured_on(outcome: Outcome, run: SavedRun) -> str:
    """Return the size and model that a claim was judged on, or else the kind of its evidence."""
    keys = {key for each in _groups_behind(outcome, run) for key in each.keys}
    models = dict.fromkeys(
        run.manifest.endpoints[trial.role].model.in_words for trial in run.records if trial.key in keys
    )
    text = f"On {' and '.join(models)}" if models else f"From {outcome.evidence}"
    if outcome.tokens:
        text += f", at {outcome.tokens:,} tokens"
    return f"{text}, which is below the article's length." if outcome.below_scale else f"{text}."


def _badge(outcome: Outcome) -> str:
    return f'<span class="lab-verdict {outcome.verdict}">{verdict_name(outcome.verdict)}</span>'


def _card(outcome: Outcome, run: SavedRun) -> str:
    claim, measured = published().claims[outcome.id], outcome.estimate
    theirs, ours = claim.published or 0, max(0, outcome.measured or 0)
    parts = [
        f'<span class="statement">{escape(claim.statement)}</span>',
        f"<span>Published: {escape(claim.published_text)}</span>",
        f'<span class="lab-bar published" style="width:{theirs / max(theirs, ours):.1%}"></span>',
    ]
    if measured:
        value = format_quantity(measured.value, outcome.unit)
        spread = measured.text(outcome.unit).removeprefix(value).replace(" = ", "\N{NO-BREAK SPACE}=\N{NO-BREAK SPACE}")
        parts += [
            f'<span>Here: <span class="value">{escape(value)}</span></span>',
            f'<span class="lab-bar" style="width:{ours / max(theirs, ours):.1%}"></span>',
            _badge(outcome),
            f'<span class="quiet">{escape(spread)}<br>{escape(_measured_on(outcome, run))}</span>',
        ]
    else:
        parts.append(_badge(outcome))
    return f'<button class="lab-card" data-choice="{outcome.id}">{"".join(parts)}</button>'


def _all_claims(run: SavedRun) -> str:
    outcomes = sorted(run.outcomes.values(), key=lambda outcome: outcome.estimate is None)
    rows = ["<tr><th>Claim</th><th>Published</th><th>Measured here</th><th>Verdict</th></tr>"]
    for outcome in outcomes:
        row = {name: escape(text) for name, text in claim_row(outcome).items()}
        measured = f"{row['measured']}<br><span class='quiet'>{row['measure']}</span>"
        cells = [f"<button>{row['statement']}</button>", row["published"], measured, _badge(outcome)]
        rows.append(f'<tr data-choice="{outcome.id}"><td>{"</td><td>".join(cells)}</td></tr>')
    tested = sum(outcome.estimate is not None for outcome in outcomes)
    heading = f"<h3>All {len(outcomes)} claims, of which this run tested {tested}</h3>"
    return f'{heading}<div class="lab-claims"><table>{"".join(rows)}</table></div>'


def _verdict(outcome: Outcome, run: SavedRun) -> str:
    row, article = claim_row(outcome), published().claims[outcome.id].article
    text = f"<h3>{escape(row['statement'])} {_badge(outcome)}</h3>"
    theirs = f"Published in article {article}: {row['published']}."
    if not outcome.estimate:
        what, command = what_it_needs(outcome, run)
        if isinstance(run.folder, Path) and not run_folder.is_reference(run.folder):
            command = command.replace("data/runs/NAME", shlex.quote(os.path.relpath(run.folder, paths.workspace())))
        text += paragraphs([theirs, f"What it needs: {what}" if command else what])
        return f"{text}<code>{escape(command)}</code>"
    ours = f"{theirs} Here: {row['measured']}. {_measured_on(outcome, run)}"
    return text + paragraphs([ours]) + paragraphs([f"{row['measure']} {row['reasons']}"], "quiet")


def _from_the_report(outcome: Outcome, run: SavedRun) -> str:
    """Return each trial's value, and the figures, tables or paragraphs in which the report shows this claim."""
    claim, text = published().claims[outcome.id], ""
    if len(outcome.values) > 1:
        values = ", ".join(format_quantity(value, outcome.unit) for value in outcome.values)
        text = paragraphs([f"The values of which we took the median: {values}."])
    for name, item in run.findings[claim.notebook].items.items():
        if name not in claim.shown_in:
            continue
        text += paragraphs([f"From the report: {item.text}"])
        file = run.folder / item_file(claim.notebook, name, "svg")
        if item.kind == "table":
            text += html_rows(item.rows)
        elif file.is_file():
            # As an image, an SVG from someone else's run can run no script.
            drawing = base64.b64encode(file.read_bytes()).decode()
            text += f'<img class="lab-figure" alt="" src="data:image/svg+xml;base64,{drawing}">'
    return text
