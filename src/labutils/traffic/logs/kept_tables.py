"""Reduces traces and logs to the small tables that a run keeps, so that it stands without that data."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from labutils.common import paths
from labutils.common.errors import LabError
from labutils.traffic.logs import breakdowns
from labutils.traffic.logs.inputs import read_real_use
from labutils.traffic.logs.measures import conversation_sums, measures_table, workload
from labutils.traffic.logs.names import with_public_names
from labutils.traffic.logs.resampling import Resampled, pack_sums, unpack_sums
from labutils.traffic.logs.text_tables import causes_as_text, models_as_text, totals_as_text
from labutils.traffic.logs.traces import read_traces
from labutils.traffic.logs.turns import by_depth, join_tables

if TYPE_CHECKING:  # importing it would slow `labutils audit`
    from labutils.measure.notebook.run import Run


@dataclass
class TraceTables:
    sums: pd.DataFrame  # see `conversation_sums`
    depths: pd.DataFrame  # see `by_depth`
    workload: pd.DataFrame  # see `workload`
    borrowed: bool  # from the reference run, so that they earn no verdict
    public: bool  # they are the public data set, wherever its files lay


def load_trace_tables(run: "Run", traces: str | Path | None, download: bool) -> TraceTables:
    """Analyse the named or downloaded traces. With none, take the tables that the run or the reference has."""
    from labutils.traffic.logs.download import downloaded_traces, fetch_traces  # requests would slow `labutils audit`

    if download and not traces:
        try:
            traces = fetch_traces()
        except LabError as error:
            run.say("download", f"The download failed. {error}")
    if not traces and not run.replays:
        traces = downloaded_traces()
    with _naming_no_file("traces"):
        turns = read_traces(traces) if traces else None
    sums, borrowed = run.derived("trace-sums", None if turns is None else pack_sums(conversation_sums(turns)))
    depths, _ = run.derived("trace-depths", None if turns is None else by_depth(turns))
    work, _ = run.derived("trace-workload", None if turns is None else workload(turns))
    if sums is None:
        raise LabError("There are no traces, and the reference run has none either. Name some with --traces.")
    sums = unpack_sums(sums)
    return TraceTables(sums, depths, work, borrowed, public=borrowed or _are_public(sums))


def _are_public(sums: pd.DataFrame) -> bool:
    """Return whether these traces have the very totals of the public ones, which the reference run analysed."""
    file = paths.reference_run() / "derived" / "trace-sums.json"
    if not file.exists():
        return False
    theirs, totals = unpack_sums(pd.read_json(file, orient="table")), ["requests", "input"]
    return sums[totals].sum().tolist() == theirs[totals].sum().tolist()


@dataclass
class LogTables:
    measures: pd.DataFrame  # see `measures_table`; the column `evidence` says "logs" or "recordings"
    models: pd.DataFrame  # these two are text, ready for the report
    causes: pd.DataFrame
    about: str  # their totals, and what was left out


def load_log_tables(run: "Run", logs: str | Sequence[str]) -> LogTables | None:
    """Analyse these logs. With none, take the tables that the run has kept, if it has any."""
    files = [logs] if isinstance(logs, str) else logs
    fresh: dict[str, pd.DataFrame] = {}
    if files:
        with _naming_no_file("logs"):
            found = read_real_use(files)
        turns = with_public_names(join_tables(found.tables))
        measures = measures_table(Resampled(conversation_sums(turns)))
        fresh = {
            "logs": measures.assign(evidence="logs" if found.has_usage else "recordings"),
            "log-models": models_as_text(breakdowns.by_model(turns)),
            "log-causes": causes_as_text(breakdowns.by_cause(turns)),
            "log-notices": pd.DataFrame({"text": [totals_as_text(turns), *found.notices]}),
        }
    kept = []
    for name in ("logs", "log-models", "log-causes", "log-notices"):
        table, borrowed = run.derived(name, fresh.get(name))
        kept.append(pd.DataFrame() if borrowed or table is None else table)
    measures, models, causes, notices = kept
    return LogTables(measures, models, causes, " ".join(notices.get("text", []))) if "key" in measures else None


def load_log_measures(run: "Run", logs: str | Sequence[str]) -> pd.DataFrame | None:
    """Return just the measures of `load_log_tables`, if there are any."""
    tables = load_log_tables(run, logs)
    return tables.measures if tables and len(tables.measures) else None


@contextmanager
def _naming_no_file(what: str) -> Iterator[None]:
    """A notebook's error is saved with it and printed in the report, so it must hold nothing of the user's files."""
    try:
        yield
    except (LabError, OSError):
        raise LabError(
            f"The {what} cannot be read. Give them to `labutils audit`, which names the file and the fault."
        ) from None
