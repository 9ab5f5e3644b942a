"""Figures of recordings and of the ways to break a cache."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes

from labutils import tables
from labutils.plots import BLUE, RED, plain_ticks, styled
from labutils.stats import written
from labutils.traffic.audit import Turn

MOST_LABELS = 24  # that fit side by side


def bars(audited: Sequence[Turn], ax: Axes) -> None:
    """A bar for each request, reused against read, with the costliest breaks labelled."""
    total = np.array([turn.prompt_tokens for turn in audited])
    counted = all(turn.cached_reported is not None for turn in audited)
    reused = np.minimum(total, [(turn.cached_reported or 0) if counted else turn.cached_expected for turn in audited])
    source = "reported" if counted else "expected"
    # Two artists in all, since a thousand rectangles take seconds to draw.
    half = 0.42 if len(total) <= 150 else 0.5
    edges = (np.arange(len(total))[:, None] + [-half, half]).ravel()
    for heights, color, label in [(total, RED, f"read, {source}"), (reused, "#b3d5e8", f"reused, {source}")]:
        ax.stairs(np.column_stack([heights, 0 * heights]).ravel()[:-1], edges, fill=True, color=color, label=label)
    marked = sorted((turn for turn in audited if turn.cause or turn.server_lost), key=lambda turn: -turn.reread_tokens)
    placed: list[int] = []
    for turn in marked:
        if all(abs(turn.index - other) >= len(total) / (2 * MOST_LABELS) for other in placed):
            placed.append(turn.index)
            label = turn.cause or "server lost it"
            ax.annotate(label, (turn.index, turn.prompt_tokens), (0, 7), textcoords="offset points", **_UPRIGHT)
    if marked:
        places = [turn.index for turn in marked]
        ax.plot(places, total[places], "v", color="black", markersize=3.5, label="break, or lost by the server")
    broken = [turn for turn in audited if turn.cause]
    again = sum(turn.reread_tokens for turn in broken)
    title = f"{len(broken)} of {len(total):,} requests broke the cache, so {again:,} tokens were read again"
    ax.set(title=title if broken else f"None of {len(total):,} requests broke the cache", xlabel="request")
    ax.set(ylabel="prompt (tokens)", ylim=(0, total.max() * (1.8 if marked else 1.1)), xlim=(-0.6, len(total) - 0.4))
    ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    plain_ticks(ax.yaxis)


_UPRIGHT: dict = {"rotation": 90, "ha": "center", "va": "bottom", "fontsize": 7}


@styled
def requests(audited: Sequence[Turn], ax: Axes) -> None:
    bars(audited, ax)


@styled
def ways(samples: pd.DataFrame, ax: Axes) -> None:
    """Each way of changing a conversation beside its fix, late in the conversation."""
    samples = tables.only(samples, "broken_and_fixed")
    late = samples[samples.turns == samples.turns.max()]
    share = late.assign(share=100 * late.seconds / late.trial.map(late[late.case == "cold"].set_index("trial").seconds))
    changed = share[share.case != "cold"]
    names = list(changed[changed.case == "broken"].groupby("way").share.median().sort_values().index)
    for case, color, marker in [("broken", RED, "s"), ("fixed", BLUE, "o")]:
        rows = changed[changed.case == case]
        ax.plot(rows.share, rows.way.map(names.index), marker, color=color, alpha=0.6, label=f"{case}, measured")
    worst = changed.groupby(["case", "way"]).share.median().groupby("case").max() / 100
    title = f"The worst break costs {written(worst['broken'], '%')} of a cold read, the worst fix "
    ax.set(title=title + written(worst["fixed"], "%"), xlabel="time (% of a cold read)", xlim=(0, None))
    ax.set(yticks=range(len(names)), yticklabels=names)
