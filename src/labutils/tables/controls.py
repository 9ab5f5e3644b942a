"""Checks that an experiment did what it set out to do. One that did not can earn no verdict."""

import pandas as pd

from labutils.runs.server_facts import ModelInfo
from labutils.tables.experiments import conversation_totals, energy_per_request

FULL_BATCHES_FROM = 30_000  # tokens, for the built-in model on llama-server


def why_rates_were_missed(samples: pd.DataFrame, model: ModelInfo) -> str | None:
    """Return why the conversations of notebook 04 do not compare 97% with 92% cached, or None if they do."""
    totals = conversation_totals(samples)
    rates = totals.groupby("case").hit_rate.median()
    if model.builtin and model.engine == "llama-server" and samples.prompt_tokens.max() < FULL_BATCHES_FROM:
        return "The server's context is too short for each turn to fill a batch. Start it with -c 36864 or more."
    if model.stepped and totals.source.iloc[0] != "reported":
        return "The model resumes in steps and the server gives no count, so the hit rates were not 97% and 92%."
    if abs(rates["appends only"] - 0.97) > 0.01 or abs(rates["rewrites"] - 0.92) > 0.015:
        return f"The hit rates were {rates['appends only']:.1%} and {rates['rewrites']:.1%}, not 97% and 92%."
    return None


def metered_only_if_working(samples: pd.DataFrame) -> pd.DataFrame:
    """Return the samples, without their joules unless the meter rose 10% over idle in every window.

    A server on the CPU of a machine with an idle GPU would otherwise give a ratio of two noises.
    """
    windows = energy_per_request(samples)
    if "joules" in windows and (windows.rise_over_idle > 0.1).all():
        return samples
    return samples.drop(columns=samples.filter(like="_joules").columns)
