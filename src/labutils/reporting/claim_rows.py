"""A claim and its verdict as text, for the console, a notebook and the report."""

from collections.abc import Iterable

from labutils.analysis.claims import published
from labutils.analysis.verdicts import Outcome, deciding_rule, verdict_name
from labutils.reporting.document import Span, Table
from labutils.runs.saved_run import SavedRun


def claim_row(outcome: Outcome) -> dict[str, str]:
    claim, measured = published().claims[outcome.id], outcome.estimate
    rule = outcome.rule
    if measured and not outcome.measure:  # format 1 stores neither
        rule = "It was judged by an earlier rule." if claim.measure_in_format_1 else deciding_rule(claim, measured)
    return {
        "id": outcome.id,
        "statement": claim.statement,
        "published": claim.published_text,
        "measured": measured.text(outcome.unit) if measured else "–",
        "measure": f"Measured as: {measure_of(outcome)}." if measured else "",
        "verdict": verdict_name(outcome.verdict),
        "reasons": " ".join(filter(None, [rule, *outcome.notes])),
    }


def measure_of(outcome: Outcome) -> str:
    """Return in words what was measured, by the test that the claim had at that time."""
    claim = published().claims[outcome.id]
    return outcome.measure or claim.measure_in_format_1 or claim.measure


def verdict_table(outcomes: Iterable[Outcome]) -> Table:
    rows = []
    for outcome in outcomes:
        row = claim_row(outcome)
        source = f"Article {published().claims[outcome.id].article}; id {outcome.id}"
        rows.append(
            [
                [Span(row["statement"]), Span(source, "note")],
                [Span(row["published"])],
                [Span(row["measured"]), Span(row["measure"], "note")],
                [Span(row["verdict"], "verdict"), Span(row["reasons"], "note")],
            ]
        )
    return Table(["Claim", "Published", "Measured here", "Verdict"], rows, widths=[1.15, 0.7, 1.3, 1.45])


def what_it_needs(outcome: Outcome, run: SavedRun) -> tuple[str, str]:
    """Return what a run needs to measure this claim, and the command that measures it then."""
    claim = published().claims[outcome.id]
    if claim.notebook not in run.findings:
        absent = dict.fromkeys(
            each.notebook for each in published().claims.values() if each.notebook not in run.findings
        )
        if claim.notebook in run.missing:
            return "The rest of this run, which has not finished.", "make study RUN=data/runs/NAME"
        names = [name[3:] for name in absent if name not in run.missing]
        return "The notebooks that this run left out.", f"make study ONLY={','.join(names)}"
    if not outcome.needs:
        return " ".join(outcome.notes), ""
    need = published().needs[outcome.needs]
    return f"{need.what}.", need.command
