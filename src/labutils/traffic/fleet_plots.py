"""The figures of real traces. Each takes production.sums, with one row for each conversation."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from labutils.claims import published
from labutils.plots import BLUE, PUBLISHED, PUBLISHED_UNCACHED, plain_ticks, styled
from labutils.stats import written
from labutils.traffic.resampling import Resampled
from labutils.traffic.turns import DEPTHS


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
    title = f"Past 128k, {written(value[-1])} follow-ups in 1,000 re-read over half the prompt"
    ax.set(title="No follow-up here goes past 128k" if np.isnan(value[-1]) else title)
    ax.set(xlabel="big breaks per 1,000 follow-ups", xlim=(0, None), ylabel="prompt (tokens)")
    ax.set(yticks=rows, yticklabels=DEPTHS, ylim=(len(rows) - 0.5, -0.5))


@styled
def uncached_by_length(sums: pd.DataFrame, ax: Axes) -> None:
    overall = Resampled(sums).ratio("uncached", "input").value
    each = sums.reindex(columns=["conversations", "requests", "uncached", "input"], fill_value=0)
    dot = "one conversation" if (each.conversations == 1).all() else "one random pool of conversations"
    length, uncached = each.requests / each.conversations, 100 * each.uncached / each.input
    ax.plot(length, uncached, ".", color=BLUE, alpha=0.35, markeredgewidth=0, markersize=6, label=f"{dot}, expected")
    ax.axhline(100 * overall, linestyle="--", color="black", linewidth=1, label="all input together, expected")
    ax.axhspan(*PUBLISHED_UNCACHED, color="0.88", zorder=0, label="published range of popular clients")
    ax.set(title=f"With ideal reuse, {written(overall, '%')} of the traces' input is not cached")
    ax.set(xscale="log", xlabel="length of the conversation (requests)", ylabel="input not cached (%)", ylim=(0, None))
    plain_ticks(ax.xaxis)
