"""Any mix of recordings, hash traces and usage logs, as the one table of turns."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from labutils.common import paths
from labutils.common.errors import LabError
from labutils.traffic.agents.schema import AGENT_FILE
from labutils.traffic.audit.auditor import audit
from labutils.traffic.audit.turns import Turn
from labutils.traffic.logs import traces, turns
from labutils.traffic.logs.file_kinds import WHAT_WE_READ, Kind, kind_of, kinds_in_folder
from labutils.traffic.logs.usage.agent_logs import read_agent_logs
from labutils.traffic.logs.usage.exports import read_exports
from labutils.traffic.logs.usage.follow_ups import Notices


@dataclass
class Inputs:
    recorded: list[Path] = field(default_factory=list)
    tables: list[pd.DataFrame] = field(default_factory=list)  # of all the others, which hold no prompts
    has_usage: bool = False
    notices: list[str] = field(default_factory=list)  # these name no file, so a report may print them
    sources: list[str] = field(default_factory=list)  # what was read and what was not, for the console


def read_inputs(given: Iterable[str | Path]) -> Inputs:
    """Read the traces and usage logs among these files and folders, and list the recordings."""
    kinds, sources = _kinds_of_all(list(dict.fromkeys(map(paths.resolve, given))))
    found = Inputs(sources=sources)

    def files(*names: str) -> list[tuple[Path, Kind]]:
        return [(file, kind) for file, kind in kinds.items() if kind.name in names]

    notices = Notices()
    notices.count("Files in the folders that are no logs, and were not read", len(files("other")))
    found.recorded = [file for file, _ in files("recording")]
    found.tables = [traces.read_traces(file) for file, _ in files("traces")]
    if exports := [(file, kind.name == "json") for file, kind in files("csv", "json")]:
        found.tables.append(read_exports(exports, notices))
    if logs := [(file, kind.detail) for file, kind in files("agent")]:
        table = read_agent_logs(logs, notices)
        if table is not None:
            found.tables.append(table)
        elif not found.tables:
            raise LabError(f"These logs of {logs[0][1]} hold no request with a count of tokens.")
    found.has_usage, found.notices = bool(exports or logs), notices.lines
    return found


def _kinds_of_all(given: list[Path]) -> tuple[dict[Path, Kind], list[str]]:
    """Return the kind of each file at these paths, and lines that say what is read and what is not."""
    kinds: dict[Path, Kind] = {}
    read, not_read = [], []
    for path in given:
        if not path.exists():
            raise LabError(f"There is no file or folder {path}.")
        own = kinds_in_folder(path) if path.is_dir() else {path: kind_of(path)}
        others = [f"{file} seems to be {kind.detail}." for file, kind in own.items() if kind.name == "other"]
        if others and not path.is_dir():
            raise LabError(f"{others[0]} {WHAT_WE_READ}")
        counts = Counter(kind.detail or "usage" for kind in own.values() if kind.name in ("agent", "csv", "json"))
        read += [f"Read {count:,} {name} {'log' if count == 1 else 'logs'} at {path}" for name, count in counts.items()]
        not_read += others[:3] if own else [f"{path} holds no log."]
        kinds |= own
    if given and all(kind.name == "other" for kind in kinds.values()):
        raise LabError(f"{' '.join(not_read)} {WHAT_WE_READ}")
    return kinds, read + [f"Not read: {line}" for line in not_read]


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
    """Return logs and recordings of real use as one table of turns, and print what was left out of it."""
    found = read_real_use(given)
    for notice in found.notices:
        print(notice)
    return turns.join_tables(found.tables)


def read_real_use(given: Iterable[str | Path]) -> Inputs:
    """Read the inputs, with the recordings among their tables. Scripted recordings are refused."""
    found = read_inputs(given)
    if scripted := [file for file in found.recorded if any((up / AGENT_FILE).exists() for up in file.parents[:2])]:
        raise LabError(
            f"{scripted[0].name} is from `make agents`. A script's breaks say nothing of real use: leave it out."
        )
    if found.recorded:
        audited = audit(found.recorded)
        if audited.damaged:
            raise LabError(" ".join(audited.notices[:3]))
        found.tables.append(turns_of_audit(audited.turns))
    return found
