"""`labutils audit`: explains recordings, or sums up traces and usage logs."""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import msgspec
import pandas as pd

from labutils.common import paths
from labutils.common.errors import LabError
from labutils.common.files import write_whole
from labutils.reporting.render import check_target, is_report_name, render
from labutils.traffic.audit import explanations
from labutils.traffic.audit.auditor import Audit, audit
from labutils.traffic.logs import breakdowns, inputs, measures, turns
from labutils.traffic.logs.text_tables import titled_tables, totals_as_text
from labutils.traffic.logs.usage.agent_formats import formats, usual_folders

BROKEN, DAMAGED = 1, 2  # exit statuses


def run(options: argparse.Namespace) -> int:
    given, report = _inputs_and_report(options)
    if options.my_logs:
        given = [*given, *_folders_with_logs()]
    read = inputs.read_inputs(given or [_newest_recording()])
    recorded, tables = read.recorded, read.tables
    for line in read.sources:
        print(explanations.printable(line), file=sys.stderr)
    uses_server = options.host or options.replay or options.model
    if recorded and tables:
        raise LabError("Recordings are explained request by request, and traces and logs in sum. Audit them apart.")
    if uses_server and tables:
        raise LabError("Traces and usage logs hold no prompts, so a server can neither render nor replay them.")
    found = audit(recorded) if recorded else None
    if found and uses_server:
        # Imported here, as most audits need no client.
        from labutils.servers.server import ServerOptions
        from labutils.traffic.audit.replay import audit_on_server

        with redirect_stdout(sys.stderr):
            audit_on_server(found, ServerOptions.parsed_from(options), options.replay)
    table = inputs.turns_of_audit(found.turns) if found else turns.join_tables(tables)
    _print(found, table, read, options.json)
    if report:
        from labutils.traffic.audit_report import audit_report, counts_report  # it imports matplotlib, which is slow

        document = audit_report(found, options.show_text) if found else counts_report(table, read)
        write_whole(report, render(document, report))
        print(f"Report: {report}", file=sys.stderr if options.json else sys.stdout)
    if found and found.damaged:
        return DAMAGED
    if options.fail_on_break and not found and not table.outcome.isin(["append", "break"]).any():
        return DAMAGED  # data that cannot show a break must not pass for data with none
    return BROKEN if options.fail_on_break and (table.outcome == "break").any() else 0


def _inputs_and_report(options: argparse.Namespace) -> tuple[list[Path], Path | None]:
    """Return the files to read and the report to write. In `audit --report FILE.jsonl`, the file is an input."""
    default = paths.reports() / f"audit-{paths.timestamp()}.pdf"
    if not isinstance(options.report, Path):
        return options.paths, default if options.report else None
    if not is_report_name(options.report) and options.report.exists():
        return [options.report, *options.paths], default
    check_target(options.report)
    return options.paths, options.report


def _print(found: Audit | None, table: pd.DataFrame, read: inputs.Inputs, as_json: bool) -> None:
    if as_json:
        sys.stdout.buffer.write(_as_json(found, table, read.notices) + b"\n")
    elif found:
        print(*_as_lines(found), sep="\n")
    else:
        print(totals_as_text(table), "", sep="\n")
        for title, rows in titled_tables(table, read.has_usage).items():
            print(title, *explanations.aligned_lines(rows), "", sep="\n")
    sys.stdout.flush()
    for notice in read.notices + (found.notices if found else []):
        print(f"Note: {explanations.printable(notice)}", file=sys.stderr)


def _folders_with_logs() -> list[Path]:
    folders = [folder for folder in usual_folders() if next(folder.rglob("*.jsonl"), None)]
    if not folders:
        homes = [home for agent in formats().agents.values() for home in agent.homes if home.startswith("~")]
        raise LabError(f"There are no logs in {', '.join(homes)}. If yours lie elsewhere, name their folder.")
    return folders


def _newest_recording() -> Path:
    recorded = [file for file in paths.recordings().glob("*.jsonl") if file.stat().st_size]
    if not recorded:
        raise LabError("Name a recording, trace or usage log, or add --my-logs. To make a recording: labutils record.")
    newest = max(recorded, key=lambda file: file.stat().st_mtime)
    print(f"Auditing {newest}", file=sys.stderr)
    return newest


def _as_lines(found: Audit) -> list[str]:
    lines = [
        line for turn in found.turns if turn.cause or turn.server_lost for line in [*explanations.break_lines(turn), ""]
    ]
    lines += [explanations.overview_text(found.turns), *found.basis, ""]
    costs = explanations.costs_by_cause(found.turns)
    if not costs:
        return [*lines, "Nothing broke the cache."]
    return [*lines, "Causes, costliest first:", *explanations.aligned_lines(explanations.cost_rows(costs))]


def _as_json(found: Audit | None, table: pd.DataFrame, notices: list[str]) -> bytes:
    def records(frame: pd.DataFrame) -> msgspec.Raw:
        return msgspec.Raw(frame.to_json(orient="records", double_precision=15).encode())

    result: dict[str, Any]
    if found:
        result = {"requests": found.turns, "causes": explanations.costs_by_cause(found.turns)}
        result |= {"basis": found.basis, "notices": found.notices}
    else:
        shown = table[["predecessor", "outcome", "cause", "prompt_tokens"]].join(
            table[["cached_tokens", "reread_tokens"]].round().astype("Int64")
        )
        result = {"requests": records(shown.reset_index()), "measures": records(measures.overall_measures(table))}
        result |= {"totals": msgspec.Raw(breakdowns.totals(table).to_json().encode()), "notices": notices}
        result |= {"by_model": records(breakdowns.by_model(table)), "by_cause": records(breakdowns.by_cause(table))}
        result["costliest_breaks"] = records(breakdowns.costliest_breaks(table).reset_index())
    return msgspec.json.encode(result | {"by_depth": records(turns.by_depth(table))})
