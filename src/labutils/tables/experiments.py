"""The tables of the shipped experiments, which their notebooks, figures and the explorer share."""

import numpy as np
import pandas as pd

from labutils.analysis.claims import published
from labutils.stats import format_seconds
from labutils.tables.basics import cached_tokens, one_experiment, trials_with


def by_length(samples: pd.DataFrame) -> pd.DataFrame:
    """Return the sweep over lengths. Cases A and B stand for the longest, so that it is not measured twice."""
    sweep = one_experiment(samples, column="length")
    cases = trials_with(samples, case="D: X at the head")
    cases = cases[cases.case.isin(sweep.case)]
    if cases.empty or cases.tokens.max() <= sweep.length.max():
        return sweep
    return pd.concat([sweep, cases.assign(length=cases.tokens)], ignore_index=True)


def beside_article(samples: pd.DataFrame) -> pd.DataFrame:
    """Return the medians of cases A to E next to article 1's table, as text."""
    ours = samples.groupby(["case", "trial"])[["prompt_tokens", "seconds"]].median().groupby("case").median()
    rows = {
        case: {
            "tokens in article 1": tokens,
            "time in article 1": f"{seconds:.3f} s",  # digit for digit
            "tokens here": ours.prompt_tokens[case],
            "time here": format_seconds(ours.seconds[case]),
        }
        for case, (tokens, seconds) in published().cases.items()
        if case in ours.index
    }
    return pd.DataFrame.from_dict(rows, "index").rename_axis("case")


def _cost_in_a_cold_read(growth: pd.DataFrame) -> pd.Series:
    """Return the seconds that each request of one growing conversation would add to a single long read.

    A short turn can waste most of a batch, so it counts for no more than its tokens cost in the steps around it.
    """
    read = growth.prompt_tokens - growth.cached_expected
    middle = growth.prompt_tokens - read / 2
    is_step = growth.case == "growth"
    per_token = np.interp(middle, middle[is_step], (growth.seconds / read)[is_step])
    return growth.seconds.where(is_step, np.minimum(growth.seconds, per_token * read))


def depth_steps(samples: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each step: a normal turn, the cold read that the running sum predicts, and any real break."""
    samples = one_experiment(samples, case="growth")
    growth = samples[samples.case != "head break"]
    sums = [_cost_in_a_cold_read(trial).cumsum() for _, trial in growth.groupby("trial")]
    turns = growth.assign(predicted_cold_s=pd.concat(sums))
    by_step = turns[turns.case == "normal turn"].groupby(["step", "trial"])
    steps = by_step.agg(
        tokens=("prompt_tokens", "last"),
        turn_s=("seconds", "median"),
        predicted_cold_s=("predicted_cold_s", "last"),
    )
    breaks = samples[samples.case == "head break"].set_index(["step", "trial"])
    steps = steps.assign(break_s=breaks.seconds, break_wait_s=breaks.wait_s).groupby("step").median()
    return steps.assign(prediction_error=steps.predicted_cold_s / steps.break_s - 1)


def conversation_totals(samples: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each trial and case: tokens sent and read, seconds, and the hit rate over all its requests."""
    counts, source = cached_tokens(samples)
    totals = (
        samples.assign(cached=counts)
        .groupby(["trial", "case"], sort=False)
        .agg(sent=("prompt_tokens", "sum"), cached=("cached", "sum"), seconds=("seconds", "sum"))
        .reset_index()
    )
    return totals.assign(read=totals.sent - totals.cached, hit_rate=totals.cached / totals.sent, source=source)


def energy_per_request(samples: pd.DataFrame) -> pd.DataFrame:
    """Return one row for each energy window: a request's seconds and, with a meter, its joules above idle.

    A counter that stood still in any window is broken, not free, and is left out of all of them.
    """
    windows = samples.dropna(subset="window_s")
    table = windows[["trial", "case", "max_output", "prompt_tokens"]].assign(
        output_tokens=windows.window_output / windows.window_requests,  # a real model may stop early
        request_s=samples.groupby(["trial", "case", "max_output"]).total_s.transform("mean"),  # without our own checks
    )
    metered = [column.removesuffix("_joules") for column in windows if column.endswith("_joules")]
    parts = [part for part in metered if (windows[f"{part}_joules"] > 0).all()]
    if not parts:
        return table
    idle = {part: windows[f"{part}_idle_watts"] * windows.window_s for part in parts}
    above = pd.DataFrame({f"{part}_joules": windows[f"{part}_joules"] - idle[part] for part in parts})
    rise = above.sum(axis="columns") / pd.DataFrame(idle).sum(axis="columns")
    above = above.div(windows.window_requests, axis="index")
    return table.join(above).assign(joules=above.sum(axis="columns"), rise_over_idle=rise)


def longest_output(windows: pd.DataFrame) -> pd.DataFrame:
    """Return the windows of that limit on output under which the model really said most."""
    return windows[windows.max_output == windows.groupby("max_output").output_tokens.median().idxmax()]


def broken_against_fixed(samples: pd.DataFrame) -> pd.DataFrame:
    """Return the extra tokens and seconds of each change, compared with announcing it in a new message."""
    samples = samples.assign(read=samples.prompt_tokens - cached_tokens(samples)[0])
    pairs = samples[samples.case != "cold"].pivot_table(["read", "seconds"], ["way", "trial"], "case", sort=False)
    extra = {"tokens": pairs["read"], "seconds": pairs["seconds"]}
    return (
        pd.DataFrame({name: both.broken - both.fixed for name, both in extra.items()})
        .groupby("way", sort=False)
        .median()
    )
