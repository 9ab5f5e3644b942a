"""The report of one run, as a short paper: page one, the disagreements, a section for each notebook, and the end."""

from labutils.analysis.claims import TUNE, is_judging_notebook, published
from labutils.analysis.verdicts import Outcome
from labutils.common.files import read_bytes
from labutils.reporting import closing
from labutils.reporting.claim_rows import claim_row, measure_of, verdict_table
from labutils.reporting.document import Bullets, Command, Document, Span, Text
from labutils.reporting.opening import SET_UP, add_opening
from labutils.runs.description import model_notices, run_facts
from labutils.runs.findings_files import item_file
from labutils.runs.saved_run import SavedRun


def study_report(run: SavedRun) -> Document:
    if list(run.findings) == [TUNE] and not run.manifest.plan:
        return _tuning_report(run)
    document = Document("Prompt caching, measured again")
    add_opening(document, run, run.problems + _lost_figures(run))
    disagreements = _disagreements(run)
    if disagreements:
        document.heading("Where this run and the articles disagree")
        document.add(Bullets(disagreements))
    for notebook, findings in run.findings.items():
        if notebook != SET_UP and (findings.items or any(each.estimate for each in findings.claims.values())):
            _add_section(document, run, notebook)
    closing.add_conclusion(document, run, len(disagreements))
    closing.add_unmeasured(document, run)
    closing.add_method(document, run)
    closing.add_terms(document)
    return document


def _tuning_report(run: SavedRun) -> Document:
    document = Document("Prompt caching: the server's settings")
    document.callout(run.problems + _lost_figures(run), "problem")
    document.callout(model_notices(run.manifest) + run.progress_notices, "notice")
    _add_section(document, run, TUNE)
    document.heading("Set-up")
    document.add(Bullets([[Span(f"{name}: ", "strong"), Span(value)] for name, value in _tuning_facts(run).items()]))
    return document


def _tuning_facts(run: SavedRun) -> dict[str, str]:
    left_out = ("Server settings", "Seconds are")  # each candidate has its own, and waits are the caller's
    return {name: value for name, value in run_facts(run.manifest).items() if name not in left_out}


def _lost_figures(run: SavedRun) -> list[str]:
    files = [
        run.folder / item_file(notebook, name, "svg")
        for notebook, findings in run.findings.items()
        for name, item in findings.items.items()
        if item.kind == "figure"
    ]
    return [f"The figure {file.name} is gone from the run folder." for file in files if not file.is_file()]


def _disagreements(run: SavedRun) -> list[Text]:
    """Return what the notebooks point out, then the verdicts against an article, then the sizes that differ."""
    outcomes = run.outcomes.values()
    against = [_both_sides(outcome) for outcome in outcomes if outcome.verdict in ("not_reproduced", "outdated")]
    pointed_out = [
        _with_a_lead(item.text)
        for notebook, findings in run.findings.items()
        for item in findings.items.values()
        if item.kind == "disagreement" and is_judging_notebook(notebook)
    ]
    return pointed_out + against + [_both_sides(outcome) for outcome in outcomes if _has_another_size(outcome, run)]


def _has_another_size(outcome: Outcome, run: SavedRun) -> bool:
    """Return whether the size clearly differs from the article's, in a run that was able to match it."""
    claim, measured = published().claims[outcome.id], outcome.estimate
    if outcome.verdict != "same_effect" or not (measured and claim.reproduced) or claim.reproduced.touches(measured):
        return False
    if claim.measure_in_format_1 and not outcome.measure:
        return False
    is_builtin = "main" in run.manifest.models and run.manifest.models["main"].builtin
    return not (claim.about_size and (is_builtin or outcome.below_scale))


def _both_sides(outcome: Outcome) -> Text:
    claim, row = published().claims[outcome.id], claim_row(outcome)
    ours = f"Our measure ({measure_of(outcome)}) came to {row['measured']}."
    spans = [
        Span(f"Claim: “{claim.statement}.” ", "strong"),
        Span(f"Article {claim.article} reports: {claim.published_text}. {ours} "),
        Span(row["verdict"], "verdict"),
    ]
    return spans + [Span(note, "note") for note in outcome.notes]


def _with_a_lead(text: str) -> Text:
    first, stop, rest = text.partition(". ")
    return [Span(first + stop, "strong"), Span(rest)]


def _add_section(document: Document, run: SavedRun, notebook: str) -> None:
    findings, is_shipped = run.findings[notebook], is_judging_notebook(notebook)
    shares_title = any(other.title == findings.title for name, other in run.findings.items() if name != notebook)
    is_named = not is_shipped and (shares_title or findings.claims)
    document.heading(f"{findings.title} (your notebook {notebook})" if is_named else findings.title)
    for name, item in findings.items.items():
        if item.kind == "prose":
            document.markdown(item.text)
        elif item.kind == "text" or (item.kind == "disagreement" and not is_shipped):
            document.say(item.text)
        elif item.kind == "command":
            document.add(Command(item.text))
        elif item.kind == "table":
            document.table(item.rows, item.text)
        elif item.kind == "figure":
            file = run.folder / item_file(notebook, name, "svg")
            if file.is_file():
                document.figure(read_bytes(file), item.text)

    known = published().claims
    judged = [outcome for name, outcome in run.outcomes_of(notebook).items() if name in known and outcome.estimate]
    if judged and not is_shipped:
        document.say("These verdicts are this notebook's own, and appear nowhere else in the report.")
    if judged:
        document.add(verdict_table(judged))
