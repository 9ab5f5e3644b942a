"""The report of an audit. It quotes no prompt unless asked to."""

import pandas as pd

from labutils.common.privacy import scrub
from labutils.plots import style
from labutils.reporting.document import Bullets, Document, Span, Table, Text
from labutils.stats import format_quantity
from labutils.traffic import plots
from labutils.traffic.audit.auditor import Audit
from labutils.traffic.audit.findings import explanations, summary
from labutils.traffic.audit.findings.against import Gain, cause_rows, gain_sentences
from labutils.traffic.audit.findings.costs import costs_by_cause
from labutils.traffic.audit.turns import Turn
from labutils.traffic.logs.inputs import Inputs
from labutils.traffic.logs.names import with_public_names
from labutils.traffic.logs.text_tables import titled_tables, totals_as_text

MOST_BREAKS = 100
MOST_SLOW = 8

_COUNTS = (
    "A prompt cache saves a server from reading again what it was sent before. A follow-up is any request of a "
    "conversation but the first. It breaks the cache if part of the previous prompt has to be re-read. These data hold "
    "counts of tokens (pieces of words) and no prompts, so they show what came before a break, and not what changed. "
    "Conversations are numbered, and so is any model or program whose name might be private."
)
_BARS = "One bar for each request. The dark part is what the server has to read: new text and, after a break, old text."
_COSTS = (
    "Costs are in tokens, which are pieces of words. “Prefix lost” is the part of the previous prompt that could not "
    "be reused, and “uncached” all that the server read in those requests. “Extra work” is what it read a second "
    "time; for a summary request, it is all that it read. “Avoidable seconds” are the share of the "
    "wait that went to it."
)


def counts_report(table: pd.DataFrame, read: Inputs) -> Document:
    document = Document("How often did the cache break?")
    document.say(_COUNTS)
    document.say(totals_as_text(table))
    document.callout(read.notices, "notice")
    for title, rows in titled_tables(with_public_names(table), read.has_usage).items():
        document.heading(title, level=2)
        document.table(rows)
    return document


def audit_report(found: Audit, show_text: bool, gain: Gain | None = None) -> Document:
    document = Document("What broke the cache?")
    if gain:
        document.say(" ".join(gain_sentences(gain)))
        document.table(cause_rows(gain))
        document.heading("After the fix")
    costs = costs_by_cause(found.turns)
    document.say(" ".join(summary.verdict_sentences(found, costs)))
    document.callout(
        [*summary.warnings(found), *(_without_names(each, found) for each in found.notices[:20])], "notice"
    )
    if costs:
        document.heading("What to do")
        document.add(Bullets([[Span(f"{summary.cause_line(cost)}. ", "strong"), Span(cost.fix)] for cost in costs]))
    if slow := summary.slowest_turns(found.turns, MOST_SLOW):
        document.heading(summary.SLOW_HEADING)
        document.add(Bullets([[Span(sentence)] for sentence in slow]))
    document.figure(style.figure_bytes(plots.request_bars(found.turns), "svg"), _BARS)
    document.say(" ".join([explanations.overview_text(found.turns), *map(scrub, found.basis)]), small=True)
    if costs:
        document.heading("Causes, costliest first")
        document.table(explanations.cost_rows(costs), _COSTS)
    missed = sorted((turn for turn in found.turns if turn.is_finding), key=lambda t: -explanations.extra_tokens(t))
    if missed:
        listed = sorted(missed[:MOST_BREAKS], key=lambda turn: turn.index)
        header = ["Request", "After", "What happened", "Extra tokens", "Seconds"]
        document.heading("The requests that missed")
        document.add(Table(header, [_finding_row(turn, show_text) for turn in listed], [0.8, 0.6, 5, 1.1, 0.9]))
    if len(missed) > MOST_BREAKS:
        document.say(f"Another {len(missed) - MOST_BREAKS} cheaper ones are counted above, and listed by --json.")
    return document


def _without_names(notice: str, found: Audit) -> str:
    for number, name in enumerate(found.names, 1):
        if notice.startswith((f"{name},", f"{name}:")):
            notice = f"File {number}{notice.removeprefix(name)}"
            break
    return scrub(explanations.printable(notice))


def _finding_row(turn: Turn, show_text: bool) -> list[Text]:
    clauses = [explanations.server_text(turn)] if turn.server_cause else []
    if cause := turn.cause or turn.head_cause:
        clauses.insert(0, f"{cause} at {turn.where}{', in a new conversation' if turn.head_cause else ''}")
    what = [Span("; ".join(clauses))]
    if show_text and cause:
        what.append(Span(f"Before: {explanations.printable(turn.before)}", "note"))
        what.append(Span(f"After: {explanations.printable(turn.after)}", "note"))
    after = "–" if turn.compared_with is None else str(turn.compared_with)
    seconds = "–" if turn.seconds is None else format_quantity(turn.seconds)
    return [
        [Span(str(turn.index))],
        [Span(after)],
        what,
        [Span(f"{explanations.extra_tokens(turn):,}")],
        [Span(seconds)],
    ]
