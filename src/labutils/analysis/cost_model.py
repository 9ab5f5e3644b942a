"""The cost model: a prompt of n tokens, k of them cached, takes a + b(n − k) + c(n² − k²) + dn seconds."""

from typing import Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike

SHORTEST_READ = 30  # engines have a quicker path for a token or two, which says nothing about longer reads
POOR_FIT = 0.25
STRAY = 0.15  # slower than the others' fit by this share
MIN_ERROR = 0.06  # a fit cannot see how the machine will drift after it


def _terms(cached: ArrayLike, total: ArrayLike) -> np.ndarray:
    k, n = np.broadcast_arrays(np.asarray(cached, float), np.asarray(total, float))
    return np.stack([np.ones_like(n), n - k, n**2 - k**2, n], axis=-1)


class CostModel(msgspec.Struct, frozen=True):
    a: float  # seconds per request
    b: float  # per token read
    c: float  # per token squared: attention over all that came before
    d: float  # per token sent, cached or not: transfer and tokenizing
    longest: int  # past this many tokens the model extrapolates
    error: float = 0.0  # 95% of the fitted requests lie within this share of their time plus `slack_s`
    slack_s: float = 0.0  # keeps the jitter of very quick requests from passing for a large error

    def seconds(self, cached: ArrayLike, total: ArrayLike) -> Any:
        return _terms(cached, total) @ np.array([self.a, self.b, self.c, self.d])

    @classmethod
    def fit(cls, cached: ArrayLike, total: ArrayLike, seconds: ArrayLike) -> "CostModel":
        """Fit non-negative terms to relative errors, so that a hit counts as much as a miss."""
        from scipy.optimize import nnls  # slow to import, and most notebooks fit nothing

        seconds = np.asarray(seconds, float)
        terms = _terms(cached, total)
        weighted = terms / seconds[:, None]
        scale = np.maximum(np.abs(weighted).max(axis=0), 1e-300)
        weights = nnls(weighted / scale, np.ones(len(weighted)))[0] / scale
        slack_s = 0.1 * float(np.mean(seconds))
        error = np.quantile(np.abs(terms @ weights - seconds) / (seconds + slack_s), 0.95, method="higher")
        a, b, c, d = map(float, weights)
        return cls(a, b, c, d, int(np.max(np.asarray(total))), float(error), slack_s)

    @classmethod
    def fit_typical(cls, cached: ArrayLike, total: ArrayLike, seconds: ArrayLike) -> "CostModel":
        """Fit again without the requests that were far slower than the rest, leaving out at most a quarter.

        An engine can have a slow path, as llama-server has on a CPU for a last batch of under 64 tokens.
        """
        points = np.column_stack(np.broadcast_arrays(cached, total, seconds)).astype(float)
        points = points[points[:, 1] - points[:, 0] >= SHORTEST_READ]
        k, n, taken = points.T
        kept = np.ones(len(points), bool)
        for _ in range(5):  # the strays bend the first fit, and each round is bent less
            fit = cls.fit(*points[kept].T)
            excess = (taken - fit.seconds(k, n)) / (taken + fit.slack_s)
            kept = excess <= np.quantile(excess, 0.75, method="higher")
        return cls.fit(*points[kept | (excess < STRAY)].T)

    def infer_cached(self, total: int, seconds: float) -> tuple[int, int, int]:
        """Return the cached tokens that explain a time, as best guess, low and high.

        If time cannot tell, low is 0 and high is `total`.
        """
        grid = np.linspace(total, 0, 512)
        times = self.seconds(grid, total)
        margin = max(self.error, MIN_ERROR) * (seconds + self.slack_s)
        guess, low, high = np.interp([seconds, seconds + margin, seconds - margin], times, grid)
        # A hit is no quicker than a miss, or this took longer than any miss should.
        if times[-1] < 2 * times[0] or seconds - margin > times[-1]:
            return round(guess), 0, total
        return round(guess), min(int(low), max(0, total - SHORTEST_READ)), int(np.ceil(high))
