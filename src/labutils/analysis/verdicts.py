"""Applies a claim's rule to a measurement. The rules themselves are in data/published/claims.toml."""

from typing import Literal

import msgspec

from labutils.analysis.claims import Band, Claim, published
from labutils.stats import Estimate

Verdict = Literal["reproduced", "same_effect", "not_reproduced", "outdated", "inconclusive", "not_measured"]
FOUND = ("reproduced", "same_effect")  # the verdicts that say that the effect is there

DISTURBED = "Trials that were disturbed cannot refute it."
HOSTED_RULES = (
    "Some hosted APIs cache only prompts that are long enough or carry a cache_control marker, and ours carry none."
)
TIME_IS_SILENT = "The server has no prefill timer, and its wait hardly depends on the prompt, so this cannot be told."
TOO_QUICK = "Reads this short are lost in the clock's jitter. Give a larger --tokens or --minutes."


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
    measure: str = ""  # what was measured, and
    rule: str = ""  # the rule that decided, both as they were when it was judged
    advice: str = ""  # with this run's own figures
    needs: str = ""  # if it was not measured: what that would take, as a key of [needs] in claims.toml
    notes: list[str] = []
    values: list[float] = []

    @property
    def estimate(self) -> Estimate | None:
        if self.measured is None or self.low is None or self.high is None:
            return None
        return Estimate(self.measured, self.low, self.high, self.n, self.spread)


def not_measured(claim_id: str, why: str = "", needs: str = "") -> Outcome:
    """Give either the reason in words, or the key of what the run would need."""
    claim = published().claims[claim_id]
    if needs:
        need = published().needs[needs]
        why = f"It needs: {need.what}. To measure it: {need.command}"
    return Outcome(
        id=claim_id, verdict="not_measured", published=claim.published, unit=claim.unit, needs=needs, notes=[why]
    )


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
    verdict = _verdict_by_size(claim, measured)
    below_scale = bool(claim.scale and tokens and tokens < 0.99 * claim.scale)
    notes = [f"It was measured at {tokens:,} tokens, below the article's {claim.scale:,}."] if below_scale else []
    undecided = (
        not void and verdict == "inconclusive" and any(band.touches(measured) for band in _bands(claim).values())
    )
    if void:
        verdict = "inconclusive"
        notes.append(void)
    elif verdict == "inconclusive":
        notes.append("The trials fall on both sides of a limit." if undecided else "The result lies between them.")
    elif verdict == "reproduced" and claim.about_size and (builtin or below_scale):
        verdict = "same_effect"
        lacking = "a real model" if builtin else "a prompt of the article's length"
        notes.insert(0, f"But this claim's size depends on the set-up, so reproducing it takes {lacking}.")
    elif verdict == "not_reproduced" and below_scale and not claim.refutable_below_scale:
        verdict = "inconclusive"
        notes.insert(0, "But the effect grows with the prompt, so a shorter one cannot refute it.")
    elif verdict == "not_reproduced" and builtin and not claim.refutable_on_builtin:
        verdict = "inconclusive"
        notes.insert(0, "But the built-in model is so small that it can hide this effect.")
    elif verdict == "not_reproduced" and superseded and claim.outdated_since:
        verdict = "outdated"
        notes.append(f"But the article was right for its time: this changed with {claim.outdated_since}.")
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
        measure=claim.measure,
        rule="" if void else deciding_rule(claim, measured),
        notes=notes,
    )


def deciding_rule(claim: Claim, measured: Estimate) -> str:
    """Return, as a sentence, the part of the claim's rule that this measurement meets."""
    limits = {
        verdict: f"{band.text(claim.unit)} is “{verdict_name(verdict)}”" for verdict, band in _bands(claim).items()
    }
    met = _verdict_by_size(claim, measured)
    if met == "inconclusive":
        return f"Rule: {', and '.join(limits.values())}."
    if met == "same_effect" and claim.reproduced:
        whole = f" over the whole {measured.spread}" if claim.reproduced.touches(measured) else ""
        return f"Rule: {limits[met]}, and “reproduced” needs {claim.reproduced.text(claim.unit)}{whole}."
    if met == "same_effect":
        return f"Rule: {limits[met]}. It cannot be “reproduced”, as {claim.never_reproduced}."
    return f"Rule: {limits[met]}."


def verdict_name(verdict: Verdict) -> str:
    return verdict.replace("_", " ")


def _bands(claim: Claim) -> dict[Verdict, Band]:
    bands: dict[Verdict, Band | None] = {
        "reproduced": claim.reproduced,
        "same_effect": claim.same_effect,
        "not_reproduced": claim.not_reproduced,
    }
    return {verdict: band for verdict, band in bands.items() if band}


def _verdict_by_size(claim: Claim, measured: Estimate) -> Verdict:
    """Return the first verdict whose band holds the whole interval, before any of the limits on a run."""
    return next((verdict for verdict, band in _bands(claim).items() if band.holds(measured)), "inconclusive")
