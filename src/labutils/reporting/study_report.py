"""Gathers what the PDF of one run says. reports/template/study.typ lays it out."""

from typing import Any

import msgspec

from labutils.analysis.claims import is_judging_notebook, published
from labutils.analysis.verdicts import Outcome
from labutils.common.files import read_bytes
from labutils.reporting.claim_rows import claim_row, headline_rows, rule_text
from labutils.reporting.pdf import compile_pdf
from labutils.runs.description import model_notices, run_facts
from labutils.runs.findings_files import item_file
from labutils.runs.saved_run import SavedRun

FOUND = ("reproduced", "same_effect")


def study_pdf(run: SavedRun) -> bytes:
    figures: dict[str, bytes] = {}
    problems = run.problems
    sections = [_section(run, notebook, figures, problems) for notebook in run.findings]
    claims, outcomes = published().claims, run.outcomes
    rows = {name: _full_row(outcome) for name, outcome in outcomes.items()}
    content = {
        "facts": run_facts(run.manifest),
        "notices": model_notices(run.manifest) + run.manifest.cuts + run.progress_notices,
        "problems": problems,
        "headlines": headline_rows(run),
        "advice": [claim.advice for name, claim in claims.items() if claim.advice and outcomes[name].verdict in FOUND],
        "cache_failed": outcomes["speedup"].verdict == "not_reproduced",
        "sections": [section for section in sections if section["items"] or section["claims"]],
        "measured": [row for name, row in rows.items() if outcomes[name].estimate],
        "unmeasured": [row for name, row in rows.items() if not outcomes[name].estimate],
        "articles": list(published().articles.values()),
        "format": run.manifest.format,
        "version": run.manifest.labutils,
    }
    return compile_pdf("study", content, figures)


def _section(run: SavedRun, notebook: str, figures: dict[str, bytes], problems: list[str]) -> dict[str, Any]:
    """Return one notebook's part of the report. Its drawings are added to `figures`, and any lost one to `problems`."""
    findings = run.findings[notebook]
    items = []
    for name, item in findings.items.items():
        entry = msgspec.structs.asdict(item)
        if item.kind == "figure":
            file = run.folder / str(item_file(notebook, name, item))
            if not file.is_file():
                problems.append(f"The figure {file.name} is gone from the run folder.")
                continue
            entry["file"] = f"{len(figures)}.svg"
            figures[entry["file"]] = read_bytes(file)
        items.append(entry)

    claims = published().claims
    own_verdicts = [
        _full_row(outcome)
        for name, outcome in run.outcomes_of(notebook).items()
        if name in claims and claims[name].notebook != notebook and outcome.estimate
    ]
    shares_title = any(other.title == findings.title for name, other in run.findings.items() if name != notebook)
    is_named = not is_judging_notebook(notebook) and (shares_title or findings.claims)
    title = f"{findings.title} (your notebook {notebook})" if is_named else findings.title
    return {"title": title, "items": items, "claims": own_verdicts}


def _full_row(outcome: Outcome) -> dict[str, Any]:
    row: dict[str, Any] = {"article": published().claims[outcome.id].article, "evidence": outcome.evidence or ""}
    if outcome.estimate:
        row["rule"] = rule_text(outcome.id)
    return claim_row(outcome) | row
