"""Medians with intervals that assume nothing about the distribution, and how numbers are written."""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate
from statistics import median

import msgspec

__all__ = ["Estimate", "contrast", "estimate", "format_quantity", "format_seconds"]

CLEAR_HIT = 2  # times faster than cold; the speedup claim's own threshold
NO_HIT = "The cache gave no clear hit in this run, so there was nothing to lose."
SHORTEST_TIMED_S = 0.02  # a quicker read is lost in the clock's jitter
MIN_FOR_INTERVAL = 6  # with fewer values, even the whole range holds the median less than 95% of the time
# While a verdict is open, a study adds trials up to these counts. Each further look is a further chance of
# error, so the interval is one rank wider here, which keeps the chance over all looks under 5%.
STAGES = (12, 24)


class Estimate(msgspec.Struct, frozen=True):
    value: float
    low: float
    high: float
    n: int
    spread: str  # "95% interval", "range" or "single value"

    def text(self, unit: str = "") -> str:
        """Return the value with its spread, as in "761× (95% interval 702× to 790×, n = 6)"."""
        value, low, high = (format_quantity(each, unit) for each in (self.value, self.low, self.high))
        if self.spread == "single value":
            return value
        if low == high:
            return f"{value} (n = {self.n})"
        return f"{value} ({self.spread} {low} to {high}, n = {self.n})"


def estimate(values: Iterable[float]) -> Estimate:
    """Return the median, with the two values between which the true median lies at least 95% of the time."""
    ordered = sorted(map(float, values))
    n = len(ordered)
    if not n or not all(map(math.isfinite, ordered)):
        raise ValueError("an estimate needs at least one value, and all of them finite")
    outside = _values_outside(n)
    if n in STAGES:
        outside -= 1
    spread = "95% interval"
    if n < MIN_FOR_INTERVAL:
        spread = "range" if n > 1 else "single value"
    return Estimate(median(ordered), ordered[outside], ordered[-1 - outside], n, spread)


def _values_outside(n: int) -> int:
    """Return how many of n values can be left out at each end, with at most 2.5% of error on either side."""
    outside = 0
    tail = 1 + n  # of the 2**n ways for values to fall about the median, those with at most one on this side
    while 40 * tail <= 2**n:
        outside += 1
        tail += math.comb(n, outside + 1)
    return outside


def contrast(values: Sequence[float], baseline: Sequence[float], as_ratio: bool) -> Estimate:
    """Return how two independent sets of trials differ: the median over all pairs, with Mann and Whitney's interval."""
    pairs = sorted(value / base if as_ratio else value - base for value in values for base in baseline)
    fewer, more = sorted((len(values), len(baseline)))
    if fewer < MIN_FOR_INTERVAL:
        return Estimate(median(pairs), pairs[0], pairs[-1], fewer, "range" if more > 1 else "single value")
    # ways[u]: the orderings of the two sets in which u pairs go one way. It is a Gaussian binomial.
    ways = [1] + [0] * (len(pairs) // 2)
    for size in range(1, fewer + 1):
        for u in range(len(ways) - 1, more + size - 1, -1):
            ways[u] -= ways[u - more - size]
        for u in range(size, len(ways)):
            ways[u] += ways[u - size]
    outside = sum(40 * tail <= math.comb(fewer + more, fewer) for tail in accumulate(ways)) - 1
    return Estimate(median(pairs), pairs[outside], pairs[-1 - outside], fewer, "95% interval")


def format_quantity(value: float, unit: str = "") -> str:
    """Return three significant digits, or the whole number. A share of 1 takes the unit "%"."""
    if math.isnan(value):
        return "unknown"
    if unit == "%":
        value *= 100
    suffix = unit if unit in ("", "%", "×") else f" {unit}"
    return _digits(value) + suffix


def format_seconds(seconds: float) -> str:
    """Return a time as people say it, from "42.0 ms" to "4.09 hours"."""
    unit, unit_s = time_unit(seconds)
    return format_quantity(seconds / unit_s, unit)


def time_unit(seconds: float) -> tuple[str, float]:
    """Return the unit in which people would say this time, and its length in seconds."""
    for unit, length, below in [("ms", 0.001, 1), ("s", 1, 90), ("minutes", 60, 7_200)]:
        if abs(seconds) < below:
            return unit, length
    return "hours", 3_600


def _digits(value: float) -> str:
    if math.isinf(value):
        return "∞" if value > 0 else "-∞"
    if abs(value) >= 1e18 or 0 < abs(value) < 1e-9:
        return f"{value:.3g}"
    rounded = float(f"{value:.3g}")
    if value == int(value) or abs(rounded) >= 100:
        return f"{value:,.0f}"
    decimals = 2 - math.floor(math.log10(abs(rounded)))
    return f"{value:.{decimals}f}"
