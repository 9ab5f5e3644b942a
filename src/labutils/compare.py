"""Runs side by side: each difference from the first with its interval, and what else differs."""

import string
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes

from labutils import plots, wording
from labutils.claims import published
from labutils.errors import LabError
from labutils.privacy import scrub
from labutils.report import compile_pdf
from labutils.results import SavedRun
from labutils.stats import Estimate, contrast, estimate, written

MAX_RUNS = len(plots.SERIES)


@dataclass
class Measured:
    values: list[float]  # one for each trial
    unit: str
    tokens: int | None
    verdict: str = ""
    clock: str = ""


def quantities(run: SavedRun) -> dict[str, Measured]:
    """The times behind the headlines, then every measured claim."""
    keys = [key for findings in run.findings.values() for group in findings.groups.values() for key in group.keys]
    samples = run.samples[run.samples.trial.isin(keys)]
    cases = samples[samples.experiment != "lengths_swept"]
    parts = {
        "Cold read": cases[cases.case == "A: cold"],
        "Repeated prompt": cases[cases.case == "B: repeated"],
        "New question": cases[cases.case == "C: new question"],
        "X at the head": cases[cases.case == "D: X at the head"],
        "Deepest head break": cases[cases.case == "head break"].groupby("trial").tail(1),
        "50 turns, appending": cases[cases.case == "appends only"],
    }
    found = {}
    for name, part in parts.items():
        if not part.empty:
            part = part[part.experiment == part.experiment.iloc[0]]
            by_trial = part.groupby("trial").seconds
            seconds = by_trial.sum() if name == "50 turns, appending" else by_trial.median()
            found[name] = Measured(list(seconds), "s", part.prompt_tokens.max(), clock=part.clock.iloc[0])
    for claim_id, outcome in run.outcomes.items():
        if outcome.values:
            found[claim_id] = Measured(outcome.values, outcome.unit, outcome.tokens, outcome.verdict.replace("_", " "))
    return found


def difference(here: Measured, baseline: Measured) -> tuple[Estimate, str]:
    """A ratio for times and ratios; a plain difference for shares and counts, which can be zero."""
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
    size = f"{written(measured.tokens)} tokens" if measured.tokens else ""
    return {"text": estimate(measured.values).text(measured.unit), "note": size, "verdict": measured.verdict}


def _circumstances(run: SavedRun) -> dict[str, str]:
    rows = wording.facts(run.manifest) | {"labutils": run.manifest.labutils}
    for notebook, step in run.manifest.plan.items():
        rows[notebook] = ", ".join(f"{name} {value}" for name, value in step.parameters.items()) or "planned"
    return rows


@plots.styled
def _times(changes: dict[str, dict[str, Estimate]], ax: Axes) -> None:
    names = list(dict.fromkeys(name for run in changes.values() for name in run))
    for index, (letter, run) in enumerate(changes.items()):
        color, marker, _ = plots.SERIES[index]
        value, low, high = np.array([(c.value, c.low, c.high) for c in run.values()]).reshape(-1, 3).T
        rows = np.array(list(map(names.index, run))) + 0.18 * (index - (len(changes) - 1) / 2)
        ax.errorbar(
            value, rows, xerr=[value - low, high - value], fmt=marker, color=color, label=f"{letter} ÷ A", capsize=2
        )
    values = [change.value for run in changes.values() for change in run.values()]
    ax.axvline(1, color="0.3", linewidth=0.8)
    ax.set(xscale="log", yticks=range(len(names)), yticklabels=names, ylim=(len(names) - 0.5, -0.5))
    title = f"Times are {written(min(values), '×')} to {written(max(values), '×')} those of run A"
    ax.set(title=title, xlabel="seconds ÷ run A's (left is faster)")
    plots.plain_ticks(ax.xaxis)


def comparison_pdf(runs: Sequence[SavedRun]) -> bytes:
    if len(runs) > MAX_RUNS:
        raise LabError(f"A comparison has room for {MAX_RUNS} runs, and {len(runs)} were given.")
    letters = string.ascii_uppercase[: len(runs)]
    measured = [quantities(run) for run in runs]
    circumstances = [_circumstances(run) for run in runs]
    by_name = {name: [facts.get(name, "–") for facts in circumstances] for facts in circumstances for name in facts}
    claims = published().claims
    times = {name: first for name, first in measured[0].items() if first.unit == "s"}
    changes = {
        letter: {name: difference(run[name], first)[0] for name, first in times.items() if name in run}
        for letter, run in zip(letters[1:], measured[1:], strict=True)
    }
    drawing = plots.svg(_times(changes)) if any(changes.values()) else None
    content = {
        "letters": list(letters),
        "names": [scrub(run.name) for run in runs],
        "different": [[name, *values] for name, values in by_name.items() if len(set(values)) > 1],
        "same": [f"{name}: {values[0]}" for name, values in by_name.items() if len(set(values)) == 1 and name[0] > "9"],
        "notices": [f"{x}: {line}" for x, run in zip(letters, runs, strict=True) for line in _notices(run)],
        "problems": [f"{x}: {line}" for x, run in zip(letters, runs, strict=True) for line in run.problems],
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
    return wording.model_notices(run.manifest) + run.manifest.cuts + run.progress_notices
