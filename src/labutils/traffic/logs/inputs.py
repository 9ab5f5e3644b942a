"""Any mix of recordings, hash traces and usage logs, as the one table of turns."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import pandas as pd

from labutils.common import paths
from labutils.common.errors import LabError
from labutils.traffic.agents.schema import AGENT_FILE
from labutils.traffic.audit.auditor import Turn, audit
from labutils.traffic.logs import traces, turns, usage_log
from labutils.traffic.record import recordings


def recordings_and_tables(given: Iterable[str | Path]) -> tuple[list[Path], list[pd.DataFrame]]:
    """Return the recordings among them, and the tables of the others, which hold no prompts."""
    recorded, tables = [], []
    for path in dict.fromkeys(map(paths.resolve, given)):
        if not path.exists():
            raise LabError(f"There is no file or folder {path}.")
        for file in recordings.find(path) or [path]:
            if usage_log.is_usage_log(file):
                tables.append(usage_log.read_usage_log(file))
            elif not file.is_fifo() and traces.is_traces(file):  # a pipe can be read only once
                tables.append(traces.read_traces(file))
            else:
                recorded.append(file)
    return recorded, tables


def turns_of_audit(audited: Sequence[Turn]) -> pd.DataFrame:
    """Return an audit as a table of turns. Cached tokens are what the prompts allow, whatever the server did."""
    first: list[int] = []
    for turn in audited:
        first.append(turn.index if turn.predecessor is None else first[turn.predecessor])
    same = ["client", "model", "time_s", "predecessor", "prompt_tokens", "reread_tokens", "outcome", "cause"]
    columns = {name: [getattr(turn, name) for turn in audited] for name in [*same, "tools_changed", "effort_changed"]}
    cached, waits = [turn.cached_expected for turn in audited], [turn.seconds for turn in audited]
    return turns.turns_table(conversation=first, cached_tokens=cached, wait_s=waits, **columns)


def read_turns(given: Iterable[str | Path]) -> pd.DataFrame:
    """Return logs and recordings of real use as one table of turns. Scripted recordings are refused."""
    recorded, tables = recordings_and_tables(given)
    if scripted := [file for file in recorded if any((up / AGENT_FILE).exists() for up in file.parents[:2])]:
        raise LabError(
            f"{scripted[0].name} is from `make agents`. A script's breaks say nothing of real use: leave it out."
        )
    if recorded:
        found = audit(recorded)
        if found.damaged:
            raise LabError(" ".join(found.notices[:3]))
        tables.append(turns_of_audit(found.turns))
    return turns.join_tables(tables)
