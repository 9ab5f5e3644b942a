"""Reads the logs that coding agents keep of themselves into the table of turns, by the rules of `agent_formats`."""

import codecs
import itertools
import math
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from labutils.traffic.logs.usage.agent_formats import ANY, Rule, formats, getter, line_type
from labutils.traffic.logs.usage.follow_ups import CUT_OFF, NO_TOKENS, Notices, turns_of_usage
from labutils.traffic.record import json_files

CHUNK_BYTES = 2**18
_NUMBERS = (int, float)
MAIN = ""  # the thread that is not a sub-agent's


class _Request(msgspec.Struct, gc=False):
    client: str
    conversation: str
    model: str | None
    effort: str | None
    time_s: float
    prompt_tokens: int
    cached_tokens: float
    has_written: bool
    logged: str | None  # the log's own reason for a break
    before: int


@dataclass(slots=True)
class _Thread:
    """The main conversation of a file, or one sub-agent's."""

    last: int = -1
    identity: Any = None  # of that reply, and
    counts: Any = None  # what its latest line counted
    event: str | None = None


@dataclass(slots=True)
class _File:
    agent: str
    first_row: int
    state: dict[str, Any]  # what its lines have set so far
    repeated: set[int] = field(default_factory=set)  # the rows that it shares with earlier files


class _Reader:
    """One rule, made ready to apply to many lines. `values` fetches all that it names, and the slices part those."""

    def __init__(self, rule: Rule) -> None:
        self.rule, self.values = rule, getter(rule.paths)
        ends = list(itertools.accumulate(map(len, [rule.prompt, rule.id, rule.sets]), initial=3))
        self.counts, self.identity, self.settings = (slice(*limits) for limits in itertools.pairwise(ends))
        self.conditions = [
            (place, wanted) for place, (path, wanted) in enumerate(rule.when.items(), ends[-1]) if path != "type"
        ]

    def matches(self, values: tuple[Any, ...]) -> bool:
        return all(values[at] is not None if wanted == ANY else values[at] == wanted for at, wanted in self.conditions)

    def update(self, state: dict[str, Any], values: tuple[Any, ...]) -> None:
        for name, value in zip(self.rule.sets, values[self.settings], strict=True):
            if value is not None:
                state[name] = sys.intern(str(value)) if name != "time" else value


@cache
def _readers(agent: str) -> dict[Any, list[_Reader]]:
    readers: dict[Any, list[_Reader]] = {}
    for rule in formats().agents[agent].lines:
        readers.setdefault(rule.when["type"], []).append(_Reader(rule))
    return readers


class _AgentLogs:
    def __init__(self, notices: Notices) -> None:
        self.requests: list[_Request] = []
        self._notices = notices
        self._rows: dict[int, int] = {}  # by the hash of each reply's id and size
        self._without_tokens: set[str] = set()
        self._from_forks: set[int] = set()  # rows

    def read(self, path: Path, agent: str) -> None:
        readers, chain = _readers(agent), formats().agents[agent].sidechain
        file = _File(agent, len(self.requests), {"conversation": path.stem})
        threads: defaultdict[str, _Thread] = defaultdict(_Thread)
        thread_of_line: dict[str, str] = {}
        for line in itertools.chain.from_iterable(self._chunks(path, agent)):
            name = MAIN
            if chain and getattr(line, chain.flag):
                name = str(getattr(line, chain.agent) or "")
                if not name:  # older logs name no sub-agent, but each of its lines names the one before
                    own = str(getattr(line, chain.id))
                    name = thread_of_line[own] = thread_of_line.get(str(getattr(line, chain.parent)), own)
            for reader in readers.get(line.type, ()) if type(line.type) is str else ():
                values, rule = reader.values(line), reader.rule
                if reader.conditions and not reader.matches(values):
                    continue
                if rule.prompt:
                    self._take(values, reader, file, threads[name], name)
                elif rule.event:
                    threads[name].event = rule.event
                elif rule.left_out:
                    self._notices.left_out(rule.left_out, 1)
                else:
                    reader.update(file.state, values)
        self._notices.left_out(
            "repeated a reply of another log, as a resumed or forked conversation does", len(file.repeated)
        )

    def _take(self, values: tuple[Any, ...], reader: _Reader, file: _File, thread: _Thread, name: str) -> None:
        """Add the line's request, unless it has no tokens or is known already."""
        identity, counts = values[reader.identity], values[reader.counts]
        if identity[0] is None:  # with no id, every line is a reply of its own
            identity = (len(self.requests), len(self._without_tokens))
        is_last_reply = identity == thread.identity
        if is_last_reply and counts == thread.counts:
            return
        prompt = int(sum([count for count in counts if type(count) in _NUMBERS]))
        if prompt <= 0:
            if not is_last_reply:
                self._without_tokens.add(str(identity))
            return
        self._without_tokens.discard(str(identity))
        thread.identity, thread.counts = identity, counts
        cached, written, reason = values[:3]
        cached = min(cached, prompt) if type(cached) in _NUMBERS else math.nan

        # Some servers' ids are short enough to recur, as Ollama's are, so the size must match too.
        key = hash((file.agent, str(identity), prompt))
        if reader.rule.id_is_local and self._is_unrelated(key, file.state):
            key = hash((key, file.state["conversation"]))
        last = self.requests[thread.last] if thread.last >= 0 else None
        if last and (is_last_reply or (reader.rule.echo and _has_counts(last, prompt, cached))):
            last.prompt_tokens, last.cached_tokens = prompt, cached  # a reply's last line has its final counts
            self._rows.setdefault(key, thread.last)
            return

        row = self._rows.setdefault(key, len(self.requests))
        if file.first_row <= row < len(self.requests):  # this file has repeated an earlier reply of its own
            thread.identity = None
            return
        reader.update(file.state, values)
        if row < file.first_row:
            self._note_repeat(row, file)
        else:
            logged = thread.event or (reason and formats().reasons.get(str(reason))) or None
            self._add(file, name, prompt, cached, bool(written), logged, thread.last)
        thread.last, thread.event = row, None

    def _add(
        self, file: _File, thread: str, prompt: int, cached: float, has_written: bool, logged: str | None, before: int
    ) -> None:
        state = file.state
        if "fork" in state:
            self._from_forks.add(len(self.requests))
        request = _Request(
            client=file.agent,
            conversation=sys.intern(f"{state['conversation']}/{thread}") if thread else state["conversation"],
            model=state.get("model"),
            effort=state.get("effort"),
            time_s=_seconds(state.get("time")),
            prompt_tokens=prompt,
            cached_tokens=cached,
            has_written=has_written,
            logged=logged,
            before=before,
        )
        self.requests.append(request)

    def _note_repeat(self, row: int, file: _File) -> None:
        file.repeated.add(row)
        if row in self._from_forks and "fork" not in file.state:  # a fork's copy has the time of the copying
            self.requests[row].conversation = file.state["conversation"]
            self.requests[row].time_s = _seconds(file.state.get("time"))

    def _is_unrelated(self, key: int, state: dict[str, Any]) -> bool:
        """Return whether the known request with this key is another conversation's, and neither is a fork."""
        row = self._rows.get(key)
        if row is None or "fork" in state or row in self._from_forks:
            return False
        return self.requests[row].conversation != state["conversation"]

    def _chunks(self, path: Path, agent: str) -> Iterator[list[Any]]:
        shape = line_type(agent)
        decode_lines = msgspec.json.Decoder(shape).decode_lines
        with json_files.opened(path) as file:
            while chunk := file.read(CHUNK_BYTES) + file.readline():
                try:
                    lines = decode_lines(chunk)
                except (ValueError, RecursionError):
                    lines = list(self._sound_lines(chunk, shape))
                yield lines

    def _sound_lines(self, chunk: bytes, shape: Any) -> Iterator[Any]:
        for text in chunk.splitlines(keepends=True):
            try:
                if text.strip():
                    yield json_files.decode(text.removeprefix(codecs.BOM_UTF8), shape)
            except ValueError:
                self._notices.left_out("were damaged" if text.endswith(b"\n") else CUT_OFF, 1)

    def table(self) -> pd.DataFrame:
        self._notices.left_out(NO_TOKENS, len(self._without_tokens))
        self._rows.clear()
        kinds = dict.fromkeys(["client", "conversation", "model", "effort", "logged"], object)
        rows = pd.DataFrame()
        for name in _Request.__struct_fields__:
            column = np.array(list(map(attrgetter(name), self.requests)), kinds.get(name))
            rows[name] = pd.Series(column, dtype=column.dtype)
        self.requests.clear()
        silent = _is_unreported(rows)
        self._notices.not_reported(silent.sum())
        self._notices.count("Requests with no cached count are in no rate", (rows.cached_tokens.isna() & ~silent).sum())
        return turns_of_usage(rows.assign(cached_tokens=rows.cached_tokens.mask(silent)), rows.before.to_numpy(int))


def read_agent_logs(files: Sequence[tuple[Path, str]], notices: Notices) -> pd.DataFrame | None:
    """Return the table of turns for these files, each with its agent, or None if they hold no request."""
    logs = _AgentLogs(notices)
    for path, agent in files:
        logs.read(path, agent)
    return logs.table() if logs.requests else None


def _has_counts(request: _Request, prompt: int, cached: float) -> bool:
    return request.prompt_tokens == prompt and (request.cached_tokens == cached or math.isnan(cached))


def _seconds(timestamp: Any) -> float:
    try:
        return datetime.fromisoformat(timestamp).timestamp()
    except (TypeError, ValueError):
        return math.nan


def _is_unreported(rows: pd.DataFrame) -> pd.Series:
    """Return the requests whose 0 means that the server gave no count. An agent writes 0 either way.

    A server has shown that it counts once a request read from or wrote to its cache. It may have been upgraded, so
    that says nothing of the conversations that had ended before.
    """
    rows = rows.assign(counts=(rows.cached_tokens > 0) | rows.has_written, model=rows.model.fillna(""))
    rows["counted_s"] = np.where(rows.counts, rows.time_s, np.nan)
    model, conversation = rows.groupby(["client", "model"]), rows.groupby(["client", "model", "conversation"])
    came_before = conversation.time_s.transform("max") < model.counted_s.transform("min")
    return ~model.counts.transform("any") | (came_before & (conversation.counts.transform("size") > 1))
