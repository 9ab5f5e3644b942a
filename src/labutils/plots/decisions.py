"""The figures that help a user decide: where their model resumes, and which settings to use."""

import pandas as pd
from matplotlib.axes import Axes

from labutils import tables
from labutils.common.colors import BLUE, RED
from labutils.common.errors import LabError
from labutils.plots.style import plain_ticks, styled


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
        amount = "only" if resume.is_plain else "more than"
        title = f"Up to {back[-1]:,} tokens from the end, an edit costs {amount} what follows it"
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
        (others, "other candidates", "0.55", "o"),
        (baseline, "the baseline", RED, "s"),
        (best, "the winner", BLUE, "*"),
    ]:
        if not rows.empty:
            size = 12 if marker == "*" else 6
            ax.plot(rows.memory_mb, rows.waiting_s, marker, color=color, markersize=size, label=label)
    # Dots that lie on each other share one label.
    x, y = (done[name] / done[name].max() for name in ("memory_mb", "waiting_s"))
    unlabelled = x.sort_values().index
    while not unlabelled.empty:
        first = unlabelled[0]
        is_near = (x[unlabelled] - x[first] < 0.1) & ((y[unlabelled] - y[first]).abs() < 0.05)
        rows, unlabelled = done.loc[unlabelled[is_near]], unlabelled[~is_near]
        corner = rows.memory_mb.max(), rows.waiting_s.mean()
        ax.annotate(", ".join(map(str, rows.number)), corner, (7, -3), textcoords="offset points", fontsize=8)
    title = "No candidate is clearly better than the baseline"
    if not (best.empty or baseline.empty):
        title = f"Candidate {best.number.iloc[0]} waits less than the baseline"
    elif not best.empty:
        title = f"Candidate {best.number.iloc[0]} does the work that the baseline cannot"
    ax.set(title=title, xlabel="the server's memory (MB)", ylabel="waiting (s)")
    if not done.empty:
        ax.set(xlim=(0, 1.15 * done.memory_mb.max()), ylim=(0, 1.12 * done.waiting_s.max()))
    plain_ticks(ax.xaxis)
