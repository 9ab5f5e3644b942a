"""The PDF of an audit. It quotes no prompt unless asked to."""

import pandas as pd

from labutils.common.privacy import scrub
from labutils.plots import style
from labutils.reporting.pdf import compile_pdf
from labutils.stats import format_quantity
from labutils.traffic import plots
from labutils.traffic.audit import explanations
from labutils.traffic.audit.auditor import Audit
from labutils.traffic.logs.text_tables import titled_tables

MOST_BREAKS = 100


def audit_pdf(found: Audit | None, table: pd.DataFrame, show_text: bool) -> bytes:
    if found is None:
        tables = [{"title": title, "rows": rows} for title, rows in titled_tables(table).items()]
        return compile_pdf("audit", {"tables": tables}, {})
    costs = explanations.costs_by_cause(found.turns)
    broken = sorted((turn for turn in found.turns if turn.cause), key=lambda turn: -turn.reread_tokens)
    listed = sorted(broken[:MOST_BREAKS], key=lambda turn: turn.index)
    content = {
        "overview": explanations.overview_text(found.turns),
        "basis": [scrub(line) for line in found.basis],
        "notices": [scrub(explanations.printable(notice)) for notice in found.notices[:20]],
        "costs": explanations.cost_rows(costs),
        "fixes": [[cost.cause, cost.fix] for cost in costs],
        "more": len(broken) - len(listed),
        "breaks": [
            {
                "cells": [
                    *(str(turn.index), str(turn.predecessor), turn.cause, turn.where),
                    *(f"{count:,}" for count in (turn.lost_tokens, turn.uncached_tokens)),
                    "–" if turn.seconds is None else format_quantity(turn.seconds),
                ],
                "text": [explanations.printable(turn.before), explanations.printable(turn.after)]
                if show_text
                else None,
            }
            for turn in listed
        ],
    }
    return compile_pdf("audit", content, {"requests.svg": style.svg_bytes(plots.request_bars(found.turns))})
