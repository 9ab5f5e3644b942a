"""Reduces traces and logs to the small tables that a run keeps, so that it stands without that data."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from labutils.common import paths
from labutils.common.errors import LabError
from labutils.traffic.logs.download import downloaded_traces, fetch_traces
from labutils.traffic.logs.inputs import read_turns
from labutils.traffic.logs.measures import conversation_sums, measures_table, workload
from labutils.traffic.logs.resampling import Resampled, pack_sums, unpack_sums
from labutils.traffic.logs.traces import read_traces
from labutils.traffic.logs.turns import by_depth
from labutils.traffic.logs.usage_log import is_usage_log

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
    if download and not traces:
        try:
            traces = fetch_traces()
        except LabError as error:
            run.say("download", f"The download failed. {error}")
    if not traces and not run.replays:
        traces = downloaded_traces()
    turns = read_traces(traces) if traces else None
    sums, borrowed = run.derived("trace-sums", None if turns is None else pack_sums(conversation_sums(turns)))
    depths, _ = run.derived("trace-depths", None if turns is None else by_depth(turns))
    work, _ = run.derived("trace-workload", None if turns is None else workload(turns))
    if sums is None:
        raise LabError("There are no traces, and the reference run has none either. Name some with --traces.")
    return TraceTables(unpack_sums(sums), depths, work, borrowed, public=_are_public(unpack_sums(sums)))


def _are_public(sums: pd.DataFrame) -> bool:
    """Return whether these traces have the very totals of the public ones, which the reference run analysed."""
    file = paths.reference_run() / "derived" / "trace-sums.json"
    if not file.exists():
        return False
    theirs, totals = unpack_sums(pd.read_json(file, orient="table")), ["requests", "input"]
    return sums[totals].sum().tolist() == theirs[totals].sum().tolist()


def load_log_measures(run: "Run", logs: str | Sequence[str]) -> pd.DataFrame | None:
    """Return `measures_table` of these logs with a column `evidence`, or with no logs the one that the run has kept."""
    files = [logs] if isinstance(logs, str) else logs
    fresh = None
    if files:
        fresh = measures_table(Resampled(conversation_sums(read_turns(files))))
        fresh["evidence"] = "logs" if any(map(is_usage_log, files)) else "recordings"
    table, borrowed = run.derived("logs", fresh)
    return None if borrowed or table is None or table.empty else table
