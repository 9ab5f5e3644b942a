"""Did the server lose a prefix that the agent kept intact?"""

from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from labutils.traffic.audit.auditor import Turn

BLOCK_TOKENS = 128  # servers that cache in blocks round down by about this
LARGEST_BLOCK_TOKENS = 1024
SHORTEST_TELLING_S = 0.1


class MissSpotter:
    """Goes by the server's count or, with none, by time against the longest cold read seen."""

    def __init__(self) -> None:
        self._cold: dict[str, tuple[int, float]] = {}

    def spot(self, turn: "Turn", use_time: bool = True) -> Literal["reported", "inferred"] | None:
        total, kept, follows = turn.prompt_tokens, turn.cached_expected, turn.predecessor is not None
        if turn.cached_reported is not None:
            missing = kept - turn.cached_reported
            allowed = min(max(BLOCK_TOKENS, kept / 2), max(LARGEST_BLOCK_TOKENS, total / 4))
            return "reported" if follows and missing > allowed else None
        if not use_time or turn.seconds is None or turn.seconds < SHORTEST_TELLING_S:
            return None
        cold_tokens, cold_s = self._cold.get(turn.model, (0, 0.0))
        if kept < total / 10 and total > cold_tokens:
            self._cold[turn.model] = (total, turn.seconds)
        if not (follows and cold_tokens):
            return None
        # Time grows somewhere between linearly and quadratically, so each bound takes the safer of the two.
        n, k = total / cold_tokens, kept / cold_tokens
        slowest_hit, quickest_miss = cold_s * max(n - k, n**2 - k**2), cold_s * min(n, n**2)
        return "inferred" if turn.seconds > max(3 * slowest_hit, 0.4 * quickest_miss) else None
