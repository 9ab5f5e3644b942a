"""The articles' claims, and the verdict that each one's rule gives a measurement."""

import math
from functools import cache
from typing import Literal

import msgspec

from labutils import paths
from labutils.stats import Estimate

Verdict = Literal["reproduced", "same_effect", "not_reproduced", "outdated", "inconclusive", "not_measured"]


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


class Scenario(msgspec.Struct, forbid_unknown_fields=True):
    """What article 2 found: the agents that break the cache in it, and those that keep it."""

    title: str
    breaks: tuple[str, ...] = ()
    holds: tuple[str, ...] = ()


class Published(msgspec.Struct, forbid_unknown_fields=True):
    articles: dict[str, str]
    cases: dict[str, tuple[int, float]]  # article 1's table: tokens and seconds
    scenarios: dict[str, Scenario]
    claims: dict[str, Claim]


@cache
def published() -> Published:
    return msgspec.toml.decode(paths.bundled("data/published/claims.toml").read_bytes(), type=Published)


class Outcome(msgspec.Struct, kw_only=True):
    """One row of claims.json."""

    id: str
    verdict: Verdict
    published: float | None
    measured: float | None = None
    low: float | None = None
    high: float | None = None
    evidence: str | None = None
    unit: str = ""
    n: int = 0
    spread: str = ""
    tokens: int | None = None
    below_scale: bool = False
    undecided: bool = False  # its interval crosses a threshold, so more trials may settle it
    notes: list[str] = []
    values: list[float] = []

    @property
    def estimate(self) -> Estimate | None:
        if self.measured is None or self.low is None or self.high is None:
            return None
        return Estimate(self.measured, self.low, self.high, self.n, self.spread)


def not_measured(claim_id: str, why: str) -> Outcome:
    claim = published().claims[claim_id]
    return Outcome(id=claim_id, verdict="not_measured", published=claim.published, unit=claim.unit, notes=[why])


def judge(
    claim_id: str,
    measured: Estimate,
    *,
    tokens: int | None = None,
    builtin: bool = False,
    superseded: bool = False,
    void: str | None = None,
    doubt: str | None = None,
    evidence: str = "live",
) -> Outcome:
    """Apply the claim's rule. `void` says why the measurement shows nothing, if its control failed.

    `doubt` says why it may confirm the claim but not refute it. `superseded` says that the server showed the
    newer behaviour that outdates the claim.
    """
    claim = published().claims[claim_id]
    bands: list[tuple[Verdict, Band | None]] = [
        ("reproduced", claim.reproduced),
        ("same_effect", claim.same_effect),
        ("not_reproduced", claim.not_reproduced),
    ]
    verdict: Verdict = next((name for name, band in bands if band and band.holds(measured)), "inconclusive")
    below_scale = bool(claim.scale and tokens and tokens < 0.99 * claim.scale)
    notes = [f"Ran at {tokens:,} tokens, below the article's {claim.scale:,}."] if below_scale else []
    undecided = not void and verdict == "inconclusive" and any(band and band.touches(measured) for _, band in bands)
    if void:
        verdict = "inconclusive"
        notes.append(void)
    elif verdict == "inconclusive":
        notes.append("Its spread crosses a rule's threshold." if undecided else "The result lies between two rules.")
    elif verdict == "reproduced" and claim.about_size and (builtin or below_scale):
        verdict = "same_effect"
        notes.append(f"A size cannot be reproduced {'on the built-in model' if builtin else 'at this scale'}.")
    elif verdict == "not_reproduced" and below_scale and not claim.refutable_below_scale:
        verdict = "inconclusive"
        notes.append("The effect grows with size, so a smaller run cannot refute it.")
    elif verdict == "not_reproduced" and superseded and claim.outdated_since:
        verdict = "outdated"
        notes.append(f"True when published; not since {claim.outdated_since}.")
    elif verdict == "not_reproduced" and doubt:
        verdict = "inconclusive"
        notes.append(doubt)
    return Outcome(
        id=claim_id,
        verdict=verdict,
        published=claim.published,
        measured=measured.value,
        low=measured.low,
        high=measured.high,
        evidence=evidence,
        unit=claim.unit,
        n=measured.n,
        spread=measured.spread,
        tokens=tokens,
        below_scale=below_scale,
        undecided=undecided,
        notes=notes,
    )
