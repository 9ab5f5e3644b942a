"""How fast a server reads, from times alone, when it is not known which requests were hits.

A *pace* is one setting of the cost model. Each pace of a wide grid is weighed by how well it explains all the times,
with any request free to have been a hit, a miss or a stray. Where several paces fit, all of them are kept.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

JITTER_S = 0.05  # keeps the scatter of very quick requests from passing for a large one
MOST_FITTED = 48  # requests
KEPT_PACES = 200
LONGEST_LOAD_S = 120
QUICKEST_USUAL_S = 1e-5  # for one token of a cold prompt
USUAL_OVERHEAD_S = 0.05
TOKENIZING_S = 1e-5  # for each token, cached or not
USUAL_READING_OVER_WRITING = 15  # tokens that a local server reads in the time in which it writes one

_SECONDS_PER_TOKEN = np.geomspace(5e-7, 0.1, 80)  # in a cold read of a typical prompt; a mock server takes no time
_DEPTHS = np.array([1e9, 64_000, 16_000, 4_000, 1_000, 250])  # at which attention doubles the cost of a token
_OVERHEADS_S = np.geomspace(0.004, 3, 11)
_NOISES = (0.15, 0.45)  # the scatter of the logarithm of a time, on a quiet machine and on a busy one
# A server that misses in nearly every request must be as easy to believe in as one that nearly never does.
_MISS_RATES, _MISS_RATE_WEIGHTS = (0.04, 0.5, 0.96), (0.6, 0.2, 0.2)


class Read(NamedTuple):
    """One timed request."""

    at_least_s: float  # the reading took between these two, which are equal if it was timed apart from all else
    at_most_s: float
    tokens: float
    least: float  # tokens that it reused if it was a hit
    most: float
    if_ignored: float  # tokens that it reused if the server ignored its change
    warm_chance: float  # that the server held it from before the recording
    load_chance: float  # that a miss also had to wait for the model to load


class Known(NamedTuple):
    """What is known of the server beside those times."""

    is_local: bool  # so that no network adds to them
    has_timer: bool  # they are its own, and not the caller's
    written_token_s: float | None  # the time in which it writes one token


@dataclass
class Paces:
    """Each array has a row for each pace."""

    overhead_s: np.ndarray
    token_s: np.ndarray  # at the head of a prompt
    depth: np.ndarray

    def seconds(self, tokens: np.ndarray | float, cached: np.ndarray | float) -> np.ndarray:
        return self.overhead_s + self.token_s * _work(tokens, cached, self.depth)

    def cached_for(self, tokens: float, seconds: float) -> float:
        """Return the cached tokens with which a request takes this long, at the median pace."""
        saved = np.maximum(0, self.seconds(tokens, 0) - seconds) / self.token_s
        return float(np.median(self.depth * (np.sqrt(1 + 2 * saved / self.depth) - 1)))


def _work(tokens: np.ndarray | float, cached: np.ndarray | float, depth: np.ndarray) -> np.ndarray:
    return (tokens - cached) * (1 + (tokens + cached) / (2 * depth))


def _as_columns(reads: Sequence[Read]) -> dict[str, np.ndarray]:
    return dict(zip(Read._fields, np.array(reads, float).T, strict=True))


def fit(reads: Sequence[Read], known: Known) -> Paces:
    """Return paces that are drawn in proportion to how well they explain these requests."""
    typical = float(np.median([read.tokens for read in reads]))
    axes = np.meshgrid(_OVERHEADS_S, _SECONDS_PER_TOKEN, _DEPTHS)
    overhead_s, rate, depth = (axis.reshape(-1, 1) for axis in axes)
    grid = Paces(overhead_s, rate * typical / _work(typical, 0, depth), depth)

    columns, by_assumption = _as_columns(_most_telling(reads)), []
    for noise in _NOISES:
        as_hit, as_miss = _likelihoods(grid, columns, noise)
        for share, weight in zip(_MISS_RATES, _MISS_RATE_WEIGHTS, strict=True):
            by_assumption.append(np.log((1 - share) * as_hit + share * as_miss).sum(axis=1) + math.log(weight))
    scores = np.stack(by_assumption, axis=1) - _implausibility(overhead_s, rate, typical, known)
    weights = np.cumsum(np.exp(scores - scores.max()).sum(axis=1))
    drawn = np.searchsorted(weights, (np.arange(KEPT_PACES) + 0.5) / KEPT_PACES * weights[-1])
    return Paces(grid.overhead_s[drawn], grid.token_s[drawn], grid.depth[drawn])


def _implausibility(overhead_s: np.ndarray, rate: np.ndarray, tokens: float, known: Known) -> np.ndarray:
    """Return what speaks against each pace before any time is seen, as the logarithm of a factor."""
    against = np.where(rate < QUICKEST_USUAL_S, math.log(1_000 if known.is_local else 10), 0)
    if known.written_token_s:
        against += (np.log(known.written_token_s / rate / USUAL_READING_OVER_WRITING) / math.log(3)) ** 2 / 2
    if known.is_local:
        usual_s = max(USUAL_OVERHEAD_S, 2 * (known.written_token_s or 0))
        usual_s += 0 if known.has_timer else tokens * TOKENIZING_S
        against += (np.maximum(0, np.log(overhead_s / usual_s)) / math.log(1.7)) ** 2 / 2
    return against


def _most_telling(reads: Sequence[Read]) -> list[Read]:
    """Return a few of many, spread evenly over both the cold requests and the others."""
    cold = [read for read in reads if read.most < read.tokens / 2]
    others = [read for read in reads if read.most >= read.tokens / 2]
    cold = cold[:: math.ceil(len(cold) / (MOST_FITTED / 3)) or 1]
    return cold + others[:: math.ceil(len(others) / (MOST_FITTED - len(cold))) or 1]


def _likelihoods(paces: Paces, reads: dict[str, np.ndarray], noise: float) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each pace and request, how likely its time is if it was a hit, and if it was a miss."""
    tokens = reads["tokens"]
    at_least, at_most = (np.log(reads[name] + JITTER_S) for name in ("at_least_s", "at_most_s"))

    def between(low_s: np.ndarray, high_s: np.ndarray) -> np.ndarray:
        low, high = np.log(low_s + JITTER_S), np.log(high_s + JITTER_S)
        distance = np.maximum(0, np.maximum(low - at_most, at_least - high))
        width = np.maximum(high - low, at_most - at_least) + noise * math.sqrt(2 * math.pi)
        return np.exp(-((distance / noise) ** 2) / 2) / width

    quickest, slowest, cold = (paces.seconds(tokens, cached) for cached in (reads["most"], reads["least"], 0))
    load_chance, warm_chance = reads["load_chance"], reads["warm_chance"]
    with_a_load = load_chance * between(cold, cold + LONGEST_LOAD_S)
    whole_miss = (1 - load_chance) * between(cold, cold) + with_a_load
    hit = 0.9 * between(quickest, slowest) + 0.1 * between(paces.seconds(tokens, reads["if_ignored"]), slowest)
    hit = np.where(reads["most"] < tokens / 10, (1 - load_chance) * hit + with_a_load, hit)
    miss = 0.7 * whole_miss + 0.3 * between(slowest, cold)
    # Much can slow a request down, but next to nothing can speed one up.
    stray = np.where(reads["at_most_s"] > quickest, 3e-3, 3e-5)
    otherwise = stray + warm_chance * 0.25 * (reads["at_least_s"] < 1.3 * cold)
    return (1 - warm_chance) * hit + otherwise, (1 - warm_chance) * miss + otherwise
