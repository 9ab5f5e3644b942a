"""Figures of the ways to break a cache, of recordings, and of traces."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes

from labutils import tables
from labutils.analysis.claims import published
from labutils.common.colors import BLUE, PALE_BLUE, RED
from labutils.plots.style import PUBLISHED, PUBLISHED_UNCACHED, plain_ticks, styled
from labutils.stats import format_quantity
from labutils.traffic.audit.findings.explanations import extra_tokens, label_of
from labutils.traffic.audit.findings.request_bars import request_bars_of
from labutils.traffic.audit.turns import Turn
from labutils.traffic.depths import DEPTHS
from labutils.traffic.logs.resampling import Resampled

__all__ = ["big_breaks_by_depth", "uncached_by_length", "ways"]

MOST_LABELS = 24  # that fit side by side


@styled
def request_bars(audited: Sequence[Turn], ax: Axes) -> None:
    """Draw a bar for each request, reused against read, with the costliest breaks labelled."""
    bars = request_bars_of(audited)
    total, reused, source = np.array(bars.total), np.array(bars.reused), bars.source
    # Two artists in all, since a thousand rectangles take seconds to draw.
    half = 0.42 if len(total) <= 150 else 0.5
    edges = (np.arange(len(total))[:, None] + [-half, half]).ravel()
    for heights, color, label in [(total, RED, f"read, {source}"), (reused, PALE_BLUE, f"reused, {source}")]:
        ax.stairs(np.column_stack([heights, 0 * heights]).ravel()[:-1], edges, fill=True, color=color, label=label)
    marked = sorted(bars.marked, key=lambda turn: -extra_tokens(turn))
    placed: list[int] = []
    for turn in marked:
        if all(abs(turn.index - other) >= len(total) / (2 * MOST_LABELS) for other in placed):
            placed.append(turn.index)
            ax.annotate(label_of(turn), (turn.index, total[turn.index]), (0, 7), textcoords="offset points", **_UPRIGHT)
    if marked:
        places = [turn.index for turn in marked]
        ax.plot(places, total[places], "v", color="black", markersize=3.5, label="break, or lost by the server")
    ax.set(title=bars.title, xlabel="request")
    ax.set(ylabel="prompt (tokens)", ylim=(0, total.max() * (1.8 if marked else 1.1)), xlim=(-0.6, len(total) - 0.4))
    ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    plain_ticks(ax.yaxis)


_UPRIGHT: dict = {"rotation": 90, "ha": "center", "va": "bottom", "fontsize": 7}


@styled
def ways(samples: pd.DataFrame, ax: Axes) -> None:
    """Draw each way of changing a conversation beside its fix, late in the conversation."""
    samples = tables.one_experiment(samples, column="way")
    late = samples[samples.turns == samples.turns.max()]
    share = late.assign(share=100 * late.seconds / late.trial.map(late[late.case == "cold"].set_index("trial").seconds))
    changed = share[share.case != "cold"]
    names = list(changed[changed.case == "broken"].groupby("way").share.median().sort_values().index)
    for case, color, marker in [("broken", RED, "s"), ("fixed", BLUE, "o")]:
        rows = changed[changed.case == case]
        ax.plot(
            rows.share,
            rows.way.map(names.index),
            marker,
            color=color,
            alpha=0.6,
            label={"broken": "as agents do it", "fixed": "as an appended note"}[case],
        )
    ax.set(title=f"The slowest change is “{names[-1]}”", xlabel="time (% of a cold read)")
    ax.set(yticks=range(len(names)), yticklabels=names)


@styled
def big_breaks_by_depth(sums: pd.DataFrame, ax: Axes) -> None:
    fleet = Resampled(sums)
    rates = [fleet.ratio(f"big {label}", f"known {label}") for label in DEPTHS]
    value, low, high = 1000 * np.array([(rate.value, rate.low, rate.high) for rate in rates]).T
    rows = np.arange(len(DEPTHS))
    ax.plot(
        value,
        rows,
        "o",
        color=BLUE,
        markersize=6,
        clip_on=False,
        label="in the traces, with its 95% interval where there is one",
    )
    ax.hlines(rows, low, high, color=BLUE)
    ax.plot(1000 * (published().claims["depth-rate"].published or 0), rows[-1], label="published", **PUBLISHED)
    title = f"Past 128,000 tokens, {format_quantity(value[-1])} follow-ups in 1,000 re-read over half the prompt"
    ax.set(title="No follow-up here goes past 128,000 tokens" if np.isnan(value[-1]) else title)
    ax.set(xlabel="big breaks per 1,000 follow-ups", xlim=(0, None), ylabel="prompt (tokens)")
    ax.set(yticks=rows, yticklabels=[label.replace("k", ",000") for label in DEPTHS], ylim=(len(rows) - 0.5, -0.5))


@styled
def uncached_by_length(sums: pd.DataFrame, ax: Axes) -> None:
    overall = Resampled(sums).ratio("uncached", "input").value
    each = sums.reindex(columns=["conversations", "requests", "uncached", "input"], fill_value=0)
    dot = "one conversation" if (each.conversations == 1).all() else "one random pool of conversations"
    length, uncached = each.requests / each.conversations, 100 * each.uncached / each.input
    ax.plot(length, uncached, ".", color=BLUE, alpha=0.35, markeredgewidth=0, markersize=6, label=f"{dot}, expected")
    ax.axhline(100 * overall, linestyle="--", color="black", linewidth=1, label="all input together, expected")
    ax.axhspan(*PUBLISHED_UNCACHED, color="0.88", zorder=0, label="published range of popular agents")
    ax.set(title=f"With ideal reuse, {format_quantity(overall, '%')} of the traces' input is not cached")
    ax.set(xscale="log", xlabel="length of the conversation (requests)", ylabel="input not cached (%)", ylim=(0, None))
    plain_ticks(ax.xaxis)
