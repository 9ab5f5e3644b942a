"""A claim and its verdict as text, for the console, a notebook and the PDF."""

import math

import msgspec

from labutils.analysis.claims import Band, published
from labutils.analysis.verdicts import Outcome
from labutils.runs.saved_run import SavedRun
from labutils.stats import format_quantity


def claim_row(outcome: Outcome) -> dict[str, str]:
    claim, measured = published().claims[outcome.id], outcome.estimate
    return {
        "id": outcome.id,
        "statement": claim.statement,
        "published": claim.published_text,
        "measured": measured.text(outcome.unit) if measured else "–",
        "measure": f"[{claim.measure}]" if measured else "",
        "verdict": outcome.verdict.replace("_", " "),
        "notes": " ".join(outcome.notes),
    }


def headline_rows(run: SavedRun) -> list[dict[str, str]]:
    return [claim_row(run.outcomes[name]) for name, claim in published().claims.items() if claim.headline]


def rule_text(claim_id: str) -> str:
    claim = published().claims[claim_id]

    def bounds(band: Band) -> str:
        limits = {name: value for name, value in msgspec.structs.asdict(band).items() if math.isfinite(value)}
        return " and ".join(
            f"{name.replace('_', ' ')} {format_quantity(value, claim.unit)}" for name, value in limits.items()
        )

    bands = {
        "reproduced": claim.reproduced,
        "same effect": claim.same_effect,
        "not reproduced": claim.not_reproduced,
    }
    return "; ".join(f"{verdict}: {bounds(band)}" for verdict, band in bands.items() if band)
