"""Runs side by side: each difference from the first with its interval, and what else differs."""

import string
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes

from labutils.analysis.claims import is_judging_notebook, published
from labutils.common.errors import LabError
from labutils.common.privacy import scrub
from labutils.plots import style
from labutils.reporting.pdf import compile_pdf
from labutils.runs.description import model_notices, run_facts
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


@dataclass
class Measured:
    values: list[float]  # one for each trial
    unit: str
    tokens: int | None
    verdict: str = ""
    clock: str = ""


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
            found[claim_id] = Measured(outcome.values, outcome.unit, outcome.tokens, outcome.verdict.replace("_", " "))
    return found


def difference(here: Measured, baseline: Measured) -> tuple[Estimate, str]:
    """Return the change with its unit: a ratio for times and ratios, and a difference for what can be zero."""
    as_ratio = here.unit in ("s", "×") and min(baseline.values) > 0
    return contrast(here.values, baseline.values, as_ratio), "×" if as_ratio else here.unit


def _difference_cell(here: Measured | None, baseline: Measured | None) -> dict[str, str]:
    if not (here and baseline):
        return {"text": "–", "note": "not in both runs"}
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
    return {"text": change.text(unit), "note": "; ".join(notes)}


def _value_cell(measured: Measured | None) -> dict[str, str]:
    if not measured:
        return {"text": "–", "note": "not measured"}
    size = f"{format_quantity(measured.tokens)} tokens" if measured.tokens else ""
    return {"text": estimate(measured.values).text(measured.unit), "note": size, "verdict": measured.verdict}


def _circumstances(run: SavedRun) -> dict[str, str]:
    rows = run_facts(run.manifest) | {"labutils": run.manifest.labutils}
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


def comparison_pdf(runs: Sequence[SavedRun]) -> bytes:
    if len(runs) > MAX_RUNS:
        raise LabError(f"A comparison has room for {MAX_RUNS} runs, and {len(runs)} were given.")
    letters = string.ascii_uppercase[: len(runs)]
    lettered = list(zip(letters, runs, strict=True))
    measured = [quantities(run) for run in runs]
    circumstances = [_circumstances(run) for run in runs]
    by_name = {name: [facts.get(name, "–") for facts in circumstances] for facts in circumstances for name in facts}
    same = {name: values for name, values in by_name.items() if len(set(values)) == 1}
    notebooks = {name for run in runs for name in run.manifest.plan}
    claims = published().claims
    times = {name: first for name, first in measured[0].items() if first.unit == "s"}
    changes = {
        letter: {name: difference(run[name], first)[0] for name, first in times.items() if name in run}
        for letter, run in zip(letters[1:], measured[1:], strict=True)
    }
    drawing = style.svg_bytes(_times_figure(changes)) if any(changes.values()) else None
    content = {
        "letters": list(letters),
        "names": [scrub(run.name) for run in runs],
        "different": [[name, *values] for name, values in by_name.items() if name not in same],
        "same": [f"{name}: {values[0]}" for name, values in same.items() if name not in notebooks],
        "notices": [f"{letter}: {line}" for letter, run in lettered for line in _notices(run)],
        "problems": [f"{letter}: {line}" for letter, run in lettered for line in run.problems],
        "figure": bool(drawing),
        "rows": [
            {
                "name": name,
                "note": f"{claims[name].measure}; published {claims[name].published_text}" if name in claims else "",
                "values": [_value_cell(run.get(name)) for run in measured],
                "differences": [_difference_cell(run.get(name), measured[0].get(name)) for run in measured[1:]],
            }
            for name in dict.fromkeys(name for run in measured for name in run)
        ],
    }
    return compile_pdf("compare", content, {"times.svg": drawing} if drawing else {})


def _notices(run: SavedRun) -> list[str]:
    return model_notices(run.manifest) + run.manifest.cuts + run.progress_notices
