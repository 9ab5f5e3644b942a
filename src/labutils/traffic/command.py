"""`labutils audit`: reads, asks the server if told to, and prints."""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import pandas as pd

from labutils import paths
from labutils.errors import LabError
from labutils.traffic import findings, fleet_tables, inputs, production, turns
from labutils.traffic.audit import Audit, audit

if TYPE_CHECKING:
    from labutils.session import Access

BROKEN, DAMAGED = 1, 2  # exit statuses


def run_audit(options: argparse.Namespace, access: "Access | None") -> int:
    recorded, tables = inputs.sort_out(options.paths or [_newest()])
    if recorded and tables:
        raise LabError("Recordings are explained request by request, and traces and logs in sum. Audit them apart.")
    if access and tables:
        raise LabError("Traces and usage logs hold no prompts, so a server can neither render nor replay them.")
    found = audit(recorded) if recorded else None
    if found and access:
        from labutils.traffic.served import on_server

        with redirect_stdout(sys.stderr):
            on_server(found, access, options.model, options.replay)
    table = inputs.table_of(found.turns) if found else turns.joined(tables)
    if options.json:
        sys.stdout.buffer.write(_as_json(found, table) + b"\n")
    elif found:
        print(*_in_words(found), sep="\n")
    else:
        for title, rows in fleet_tables.of(table).items():
            print(title, *findings.aligned(rows), "", sep="\n")
    sys.stdout.flush()
    for notice in found.notices if found else ():
        print(f"Note: {findings.quoted(notice)}", file=sys.stderr)
    if options.report:
        from labutils import store
        from labutils.traffic.report import audit_pdf

        store.write(options.report, audit_pdf(found, table, options.show_text))
        print(f"Report: {options.report}", file=sys.stderr if options.json else sys.stdout)
    if found and found.damaged:
        return DAMAGED
    return BROKEN if options.fail_on_break and (table.outcome == "break").any() else 0


def _newest() -> Path:
    if not (recorded := [file for file in paths.recordings().glob("*.jsonl") if file.stat().st_size]):
        raise LabError("Name a recording, trace or usage log. To make a recording: labutils record.")
    newest = max(recorded, key=lambda file: file.stat().st_mtime)
    print(f"Auditing {newest}", file=sys.stderr)
    return newest


def _in_words(found: Audit) -> list[str]:
    lines = [line for turn in found.turns if turn.cause or turn.server_lost for line in [*findings.explained(turn), ""]]
    lines += [findings.overview(found.turns), *found.basis, ""]
    if not (costs := findings.ranked(found.turns)):
        return [*lines, "Nothing broke the cache."]
    return [*lines, "Causes, costliest first:", *findings.aligned(findings.cost_rows(costs))]


def _as_json(found: Audit | None, table: pd.DataFrame) -> bytes:
    def records(frame: pd.DataFrame) -> msgspec.Raw:
        return msgspec.Raw(frame.to_json(orient="records", double_precision=15).encode())

    result: dict[str, Any]
    if found:
        result = {"requests": found.turns, "causes": findings.ranked(found.turns)}
        result |= {"basis": found.basis, "notices": found.notices}
    else:
        shown = table[["predecessor", "outcome", "cause", "prompt_tokens"]].join(
            table[["cached_tokens", "reread_tokens"]].round().astype("Int64")
        )
        result = {"requests": records(shown.reset_index()), "measures": records(production.summary(table))}
    return msgspec.json.encode(result | {"by_depth": records(turns.by_depth(table))})
