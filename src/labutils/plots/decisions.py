"""The figures that help a user decide: where their model resumes, and which settings to use."""

import pandas as pd
from matplotlib.axes import Axes

from labutils import tables
from labutils.common.colors import BLUE, RED
from labutils.common.errors import LabError
from labutils.plots.style import plain_ticks, styled
from labutils.stats import format_quantity


@styled
def resume_curve(samples: pd.DataFrame, ax: Axes) -> None:
    """Draw what each edit made the server read again, beside what a plain model would."""
    resume = tables.resume_points(samples)
    if resume is None:
        raise LabError("These samples hold no edits at growing distances. Run the notebook 10_resume.")
    back, read = zip(*((edit.back, edit.read) for edit in resume.edits), strict=True)
    ax.plot([back[0], resume.tokens], [back[0], resume.tokens], ":", color="black", label="a plain model, expected")
    ax.axhline(resume.tokens, color="0.6", linewidth=0.8, linestyle="--", label="the whole prompt")
    how = "by the server's count" if resume.source == "reported" else "inferred from time"
    ax.plot(back, read, "o", color=BLUE, markersize=6, label=f"this model, {how}")
    if resume.nearest_lost:
        title = f"An edit {resume.nearest_lost:,} tokens from the end costs the whole prompt"
    else:
        title = f"An edit costs {'only' if resume.is_plain else 'more than'} what follows it"
    ax.set(title=title, xscale="log", yscale="log")
    ax.set(xlabel="distance of the edit from the prompt's end (tokens)", ylabel="read again (tokens)")
    plain_ticks(ax.xaxis)
    plain_ticks(ax.yaxis)


@styled
def waiting_against_memory(tried: pd.DataFrame, ax: Axes) -> None:
    """Draw a numbered dot for each candidate that did the work. It takes the table of `Tuning.results`."""
    done = tried.dropna(subset=["waiting_s", "memory_mb"])
    baseline, best = done[done.number == 0], done[done.is_best & (done.number > 0)]
    others = done.drop([*baseline.index, *best.index])
    for rows, label, color, marker in [
        (baseline, "the baseline", RED, "s"),
        (best, "the winner", BLUE, "*"),
        (others, "other candidates", "0.45", "o"),
    ]:
        if not rows.empty:
            size = 12 if marker == "*" else 6
            ax.plot(rows.memory_mb, rows.waiting_s, marker, color=color, markersize=size, label=label)
    # Dots that lie on each other share one label.
    places = [(20 * done[name] / done[name].max()).round() for name in ("memory_mb", "waiting_s")]
    for _, rows in done.groupby(places):
        corner = rows.memory_mb.max(), rows.waiting_s.mean()
        ax.annotate(", ".join(map(str, rows.number)), corner, (7, -3), textcoords="offset points", fontsize=8)
    title = "No candidate is clearly better than the baseline"
    if not (best.empty or baseline.empty):
        times = format_quantity(baseline.waiting_s.iloc[0] / best.waiting_s.iloc[0], "×")
        title = f"The baseline waits {times} as long as candidate {best.number.iloc[0]}"
    ax.set(title=title, xlabel="the server's memory (MB)", ylabel="waiting (s)")
    if not done.empty:
        ax.set(xlim=(0, 1.15 * done.memory_mb.max()), ylim=(0, 1.12 * done.waiting_s.max()))
    plain_ticks(ax.xaxis)
