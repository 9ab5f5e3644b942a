"""Applies a claim's rule to a measurement. The rules themselves are in data/published/claims.toml."""

from typing import Literal

import msgspec

from labutils.analysis.claims import Band, published
from labutils.stats import Estimate

Verdict = Literal["reproduced", "same_effect", "not_reproduced", "outdated", "inconclusive", "not_measured"]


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


CUT_FOR_TIME = "There has been no time for it. To measure it: continue the run with --minutes."
DISTURBED = "Trials that were disturbed cannot refute it."
HOSTED_RULES = (
    "Some hosted APIs cache only prompts that are long enough or carry a cache_control marker, and ours carry none."
)
TIME_IS_SILENT = "The server has no prefill timer, and its wait hardly depends on the prompt, so this cannot be told."
TOO_QUICK = "Reads this short are lost in the clock's jitter. Give a larger --tokens or --minutes."
