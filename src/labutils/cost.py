"""The cost model: reading from `cached` tokens up to `total` takes a + b(n − k) + c(n² − k²) seconds."""

from typing import Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import nnls


def _terms(cached: ArrayLike, total: ArrayLike) -> np.ndarray:
    k, n = np.broadcast_arrays(np.asarray(cached, float), np.asarray(total, float))
    return np.stack([np.ones_like(n), n - k, n**2 - k**2], axis=-1)


class CostModel(msgspec.Struct, frozen=True):
    a: float  # seconds per request
    b: float  # per token read
    c: float  # per token squared: attention over all that came before
    longest: int  # past this many tokens the model extrapolates

    def seconds(self, cached: ArrayLike, total: ArrayLike) -> Any:
        return _terms(cached, total) @ np.array([self.a, self.b, self.c])

    @classmethod
    def fit(cls, cached: ArrayLike, total: ArrayLike, seconds: ArrayLike) -> "CostModel":
        """Non-negative terms and relative errors, so that a hit counts as much as a miss."""
        weighted = _terms(cached, total) / np.asarray(seconds, float)[:, None]
        scale = np.maximum(np.abs(weighted).max(axis=0), 1e-300)
        a, b, c = nnls(weighted / scale, np.ones(len(weighted)))[0] / scale
        return cls(float(a), float(b), float(c), int(np.max(np.asarray(total))))
