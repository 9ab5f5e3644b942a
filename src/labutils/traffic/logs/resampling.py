"""Ratios of sums with 95% intervals, from a seeded bootstrap that resamples whole conversations."""

import math
import operator
from collections.abc import Callable, Iterable
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd

from labutils.stats import Estimate, format_quantity

MIN_CONVERSATIONS = 10  # behind each sum of a ratio; with fewer it gets no interval
MAX_ROWS = 2_000  # more conversations are pooled at random, which keeps the spread and bounds the work
RESAMPLES = 2_000
TOO_FEW = "too few conversations with such requests for an interval"


def format_estimate(found: Estimate, unit: str) -> str:
    value, low, high = (format_quantity(each, unit) for each in (found.value, found.low, found.high))
    return f"{value} ({TOO_FEW})" if math.isnan(found.low) else f"{value} (95% interval {low} to {high})"


def add_up(conversation: np.ndarray, terms: Iterable[dict[str, Any]]) -> pd.DataFrame:
    """Return one row for each conversation, numbered from 0, and a column for each term that is not 0 throughout."""
    pool = np.arange(conversation.max(initial=-1) + 1)
    pool = pool if len(pool) <= MAX_ROWS else np.random.default_rng(0).permutation(pool) % MAX_ROWS
    row = pool[conversation]
    columns: dict[str, Any] = {"conversations": np.bincount(pool)}
    for name, values in ((name, np.asarray(values)) for group in terms for name, values in group.items()):
        adding = np.flatnonzero((values > 0) | (values < 0))  # NaN adds nothing
        if len(adding):
            total = np.bincount(row[adding], values[adding], min(len(pool), MAX_ROWS))
            columns[name] = total if (total % 1).any() else total.astype(int)
    return pd.DataFrame(columns)


def pack_sums(sums: pd.DataFrame) -> pd.DataFrame:
    """Return each sum as one line of text, which a run folder stores in a fraction of the space."""
    return pd.DataFrame({"name": sums.columns, "cells": [" ".join(f"{x:.12g}" for x in sums[name]) for name in sums]})


def unpack_sums(table: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame({row.name: np.array(row.cells.split(), float) for row in table.itertuples()})


class Resampled:
    def __init__(self, sums: pd.DataFrame) -> None:
        self.sums, self.conversations, rows = sums, int(sums.conversations.sum()), len(sums)
        picks = np.random.default_rng(0).integers(max(rows, 1), size=(RESAMPLES, rows))
        weights = np.array([np.ones(rows), *(np.bincount(pick, minlength=rows) for pick in picks)])
        self._totals = pd.DataFrame(weights @ sums.to_numpy(float), columns=sums.columns)  # row 0 is the data itself

    def ratio(self, *names: str, compare: Callable[[Any, Any], Any] = operator.truediv) -> Estimate:
        """Return a ÷ b for two names, and compare(a ÷ b, c ÷ d) for four. What the data cannot give is NaN."""
        a, b, *others = (self._totals.get(name, pd.Series(0.0, self._totals.index)) for name in names)
        value, *draws = (compare(a / b, others[0] / others[1]) if others else a / b).replace([np.inf, -np.inf], np.nan)
        behind = min(np.count_nonzero(self.sums.get(name, 0)) for name in names)
        if behind < MIN_CONVERSATIONS or math.isnan(value):
            return Estimate(value, math.nan, math.nan, self.conversations, "95% interval")
        # Plain percentiles are too narrow on few conversations, so go out as far as Student's t would.
        tail = NormalDist().cdf(-(1.96 + 2.6 / (behind - 1)) * math.sqrt(behind / (behind - 1)))
        low, high = map(float, np.nanquantile(draws, [tail, 1 - tail]))
        if low == high == 1 and not others:  # no exception was seen, so none can be resampled: the rule of three
            low -= 3 / behind
        return Estimate(value, low, high, self.conversations, "95% interval")
