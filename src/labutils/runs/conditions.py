"""The machine that a run was measured on, and what else happened on it during a trial."""

import msgspec

GIB = 2**30


class Machine(msgspec.Struct, kw_only=True):
    system: str
    processor: str
    cores: int
    memory_bytes: int
    power: str


SWAP_LIMIT_BYTES = 256 * 2**20


class Conditions(msgspec.Struct, kw_only=True, omit_defaults=True):
    """What else happened during a trial."""

    other_cores: float = 0.0  # kept busy by other programs, on average
    peak_other_cores: float = 0.0  # the same, during the case that was hit hardest
    swap_growth_bytes: int = 0
    asleep_s: float = 0.0
    on_battery: bool = False
    other_client: bool = False  # another program used the server
    unwatched: list[str] = []  # what the system would not tell us

    def busy(self, cores: int) -> bool:
        return self.other_cores > max(0.4, cores / 8) or self.peak_other_cores > busy_limit(cores)


def busy_limit(cores: int) -> float:
    """Return how many cores other programs may use beside a timed request."""
    return max(0.25, cores / 8)
