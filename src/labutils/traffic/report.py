"""The PDF of an audit. It quotes no prompt unless asked to."""

import pandas as pd

from labutils import plots as style
from labutils.privacy import scrub
from labutils.report import compile_pdf
from labutils.stats import written
from labutils.traffic import findings, fleet_tables, plots
from labutils.traffic.audit import Audit

MOST_BREAKS = 100


def audit_pdf(found: Audit | None, table: pd.DataFrame, show_text: bool) -> bytes:
    if found is None:
        tables = [{"title": title, "rows": rows} for title, rows in fleet_tables.of(table).items()]
        return compile_pdf("audit", {"tables": tables}, {})
    costs = findings.ranked(found.turns)
    broken = sorted((turn for turn in found.turns if turn.cause), key=lambda turn: -turn.reread_tokens)
    listed = sorted(broken[:MOST_BREAKS], key=lambda turn: turn.index)
    content = {
        "overview": findings.overview(found.turns),
        "basis": [scrub(line) for line in found.basis],
        "notices": [scrub(findings.quoted(notice)) for notice in found.notices[:20]],
        "costs": findings.cost_rows(costs),
        "fixes": [[cost.cause, cost.fix] for cost in costs],
        "more": len(broken) - len(listed),
        "breaks": [
            {
                "cells": [
                    *(str(turn.index), str(turn.predecessor), turn.cause, turn.where),
                    *(f"{count:,}" for count in (turn.lost_tokens, turn.uncached_tokens)),
                    "–" if turn.seconds is None else written(turn.seconds),
                ],
                "text": [findings.quoted(turn.before), findings.quoted(turn.after)] if show_text else None,
            }
            for turn in listed
        ],
    }
    return compile_pdf("audit", content, {"requests.svg": style.svg(plots.requests(found.turns))})
