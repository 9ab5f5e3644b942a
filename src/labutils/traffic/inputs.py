"""Any mix of recordings, hash traces and usage logs, as the one table of turns."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import pandas as pd

from labutils.errors import LabError
from labutils.traffic import recordings, traces, turns, usage_log
from labutils.traffic.agents.schema import AGENT_FILE
from labutils.traffic.audit import Turn, audit


def sort_out(paths: Iterable[str | Path]) -> tuple[list[Path], list[pd.DataFrame]]:
    """The recordings among them, and the tables of the others, which hold no prompts."""
    recorded, tables = [], []
    for path in dict.fromkeys(Path(path).expanduser() for path in paths):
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


def table_of(audited: Sequence[Turn]) -> pd.DataFrame:
    """Cached tokens are what the prompts allow, as in a hash trace; the server's own losses are left out."""
    first: list[int] = []
    for turn in audited:
        first.append(turn.index if turn.predecessor is None else first[turn.predecessor])
    same = ["client", "model", "time_s", "predecessor", "prompt_tokens", "reread_tokens", "outcome", "cause"]
    columns = {name: [getattr(turn, name) for turn in audited] for name in [*same, "tools_changed", "effort_changed"]}
    cached, waits = [turn.cached_expected for turn in audited], [turn.seconds for turn in audited]
    return turns.table(conversation=first, cached_tokens=cached, wait_s=waits, **columns)


def read_turns(paths: Iterable[str | Path]) -> pd.DataFrame:
    """As evidence of real use."""
    recorded, tables = sort_out(paths)
    if scripted := [file for file in recorded if any((up / AGENT_FILE).exists() for up in file.parents[:2])]:
        raise LabError(
            f"{scripted[0].name} is from `make agents`. A script's breaks say nothing of real use: leave it out."
        )
    if recorded:
        found = audit(recorded)
        if found.damaged:
            raise LabError(" ".join(found.notices[:3]))
        tables.append(table_of(found.turns))
    return turns.joined(tables)
