"""Follow-ups and big breaks at each depth. It needs no pandas, so the audit of a recording starts quickly."""

import math

import numpy as np

DEPTHS = ("to 32k", "to 64k", "to 128k", "past 128k")
DEPTH_TOPS = (32_000, 64_000, 128_000)  # inclusive


def is_big(reread: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    return reread > tokens / 2


def depth_rows(tokens: np.ndarray, reread: np.ndarray, added: np.ndarray) -> list[dict[str, object]]:
    """Return a row for each depth, given the follow-ups. A re-read is NaN if unknown, and `added` but for appends."""
    rows: list[dict[str, object]] = []
    places = np.searchsorted(DEPTH_TOPS, tokens)
    for place, depth in enumerate(DEPTHS):
        here = places == place
        known, new = (values[here & ~np.isnan(values)] for values in (reread, added))
        big = reread[here & is_big(reread, tokens)]
        rows.append(
            {
                "depth": depth,
                "follow_ups": int(here.sum()),
                "known": len(known),
                "pure_appends": len(new),
                "big_breaks": len(big),
                "big_break_share": float(big.sum() / known.sum()) if known.sum() else math.nan,
                "mean_big_reread": float(big.mean()) if len(big) else math.nan,
                "median_new_tokens": float(np.median(new)) if len(new) else math.nan,
            }
        )
    return rows
