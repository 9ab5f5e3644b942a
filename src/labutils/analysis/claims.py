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

    def text(self, unit: str) -> str:
        limits = {name: value for name, value in msgspec.structs.asdict(self).items() if math.isfinite(value)}
        if limits.keys() == {"at_least", "at_most"}:
            low, high = (_format_limit(value, unit) for value in limits.values())
            return f"exactly {low}" if low == high else f"{low} to {high}"
        return " and ".join(f"{name.replace('_', ' ')} {_format_limit(value, unit)}" for name, value in limits.items())

    def _spans(self, above_floor: float, below_ceiling: float) -> bool:
        floor_holds = above_floor >= self.at_least and above_floor > self.over
        return floor_holds and below_ceiling <= self.at_most and below_ceiling < self.under


def _format_limit(value: float, unit: str) -> str:
    """A limit is exact, so it gets no padding to three digits."""
    if unit == "%":
        return f"{100 * value:g}%"
    return f"{value:,g}{unit}" if unit in ("", "×") else f"{value:,g} {unit}"


class Claim(msgspec.Struct, kw_only=True, forbid_unknown_fields=True, frozen=True):
    """One entry of claims.toml, whose opening comment explains the fields."""

    article: int
    statement: str
    published_text: str
    published: float | None = None
    headline: bool = False
    notebook: str
    experiments: tuple[str, ...] = ()
    shown_in: tuple[str, ...] = ()
    measure: str
    counted_by: str = "repeats"
    unit: str = ""
    reproduced: Band | None = None
    same_effect: Band | None = None
    not_reproduced: Band | None = None
    about_size: bool = False
    never_reproduced: str = ""
    scale: int | None = None
    refutable_below_scale: bool = True
    refutable_on_builtin: bool = True
    needs_hit: bool = False
    needs: str = ""
    servers: tuple[str, ...] = ()
    models: str = ""
    outdated_since: str = ""
    advice: str = ""
    measure_in_format_1: str = ""


class Article(msgspec.Struct, forbid_unknown_fields=True):
    title: str  # our translation
    publisher: str
    language: str
    about: str


class Need(msgspec.Struct, forbid_unknown_fields=True):
    """Something that a run must have to measure a claim, and the command that measures it then."""

    what: str
    command: str


class PublishedScenario(msgspec.Struct, forbid_unknown_fields=True):
    """What article 2 found: the agents that break the cache in it, and those that keep it."""

    title: str
    breaks: tuple[str, ...] = ()
    holds: tuple[str, ...] = ()


class Published(msgspec.Struct, forbid_unknown_fields=True):
    articles: dict[str, Article]
    needs: dict[str, Need]
    cases: dict[str, tuple[int, float]]  # article 1's table: tokens and seconds
    scenarios: dict[str, PublishedScenario]
    traffic: dict[str, str]  # article 2's figures of real traffic, by the key of our measure
    claims: dict[str, Claim]


@cache
def published() -> Published:
    return msgspec.toml.decode(paths.bundled("data/published/claims.toml").read_bytes(), type=Published)


TUNE = "tune"
_WITHOUT_CLAIMS = ("10_resume", "11_capacity", "12_my_prompt", TUNE)


def is_judging_notebook(notebook: str) -> bool:
    """Return whether this is one of the shipped notebooks, which alone give a run its verdicts."""
    return notebook in _WITHOUT_CLAIMS or any(claim.notebook == notebook for claim in published().claims.values())
