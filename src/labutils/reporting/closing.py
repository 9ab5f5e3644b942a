"""The end of a study's report: what was not measured, the conclusion, the method and the terms."""

from collections.abc import Mapping

from labutils import tables
from labutils.analysis.verdicts import FOUND, Outcome
from labutils.reporting.claim_rows import claim_row, what_it_needs
from labutils.reporting.document import Bullets, Command, Document, Paragraph, Span, Table, Text
from labutils.reporting.opening import SET_UP
from labutils.reporting.texts import texts
from labutils.runs.description import run_facts
from labutils.runs.saved_run import SavedRun


def add_conclusion(document: Document, run: SavedRun, disagreements: int) -> None:
    outcomes = run.outcomes
    tested = [outcome for outcome in outcomes.values() if outcome.estimate]
    if not tested:
        return
    held = sum(outcome.verdict in FOUND for outcome in tested)
    sentences = [f"Of the {len(tested)} claims that this run tested, it found the effect in {held}."]
    if outcomes["speedup"].verdict in FOUND and outcomes["head-break"].verdict in FOUND:
        resume = tables.resume_points(run.samples)
        is_stepped = run.manifest.models["main"].stepped or (resume is not None and not resume.is_plain)
        reach = (
            "everything after it, and on this model from text before it too" if is_stepped else "everything after it"
        )
        sentences.append(
            "The prompt cache saves nearly all of the reading, and one changed character takes that saving away from "
            f"{reach}. So a prompt should only ever grow at its end."
        )
    if outcomes["depth-128k"].verdict in FOUND:
        sentences.append("A break costs most late in a conversation, when there is the most to read again.")
    if outcomes["ollama-no-count"].verdict in FOUND:
        sentences.append(
            "The Ollama that we asked does not report what it cached, so only the time tells you of a break. "
            "Versions from 0.33.3 report it."
        )
    if disagreements:
        sentences.append("Read that together with the section “Where this run and the articles disagree”.")
    sentences.append(
        "To find the breaks in your own agent, save its requests with Prompt Cache Lab's command “make record”, and "
        "have them explained with “make audit”."
    )
    document.heading("Conclusion")
    document.say(" ".join(sentences))


def add_unmeasured(document: Document, run: SavedRun) -> None:
    groups: dict[tuple[str, str], list[Outcome]] = {}
    for outcome in run.outcomes.values():
        if not outcome.estimate:
            groups.setdefault(what_it_needs(outcome, run), []).append(outcome)
    if not groups:
        return
    document.heading("Claims that this run did not test")
    document.say(
        "They are grouped by what they need. Run the commands in Prompt Cache Lab's folder, with your own values for "
        "URL and NAME. In ALSO, “flag” says whether that server was started with its flag, and “key-env” names the "
        "environment variable that holds your key. DEPTH_MODEL is the model for long conversations."
    )
    for (what, command), outcomes in groups.items():
        document.add(Paragraph([Span(what, "strong")]))
        if command:
            document.add(Command(command))
        rows = map(claim_row, outcomes)
        document.add(Bullets([[Span(f"{row['statement']}. "), Span(row["id"], "code")] for row in rows]))


def add_method(document: Document, run: SavedRun) -> None:
    document.heading("Method and limits")
    document.markdown(texts().method)
    if run.manifest.format > 1:
        document.markdown(texts().method_since_format_2)
    document.markdown(texts().limits)
    facts = run_facts(run.manifest) | {"Made with": f"Prompt Cache Lab {run.manifest.labutils}"}
    document.add(Table(["Set-up", "Value"], _pairs(facts), widths=[1, 3.2]))
    for item in run.findings[SET_UP].items.values() if SET_UP in run.findings else []:
        if item.kind == "text":
            document.say(item.text)


def add_terms(document: Document) -> None:
    document.heading("Terms")
    document.add(Table(["Term", "Meaning"], _pairs(texts().terms), widths=[1, 4.2]))


def _pairs(values: Mapping[str, str]) -> list[list[Text]]:
    return [[[Span(name)], [Span(value)]] for name, value in values.items()]
