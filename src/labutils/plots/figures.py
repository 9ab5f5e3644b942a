"""The figures of notebooks 01 to 06. Each title states what its figure found."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from labutils import tables
from labutils.analysis.claims import published
from labutils.common.colors import BLUE, RED
from labutils.plots.style import PUBLISHED, PUBLISHED_UNCACHED, SERIES, plain_ticks, styled
from labutils.stats import format_quantity


def _label(ax: Axes, title: str, x: str, y: str = "") -> None:
    ax.set(title=title, xlabel=x, ylabel=y)
    plain_ticks(ax.xaxis)
    if y:
        plain_ticks(ax.yaxis)


def _seconds(samples: pd.DataFrame) -> str:
    return "prefill time (s)" if (samples.clock == "server").all() else "time to first token (s)"


def _series(ax: Axes, index: int, label: str, x: pd.Series, y: pd.Series, by: pd.Series) -> None:
    """Draw every sample faintly, and a line through the medians."""
    color, marker, dashes = SERIES[index % len(SERIES)]
    medians = pd.DataFrame({"x": x, "y": y}).groupby(by).median().sort_values("x")
    ax.plot(x, y, color=color, marker=".", linestyle="none", alpha=0.3)
    ax.plot(medians.x, medians.y, color=color, marker=marker, linestyle=dashes, label=label)


@styled
def cases(samples: pd.DataFrame, ax: Axes) -> None:
    """Draw article 1's cases, with a dot for each request."""
    samples = tables.one_experiment(samples, case="D: X at the head")
    names = sorted(samples.case.unique())
    row = samples.case.map(names.index)
    ax.plot(
        samples.seconds,
        row,
        "o",
        color=BLUE,
        alpha=0.55,
        markersize=6,
        label="measured here, one dot a request",
    )
    theirs = {names.index(name): seconds for name, (_, seconds) in published().cases.items() if name in names}
    if theirs:
        ax.plot(list(theirs.values()), list(theirs), label="article 1 (13,220 tokens on an Apple M5)", **PUBLISHED)
    ax.set(xscale="log", yticks=range(len(names)), yticklabels=names, ylim=(len(names) - 0.5, -0.5))
    if "D: X at the head" in names:
        share = tables.ratio(samples, "D: X at the head", "A: cold").median()
        title = f"One character at the head costs {format_quantity(share, '%')} of a cold read"
    else:
        times = format_quantity(tables.ratio(samples, names[0], names[-1]).median(), "×")
        title = f"“{names[0]}” takes {times} as long as “{names[-1]}”"
    _label(ax, title, _seconds(samples))


@styled
def speedup_by_length(samples: pd.DataFrame, ax: Axes) -> None:
    samples = tables.by_length(samples)
    signals = {"server's prefill timer": "prefill_s", "caller's wait": "wait_s"}
    if (samples.clock == "caller").any():  # there is no timer, or it leaves work out
        del signals["server's prefill timer"]
    for index, (label, signal) in enumerate(signals.items()):
        if samples[signal].notna().all():
            ratios = tables.ratio(samples, "A: cold", "B: repeated", signal, by="length").reset_index(name="ratio")
            _series(ax, index, f"measured, {label}", ratios.length, ratios.ratio, ratios.length)
    claim = published().claims["speedup"]
    ax.plot([claim.scale or 0], [claim.published or 0], label="published, server's prefill timer", **PUBLISHED)
    medians = tables.ratio(samples, "A: cold", "B: repeated", by="length").groupby("length").median()
    shortest, longest = (format_quantity(each, "×") for each in medians.iloc[[0, -1]])
    ax.set(xscale="log", yscale="log")
    title = f"The speedup is {shortest} on the shortest prompt and {longest} on the longest"
    _label(ax, title, "prompt length (tokens)", "cold ÷ repeated")


@styled
def edit_position(samples: pd.DataFrame, ax: Axes) -> None:
    samples = tables.one_experiment(samples, column="position")
    cold = samples[samples.case == "cold"].set_index("trial").seconds
    edits = samples[samples.case == "edited"]
    cost = 100 * edits.seconds / edits.trial.map(cold)
    _series(ax, 0, "measured", 100 * edits.position, cost, edits.position)
    ax.plot([0, 100], [100, 0], ":", color="0.4", label="expected if every token cost the same")
    claims = published().claims
    theirs = [100 * (claims[name].published or 0) for name in ("head-break", "tail-edit")]
    ax.plot([0, 100], theirs, label="article 1 (cases D and C)", **PUBLISHED)
    middle = edits.position.iloc[(edits.position - 0.5).abs().argmin()]
    title = f"An edit {middle:.0%} of the way in costs {cost[edits.position == middle].median():.0f}% of a cold read"
    _label(ax, title, "position of the edit (% of the prompt)", "time (% of a cold read)")


@styled
def depth_curve(samples: pd.DataFrame, ax: Axes, extrapolate_to: int = 230_000) -> None:
    samples = tables.one_experiment(samples, case="growth")
    steps = tables.depth_steps(samples)
    deepest = steps.iloc[-1]
    ax.plot(steps.tokens, steps.break_s, "s", color=RED, markersize=7, label="head break, measured")
    ax.plot(
        steps.tokens,
        steps.predicted_cold_s,
        "--",
        color=RED,
        label="head break, predicted by the running sum",
    )
    ax.plot(steps.tokens, steps.turn_s, "o-", color=BLUE, label="normal turn, measured")
    if extrapolate_to / 4 < deepest.tokens < extrapolate_to:  # further than that would be a guess
        beyond = np.linspace(deepest.tokens, extrapolate_to, 20)
        label = f"head break, extrapolated to the article's {extrapolate_to:,}"
        ax.plot(beyond, tables.cost_model(samples).seconds(0, beyond), ":", color="0.3", label=label)
        ax.axvspan(deepest.tokens, extrapolate_to, color="0.95", zorder=0)
    ax.set(yscale="log", xlim=(0, None))
    turns = format_quantity(deepest.break_s / deepest.turn_s)
    title = f"At {deepest.tokens:,.0f} tokens, one head break takes as long as {turns} normal turns"
    _label(ax, title, "conversation length (tokens)", _seconds(samples))


@styled
def conversation_cost(samples: pd.DataFrame, ax: Axes) -> None:
    """Draw the seconds added up turn by turn, for each way of holding the same conversation."""
    samples = tables.one_experiment(samples, case="appends only")
    totals = tables.conversation_totals(samples)
    running = samples.groupby(["trial", "case"]).seconds.cumsum()
    for index, (case, medians) in enumerate(running.groupby([samples.case, samples.turn]).median().groupby("case")):
        color, _, dashes = SERIES[index % len(SERIES)]
        label = f"{case}: {totals.hit_rate[totals.case == case].median():.1%} cached ({totals.source.iloc[0]})"
        ax.plot(medians.index.get_level_values("turn") + 1, medians, dashes, color=color, label=label)
    times = format_quantity(tables.ratio(totals, "rewrites", "appends only").median(), "×")
    ax.set(ylim=(0, None))
    _label(
        ax,
        f"With a rewrite in every turn, the conversation takes {times} as long",
        "turn",
        f"total {_seconds(samples)}",
    )


@styled
def hit_rate_range(samples: pd.DataFrame, ax: Axes) -> None:
    samples = tables.one_experiment(samples, case=".*% uncached")
    totals = tables.conversation_totals(samples).sort_values("read")
    best = totals.groupby("trial")[["seconds", "read"]].transform("first")
    uncached, cost = 100 * (1 - totals.hit_rate), totals.seconds / best.seconds
    _series(ax, 0, "in seconds, measured", uncached, cost, totals.case)
    ax.plot(uncached, totals.read / best.read, ":", color="0.3", label="in tokens, arithmetic")
    ax.axvspan(*PUBLISHED_UNCACHED, color="0.95", zorder=0, label="published range of popular agents")
    ax.set(xlim=(0, None), ylim=(0, None))
    worst = cost.groupby(totals.case, sort=False).median().iloc[-1]
    title = f"{uncached.max():.1f}% uncached takes {format_quantity(worst, '×')} as long as {uncached.min():.1f}%"
    _label(ax, title, f"input not cached (%, {totals.source.iloc[0]})", "cost ÷ the lowest rate's")


@styled
def inferred_counts(samples: pd.DataFrame, ax: Axes) -> None:
    samples = tables.one_experiment(samples, case="tested")
    tested = tables.with_inferred_counts(samples[samples.case == "tested"], samples[samples.case != "tested"])
    truth, source = tables.cached_tokens(tested)
    whiskers = [tested.cached_inferred - tested.inferred_low, tested.inferred_high - tested.cached_inferred]
    ax.errorbar(
        truth, tested.cached_inferred, whiskers, fmt="o", color=BLUE, capsize=2, label="inferred, with interval"
    )
    ax.axline((0, 0), slope=1, linestyle=":", color="0.4", label=f"equal to the {source} count")
    held = truth.between(tested.inferred_low, tested.inferred_high).sum()
    title = f"The interval from time alone holds the {source} count in {held} of {len(tested)} edits"
    _label(ax, title, f"cached tokens, {source}", "cached tokens, inferred")


@styled
def miss_against_hit(samples: pd.DataFrame, ax: Axes) -> None:
    """Draw the joules of misses and hits or, with no meter, their seconds, which are never passed off as energy."""
    windows = tables.energy_per_request(tables.one_experiment(samples, column="window_s"))
    signal, unit = ("joules", "joules above idle") if "joules" in windows else ("request_s", "seconds (not energy)")
    for index, (case, rows) in enumerate(windows.groupby("case")):
        _series(ax, index, f"{case}, measured", rows.output_tokens, rows[signal], rows.max_output)
    longest = tables.longest_output(windows)
    times = format_quantity(tables.ratio(longest, "miss", "hit", signal).median(), "×")
    what = "energy" if signal == "joules" else "time"
    title = f"With {longest.output_tokens.median():.0f} tokens of output, a miss takes {times} the {what} of a hit"
    ax.set(ylim=(min(0, windows[signal].min()), None))
    _label(ax, title, "output (tokens)", f"{unit} per request")
