"""`labutils audit`: explains recordings, or sums up traces and usage logs. Slow imports wait until they are needed."""

import argparse
import gc
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from labutils.common import paths
from labutils.common.errors import LabError
from labutils.common.files import write_whole
from labutils.traffic.audit.auditor import Audit, audit
from labutils.traffic.audit.findings import explanations, summary
from labutils.traffic.audit.findings.against import Gain, gain_between, gain_lines
from labutils.traffic.audit.findings.costs import costs_by_cause, totals_of
from labutils.traffic.record.recordings import opens_as_recording

if TYPE_CHECKING:
    from labutils.reporting.document import Document
    from labutils.traffic.logs.inputs import Inputs

BROKEN, DAMAGED = 1, 2  # exit statuses


def run(options: argparse.Namespace) -> int:
    given, report = _inputs_and_report(options)
    if options.my_logs:
        from labutils.commands.audit_logs import folders_with_logs

        given = [*given, *folders_with_logs()]
    elif options.against and not given:
        raise LabError("Name the recording from before the fix too: labutils audit BEFORE --against AFTER.")
    recorded, read = _read(given or [_newest_recording()])
    if read and read.tables:
        return _sum_up_counts(read, options, report)
    gc.set_threshold(100_000)  # an audit keeps nearly all that it makes, so looking for garbage is time lost
    found = audit(recorded)
    found.notices += read.notices if read else []
    later = audit(_recordings_at(options.against)) if options.against else None
    if options.host or options.replay or options.model:
        from labutils.servers.server import ServerOptions
        from labutils.traffic.audit.replay import audit_on_server

        with redirect_stdout(sys.stderr):
            for each in filter(None, [found, later]):
                audit_on_server(each, ServerOptions.parsed_from(options), options.replay)
    if later is None:
        return _explain(found, None, options, report)
    later.notices, later.damaged = found.notices + later.notices, found.damaged or later.damaged
    return _explain(later, gain_between(found, later), options, report)


def _read(given: list[Path]) -> tuple[list[Path], "Inputs | None"]:
    """Return the recordings at these paths and, unless they are plainly all there is, whatever else was found."""
    if all(map(opens_as_recording, given)):
        return list(dict.fromkeys(given)), None
    from labutils.traffic.logs.inputs import read_inputs

    read = read_inputs(given)
    for line in read.sources:
        print(explanations.printable(line), file=sys.stderr)
    if read.recorded and read.tables:
        raise LabError("Recordings are explained request by request, and traces and logs in sum. Audit them apart.")
    return read.recorded, read


def _recordings_at(path: Path) -> list[Path]:
    recorded, _ = _read([path])
    if not recorded:
        raise LabError("--against takes a recording. Traces and usage logs hold no prompts.")
    return recorded


def _explain(found: Audit, gain: Gain | None, options: argparse.Namespace, report: Path | None) -> int:
    """Print the audit. With a gain, it is the audit of the recording after the fix."""
    with _reader_may_leave():
        if options.json:
            sys.stdout.buffer.write(_as_json(found, gain) + b"\n")
        elif gain:
            print(*gain_lines(gain), "", "After the fix:", *summary.summary_lines(found), sep="\n")
        else:
            print("\n".join(_as_lines(found)))
    _print_notices(found.notices)
    if report:
        from labutils.traffic.audit_report import audit_report

        _write_report(audit_report(found, options.show_text, gain), report, options)
    if found.damaged:
        return DAMAGED
    return BROKEN if options.fail_on_break and any(turn.is_finding for turn in found.turns) else 0


def _sum_up_counts(read: "Inputs", options: argparse.Namespace, report: Path | None) -> int:
    from labutils.commands.audit_logs import print_counts
    from labutils.traffic.logs.turns import join_tables

    if options.host or options.replay or options.model or options.against:
        raise LabError("Traces and usage logs hold no prompts, so they cannot be rendered, replayed or set --against.")
    table = join_tables(read.tables)
    with _reader_may_leave():
        print_counts(table, read, options.json)
    _print_notices(read.notices)
    if report:
        from labutils.traffic.audit_report import counts_report

        _write_report(counts_report(table, read), report, options)
    if options.fail_on_break and not table.outcome.isin(["append", "break"]).any():
        return DAMAGED  # data that cannot show a break must not pass for data with none
    return BROKEN if options.fail_on_break and (table.outcome == "break").any() else 0


@contextmanager
def _reader_may_leave() -> Iterator[None]:
    """After `| head`, the report is still written, and the exit status is still the audit's."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _print_notices(notices: list[str]) -> None:
    for notice in notices:
        print(f"Note: {explanations.printable(notice)}", file=sys.stderr)


def _write_report(document: "Document", report: Path, options: argparse.Namespace) -> None:
    from labutils.reporting.render import render

    write_whole(report, render(document, report))
    print(f"Report: {report}", file=sys.stderr if options.json else sys.stdout)


def _inputs_and_report(options: argparse.Namespace) -> tuple[list[Path], Path | None]:
    """Return the files to read and the report to write. In `audit --report FILE.jsonl`, the file is an input."""
    default = paths.reports() / f"audit-{paths.timestamp()}.pdf"
    if not isinstance(options.report, Path):
        return options.paths, default if options.report else None
    from labutils.reporting.render import check_target, is_report_name

    if not is_report_name(options.report) and options.report.exists():
        return [options.report, *options.paths], default
    check_target(options.report)
    return options.paths, options.report


def _newest_recording() -> Path:
    recorded = [file for file in paths.recordings().glob("*.jsonl") if file.stat().st_size]
    if not recorded:
        raise LabError("Name a recording, trace or usage log, or add --my-logs. To make a recording: labutils record.")
    newest = max(recorded, key=lambda file: file.stat().st_mtime)
    print(f"Auditing {newest}", file=sys.stderr)
    return newest


def _as_lines(found: Audit) -> list[str]:
    lines = [*summary.summary_lines(found), ""]
    for turn in found.turns:
        lines += [*explanations.finding_lines(turn), ""] if turn.is_finding else []
    lines += [explanations.overview_text(found.turns), *found.basis]
    if costs := costs_by_cause(found.turns):
        lines += ["", "Causes, costliest first:", *explanations.aligned_lines(explanations.cost_rows(costs))]
    return lines


def _as_json(found: Audit, gain: Gain | None) -> bytes:
    import numpy as np

    from labutils.traffic.depths import depth_rows

    follow_ups = [
        (
            turn.prompt_tokens,
            turn.reread_tokens,
            math.nan if turn.cause else turn.prompt_tokens - found.turns[turn.predecessor].prompt_tokens,
        )
        for turn in found.turns
        if turn.predecessor is not None
    ]
    costs = costs_by_cause(found.turns)
    result: dict[str, Any] = {
        "summary": totals_of(found.turns, costs, found.damaged),
        "requests": found.turns,
        "causes": costs,
        "basis": found.basis,
        "notices": found.notices + summary.warnings(found),
        "by_depth": depth_rows(*np.array(follow_ups, float).reshape(-1, 3).T),
    }
    return msgspec.json.encode(result | ({"against": gain} if gain else {}))
