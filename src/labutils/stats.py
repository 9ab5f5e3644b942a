"""Medians with intervals that assume nothing about the distribution, and how numbers are written."""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate
from statistics import median

import msgspec

CLEAR_HIT = 2  # times faster than cold; the speedup claim's own threshold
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
        if self.spread == "single value":
            return f"{written(self.value, unit)} (n = 1)"
        bounds = f"{written(self.low, unit)} to {written(self.high, unit)}"
        return f"{written(self.value, unit)} ({self.spread} {bounds}, n = {self.n})"


def estimate(values: Iterable[float]) -> Estimate:
    """The median, between the order statistics that hold the true one at least 95% of the time."""
    ordered = sorted(map(float, values))
    n = len(ordered)
    if not n or not all(map(math.isfinite, ordered)):
        raise ValueError("an estimate needs at least one value, and all of them finite")
    outside, ways = 0, 1
    while (ways := ways + math.comb(n, outside + 1)) * 40 <= 2**n:
        outside += 1
    if n in STAGES:
        outside -= 1
    spread = "95% interval" if n >= MIN_FOR_INTERVAL else "range" if n > 1 else "single value"
    return Estimate(median(ordered), ordered[outside], ordered[-1 - outside], n, spread)


def contrast(values: Sequence[float], baseline: Sequence[float], as_ratio: bool) -> Estimate:
    """How two independent sets of trials differ: the median over all pairs, with Mann and Whitney's interval."""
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


def written(value: float, unit: str = "") -> str:
    """Three significant digits, or the whole number. A share takes the unit "%"."""
    if math.isnan(value):
        return "unknown"
    if unit == "%":
        value *= 100
    rounded = float(f"{value:.3g}")
    if value == int(value) or abs(rounded) >= 100:
        digits = f"{value:,.0f}"
    else:
        digits = f"{value:.{2 - math.floor(math.log10(abs(rounded)))}f}"
    return digits + (unit if unit in ("", "%", "×") else f" {unit}")
