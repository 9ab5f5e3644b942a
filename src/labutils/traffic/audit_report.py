"""The report of an audit. It quotes no prompt unless asked to."""

import pandas as pd

from labutils.common.privacy import scrub
from labutils.plots import style
from labutils.reporting.document import Bullets, Document, Span, Table, Text
from labutils.stats import format_quantity
from labutils.traffic import plots
from labutils.traffic.audit import explanations
from labutils.traffic.audit.auditor import Audit, Turn
from labutils.traffic.logs.inputs import Inputs
from labutils.traffic.logs.names import with_public_names
from labutils.traffic.logs.text_tables import titled_tables, totals_as_text

MOST_BREAKS = 100

_COUNTS = (
    "A prompt cache saves a server from reading again what it was sent before. A follow-up is any request of a "
    "conversation but the first. It breaks the cache if part of the previous prompt has to be re-read. These data hold "
    "counts of tokens (pieces of words) and no prompts, so they show what came before a break, and not what changed. "
    "Conversations are numbered, and so is any model or program whose name might be private."
)
_BARS = "One bar for each request. The dark part is what the server has to read: new text and, after a break, old text."
_COSTS = (
    "Costs are in tokens. “Prefix lost” is the part of the previous prompt from the first difference on, and "
    "“uncached” the part of the new prompt that was not reused. “Extra work” is what is read again, which is the "
    "smaller of the two; for a summary request, it is all that is uncached. Seconds are those of the whole requests."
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


def audit_report(found: Audit, show_text: bool) -> Document:
    document = Document("What broke the cache?")
    document.say(explanations.overview_text(found.turns))
    document.say(" ".join(map(scrub, found.basis)), small=True)
    document.callout([_without_names(notice, found) for notice in found.notices[:20]], "notice")
    document.figure(style.figure_bytes(plots.request_bars(found.turns), "svg"), _BARS)
    costs = explanations.costs_by_cause(found.turns)
    if costs:
        document.heading("Causes, costliest first")
        document.table(explanations.cost_rows(costs), _COSTS)
        document.heading("What to do")
        document.add(Bullets([[Span(f"{cost.cause}: ", "strong"), Span(cost.fix)] for cost in costs]))
    broken = sorted((turn for turn in found.turns if turn.cause), key=lambda turn: -turn.reread_tokens)
    if broken:
        listed = sorted(broken[:MOST_BREAKS], key=lambda turn: turn.index)
        header = ["Request", "After", "Cause", "First differs at", "Prefix lost", "Uncached", "Seconds"]
        widths = [0.8, 0.6, 1.7, 3.5 if show_text else 1.5, 1, 1, 0.9]
        document.heading("The breaks")
        document.add(Table(header, [_break_row(turn, show_text) for turn in listed], widths))
    if len(broken) > MOST_BREAKS:
        document.say(f"Another {len(broken) - MOST_BREAKS} cheaper breaks are counted above, and listed by --json.")
    return document


def _without_names(notice: str, found: Audit) -> str:
    for number, name in enumerate(found.names, 1):
        if notice.startswith((f"{name},", f"{name}:")):
            notice = f"File {number}{notice.removeprefix(name)}"
            break
    return scrub(explanations.printable(notice))


def _break_row(turn: Turn, show_text: bool) -> list[Text]:
    where = [Span(turn.where or "")]
    if show_text:
        where.append(Span(f"Before: {explanations.printable(turn.before)}", "note"))
        where.append(Span(f"After: {explanations.printable(turn.after)}", "note"))
    seconds = "–" if turn.seconds is None else format_quantity(turn.seconds)
    before = [[Span(str(value))] for value in (turn.index, turn.predecessor, turn.cause)]
    after = [[Span(text)] for text in (f"{turn.lost_tokens:,}", f"{turn.uncached_tokens:,}", seconds)]
    return [*before, where, *after]
