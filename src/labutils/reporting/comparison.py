"""Runs side by side: each difference from the first with its interval, and what else differs."""

import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes

from labutils import tables
from labutils.analysis.claims import is_judging_notebook, published
from labutils.common.errors import LabError
from labutils.common.privacy import scrub
from labutils.plots import style
from labutils.reporting.claim_rows import claim_row
from labutils.reporting.document import Document, Span, Table, Text
from labutils.runs.description import model_notices, run_facts
from labutils.runs.samples import DRIFT_PROBE
from labutils.runs.saved_run import SavedRun
from labutils.stats import Estimate, contrast, estimate, format_quantity
from labutils.tables.basics import trials_with

MAX_RUNS = len(style.SERIES)
# The times behind the headlines: the case of each, and what is made of its requests in one trial.
_TIMES = {
    "Cold read": ("A: cold", "median"),
    "Repeated prompt": ("B: repeated", "median"),
    "New question": ("C: new question", "median"),
    "X at the head": ("D: X at the head", "median"),
    "Deepest head break": ("head break", "last"),
    "50 turns, appending": ("appends only", "sum"),
}
_METHOD = (
    "A difference is the median over all pairs of one trial from each run: a ratio for times and ratios, and a "
    "subtraction for shares and counts. With six trials or more in both runs, it has a Mann–Whitney interval of at "
    "least 95%, which assumes nothing about the distribution. Otherwise the range over the pairs is given. Intervals "
    "cover the spread between trials, not that between days, so two runs of one set-up can differ a little. With this "
    "many rows, about one in twenty will also differ by chance."
)


@dataclass
class Measured:
    values: list[float]  # one for each trial
    unit: str
    tokens: int | None
    verdict: str = ""
    clock: str = ""
    measure: str = ""


def quantities(run: SavedRun) -> dict[str, Measured]:
    """Return the times behind the headlines, then every measured claim."""
    keys = [key for name, findings in run.findings.items() if is_judging_notebook(name) for key in findings.trial_keys]
    samples = run.samples[run.samples.trial.isin(keys)]
    if "length" in samples:  # the sweep over lengths has cases A and B too, at other sizes
        samples = samples[samples.length.isna()]
    found = {}
    for name, (case, over_a_trial) in _TIMES.items():
        rows = trials_with(samples, case)
        rows = rows[rows.case == case]
        if not rows.empty:
            seconds = rows.groupby("trial").seconds.agg(over_a_trial)
            found[name] = Measured(list(seconds), "s", rows.prompt_tokens.max(), clock=rows.clock.iloc[0])
    for claim_id, outcome in run.outcomes.items():
        if outcome.values:
            row = claim_row(outcome)
            found[claim_id] = Measured(
                outcome.values, outcome.unit, outcome.tokens, row["verdict"], measure=row["measure"]
            )
    return found


def experiments(run: SavedRun) -> dict[tuple[str, str], Measured]:
    """Return the seconds of each case of every experiment, the user's own too, by its name and its variant."""
    samples = run.samples[(run.samples.trial_status != "earlier") & (run.samples.experiment != DRIFT_PROBE)]
    found = {}
    for experiment, rows in samples.groupby("experiment", sort=False):
        # An experiment can be measured in several variants, which must not be pooled.
        varying = [name for name in ("endpoint", "parameters") if rows[name].nunique() > 1]
        for (case, *variant), own in rows.groupby(["case", *varying], sort=False):
            name = f"{str(experiment).replace('_', ' ')}: {case}"
            seconds = list(own.groupby("trial").seconds.mean().dropna())
            if seconds:
                size = round(own.prompt_tokens.mean())
                found[name, "; ".join(variant)] = Measured(seconds, "s", size, clock=own.clock.iloc[0])
    return found


def difference(here: Measured, baseline: Measured) -> tuple[Estimate, str]:
    """Return the change with its unit: a ratio for times and ratios, and a difference for what can be zero."""
    as_ratio = here.unit in ("s", "×") and min(baseline.values) > 0
    return contrast(here.values, baseline.values, as_ratio), "×" if as_ratio else here.unit


def _difference_cell(here: Measured | None, baseline: Measured | None) -> Text:
    if not (here and baseline):
        return [Span("–"), Span("not in both runs", "note")]
    if here.measure != baseline.measure:
        return [Span("–"), Span("the two runs had different tests for it", "note")]
    change, unit = difference(here, baseline)
    none = 1 if unit == "×" else 0
    notes = ["percentage points"] if unit == "%" else []
    if change.spread != "95% interval":
        notes.append("too few trials to tell")
    else:
        notes.append("no clear difference" if change.low <= none <= change.high else "differs")
    if here.tokens and baseline.tokens and abs(here.tokens / baseline.tokens - 1) > 0.02:
        notes.append("measured at different sizes")
    if here.clock != baseline.clock:
        notes.append("measured on different clocks")
    return [Span(change.text(unit)), Span("; ".join(notes), "note")]


def _value_cell(measured: Measured | None) -> Text:
    if not measured:
        return [Span("–"), Span("not measured", "note")]
    cell = [Span(f"{estimate(measured.values).text(measured.unit)} ")]
    if measured.verdict:
        cell.append(Span(measured.verdict, "verdict"))
    size = f"At {format_quantity(measured.tokens)} tokens." if measured.tokens else ""
    return [*cell, Span(f"{measured.measure} {size}".strip(), "note")]


def _circumstances(run: SavedRun, settings: Sequence[str]) -> dict[str, str]:
    rows = run_facts(run.manifest) | {"labutils": run.manifest.labutils}
    rows.pop("Server settings", None)
    unset = "not set" if run.manifest.saw_all_settings else "cannot be seen"
    rows |= {name: run.manifest.all_settings.get(name, unset) or "on" for name in settings}
    for notebook, step in run.manifest.plan.items():
        rows[notebook] = ", ".join(f"{name} {value}" for name, value in step.parameters.items()) or "planned"
    return rows


@style.styled
def _times_figure(changes: dict[str, dict[str, Estimate]], ax: Axes) -> None:
    names = list(dict.fromkeys(name for run in changes.values() for name in run))
    for index, (letter, run) in enumerate(changes.items()):
        color, marker, _ = style.SERIES[index]
        value, low, high = np.array([(c.value, c.low, c.high) for c in run.values()]).reshape(-1, 3).T
        rows = np.array(list(map(names.index, run))) + 0.18 * (index - (len(changes) - 1) / 2)
        ax.errorbar(
            value, rows, xerr=[value - low, high - value], fmt=marker, color=color, label=f"{letter} ÷ A", capsize=2
        )
    values = [change.value for run in changes.values() for change in run.values()]
    ax.axvline(1, color="0.3", linewidth=0.8)
    ax.set(xscale="log", yticks=range(len(names)), yticklabels=names, ylim=(len(names) - 0.5, -0.5))
    title = f"Times are {format_quantity(min(values), '×')} to {format_quantity(max(values), '×')} those of run A"
    ax.set(title=title, xlabel="seconds ÷ run A's (left is faster)")
    style.plain_ticks(ax.xaxis)


def comparison_report(runs: Sequence[SavedRun]) -> Document:
    if len(runs) > MAX_RUNS:
        raise LabError(f"A comparison has room for {MAX_RUNS} runs, and {len(runs)} were given.")
    lettered = dict(zip(string.ascii_uppercase, runs, strict=False))
    document = Document("Prompt caching: runs compared")
    names = "; ".join(f"{letter} is {scrub(run.name)}" for letter, run in lettered.items())
    document.say(f"{names}. Every difference is taken against A.")
    document.callout([f"{letter}: {line}" for letter, run in lettered.items() for line in _notices(run)], "notice")
    document.callout([f"{letter}: {line}" for letter, run in lettered.items() for line in run.problems], "problem")
    _add_circumstances(document, lettered)
    _add_results(document, {letter: quantities(run) for letter, run in lettered.items()})
    _add_limits(document, lettered)
    _add_experiments(document, {letter: experiments(run) for letter, run in lettered.items()})
    document.heading("Method")
    document.say(_METHOD)
    return document


def _add_circumstances(document: Document, runs: Mapping[str, SavedRun]) -> None:
    settings = sorted({name for run in runs.values() for name in run.manifest.all_settings})
    circumstances = [_circumstances(run, settings) for run in runs.values()]
    unseen = [letter for letter, run in runs.items() if not run.manifest.saw_all_settings]
    by_name = {name: [facts.get(name, "–") for facts in circumstances] for facts in circumstances for name in facts}
    same = {name: values[0] for name, values in by_name.items() if len(set(values)) == 1}
    rows = [[[Span(cell)] for cell in [name, *values]] for name, values in by_name.items() if name not in same]
    document.heading("What differs between the runs")
    if rows:
        document.say("Any of these could explain a difference below. The comparison cannot say which one does.")
        document.add(Table(["", *runs], rows, widths=[1.0] + [1.6] * len(runs)))
    if unseen:
        document.say(
            f"The server's own settings could not be seen in {' and '.join(unseen)}, so they may differ too. We can "
            "read them only from an Ollama or llama-server that runs on the same machine, as the same user."
        )
    elif not rows:
        document.say("Nothing that was recorded, the server's settings included.")
    notebooks = {name for run in runs.values() for name in run.manifest.plan}
    shared = [f"{name}: {value}" for name, value in same.items() if name not in notebooks]
    if shared:
        document.say(f"The same in all: {'; '.join(shared)}.", small=True)


def _add_results(document: Document, measured: Mapping[str, Mapping[str, Measured]]) -> None:
    baseline = measured["A"]
    others = {letter: run for letter, run in measured.items() if letter != "A"}
    times = {name: first for name, first in baseline.items() if name in _TIMES}
    changes = {
        letter: {name: difference(run[name], first)[0] for name, first in times.items() if name in run}
        for letter, run in others.items()
    }
    if any(changes.values()):
        document.figure(
            style.figure_bytes(_times_figure(changes), "svg"), "Bars are the intervals or ranges of the table."
        )

    names = list(dict.fromkeys(name for run in measured.values() for name in run))
    values = {letter: [_value_cell(run.get(name)) for name in names] for letter, run in measured.items()}
    differences = {
        f"{letter} against A": [_difference_cell(run.get(name), baseline.get(name)) for name in names]
        for letter, run in others.items()
    }
    parts = {"Results": values | differences} if len(others) == 1 else {"Results": values, "Differences": differences}
    for title, columns in parts.items():
        rows = [list(row) for row in zip(map(_name_cell, names), *columns.values(), strict=True)]
        document.heading(title)
        document.add(Table(["", *columns], rows, widths=[1.0] * (len(columns) + 1)))


def _add_limits(document: Document, runs: Mapping[str, SavedRun]) -> None:
    def kept(run: SavedRun) -> str | None:
        found = tables.capacity(run.samples)
        return found.text if found else None

    def resumes(run: SavedRun) -> str | None:
        found = tables.resume_points(run.samples)
        if found is None:
            return None
        return (
            f"{found.nearest_lost:,} tokens back" if found.nearest_lost else f"none up to {found.furthest_kept:,} back"
        )

    rows = []
    for name, answer in [("Stay cached", kept), ("Nearest edit that lost everything", resumes)]:
        if any(answers := list(map(answer, runs.values()))):
            rows.append([[Span(name, "strong")], *([Span(each or "not measured")] for each in answers)])
    if rows:
        document.heading("What the cache holds")
        document.add(Table(["", *runs], rows, widths=[1.0] * (len(runs) + 1)))


def _add_experiments(document: Document, measured: Mapping[str, Mapping[tuple[str, str], Measured]]) -> None:
    baseline, rows = measured["A"], []
    for key in dict.fromkeys(key for run in measured.values() for key in run):
        cells = [[Span(key[0], "strong"), Span(key[1], "note")], _value_cell(baseline.get(key))]
        for run in list(measured.values())[1:]:
            both = key in run and key in baseline
            cells.append(_difference_cell(run[key], baseline[key]) if both else _value_cell(run.get(key)))
        rows.append(cells)
    if rows:
        document.heading("Every experiment")
        document.say(
            "Each row is one case of an experiment, in mean seconds for a request. Where A has it too, the other "
            "runs are given as a multiple of A."
        )
        document.add(Table(["", *measured], rows, widths=[1.0] * (len(measured) + 1)))


def _name_cell(name: str) -> Text:
    claim = published().claims.get(name)
    if claim is None:
        return [Span(name, "strong")]
    return [Span(claim.statement, "strong"), Span(f"Published: {claim.published_text}; id {name}", "note")]


def _notices(run: SavedRun) -> list[str]:
    return model_notices(run.manifest) + run.manifest.cuts + run.progress_notices
