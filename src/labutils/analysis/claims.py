"""The articles' claims with their published values and rules, as read from data/published/claims.toml."""

import math
from functools import cache

import msgspec

from labutils.common import paths
from labutils.stats import Estimate


class Band(msgspec.Struct, forbid_unknown_fields=True, frozen=True):
    at_least: float = -math.inf
    over: float = -math.inf
    at_most: float = math.inf
    under: float = math.inf

    def holds(self, measured: Estimate) -> bool:
        return self._spans(measured.low, measured.high)

    def touches(self, measured: Estimate) -> bool:
        return self._spans(measured.high, measured.low)

    def _spans(self, above_floor: float, below_ceiling: float) -> bool:
        floor_holds = above_floor >= self.at_least and above_floor > self.over
        return floor_holds and below_ceiling <= self.at_most and below_ceiling < self.under


class Claim(msgspec.Struct, kw_only=True, forbid_unknown_fields=True, frozen=True):
    """One entry of claims.toml, whose opening comment explains the fields."""

    article: int
    statement: str
    published_text: str
    published: float | None = None
    headline: bool = False
    notebook: str
    measure: str
    counted_by: str = "repeats"
    unit: str = ""
    reproduced: Band | None = None
    same_effect: Band | None = None
    not_reproduced: Band | None = None
    about_size: bool = False
    scale: int | None = None
    refutable_below_scale: bool = True
    servers: tuple[str, ...] = ()
    models: str = ""
    outdated_since: str = ""
    advice: str = ""


class PublishedScenario(msgspec.Struct, forbid_unknown_fields=True):
    """What article 2 found: the agents that break the cache in it, and those that keep it."""

    title: str
    breaks: tuple[str, ...] = ()
    holds: tuple[str, ...] = ()


class Published(msgspec.Struct, forbid_unknown_fields=True):
    articles: dict[str, str]
    cases: dict[str, tuple[int, float]]  # article 1's table: tokens and seconds
    scenarios: dict[str, PublishedScenario]
    claims: dict[str, Claim]


@cache
def published() -> Published:
    return msgspec.toml.decode(paths.bundled("data/published/claims.toml").read_bytes(), type=Published)


def is_judging_notebook(notebook: str) -> bool:
    """Return whether this is one of the shipped notebooks, which alone give a run its verdicts."""
    return any(claim.notebook == notebook for claim in published().claims.values())
