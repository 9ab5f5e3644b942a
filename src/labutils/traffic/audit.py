"""Recordings as turns: what each request continues, what it could reuse, and why not more."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import msgspec

from labutils.clients import Reply
from labutils.errors import LabError
from labutils.traffic import causes
from labutils.traffic.formats import Block, Prompt
from labutils.traffic.misses import MissSpotter
from labutils.traffic.recordings import Exchange, Recording
from labutils.traffic.threads import Request, Threads

BYTES_PER_TOKEN = 4
ASSUMED_LAYOUT = "No server rendered the prompts. The layout is assumed to be effort, system prompt, tools, history."
SIZED_BY = {
    "estimated": f"estimated, at {BYTES_PER_TOKEN} bytes a token",
    "scaled": "the server's count of each whole prompt, divided up by bytes, so its parts are estimates",
    "counted": "counted by the server's tokenizer",
}


class Turn(msgspec.Struct, kw_only=True):
    """One entry of --json's `requests`, which docs/audit.md explains."""

    index: int
    predecessor: int | None = None
    outcome: Literal["start", "append", "break"] = "start"
    cause: str | None = None
    where: str | None = None
    before: str | None = None
    after: str | None = None
    file: str = ""
    line: int = 0
    time_s: float | None = None
    client: str | None = None
    model: str = ""
    summary: bool = False
    tools_changed: bool | None = None
    effort_changed: bool | None = None
    sized_by: str = "estimated"
    prompt_tokens: int = 0
    cached_expected: int = 0
    lost_tokens: int = 0
    uncached_tokens: int = 0
    cached_reported: int | None = None
    cached_predicted: int | None = None
    seconds: float | None = None
    server_lost: Literal["reported", "inferred"] | None = None
    truncated: bool = False
    failed: bool = False

    @property
    def reread_tokens(self) -> int:
        """What was read before and is read again; growth does not count."""
        return min(self.lost_tokens, self.uncached_tokens)

    def size(self, tokens: int, previous: float, kept: float) -> None:
        """From this prompt's tokens, those of the one that it is compared with, and the share of that one it keeps."""
        self.prompt_tokens, self.cached_expected = tokens, min(tokens, round(previous * kept))
        self.uncached_tokens = tokens - self.cached_expected
        self.lost_tokens = max(1, round(previous) - self.cached_expected) if self.outcome == "break" else 0

    def take(self, reply: Reply, streamed: bool) -> None:
        self.cached_reported = reply.cached_tokens
        self.seconds = reply.prefill_s or (reply.wait_s if streamed else None)


class Auditor:
    """Takes the exchanges of one recording in order. A later one can revise an earlier turn."""

    def __init__(self, first_index: int = 0) -> None:
        self.turns: list[Turn] = []
        self.requests: list[Request] = []
        self._first, self._threads, self._misses = first_index, Threads(), MissSpotter()
        self._with_system: dict[tuple[Block, ...], Request] = {}
        self._busy_until, self._has_counted = 0.0, False

    def add(self, exchange: Exchange, prompt: Prompt) -> Turn:
        headers = {name.lower(): value for name, value in (exchange.headers or {}).items()}
        request = self._threads.add(self._first + len(self.turns), prompt, headers)
        for branch in self._threads.revised:
            revised = self.turns[branch.index - self._first]
            revised.outcome, revised.summary, revised.lost_tokens = "start", branch.summarises, 0
            revised.predecessor = revised.cause = revised.where = revised.before = revised.after = None
            revised.tools_changed = revised.effort_changed = None
        turn = Turn(index=request.index, time_s=exchange.time_s, model=prompt.model, summary=request.summarises)
        turn.client = next(iter(str(headers.get("user-agent", "")).split()), "").partition("/")[0] or None
        turn.failed = not exchange.complete or (exchange.status or 200) >= 400
        if request.predecessor:
            old = request.predecessor.prompt
            found = causes.difference(old, prompt)
            kept, basis = found.kept_bytes, request.predecessor
            turn.predecessor, turn.outcome = request.predecessor.index, "break" if found.where else "append"
            turn.tools_changed, turn.effort_changed = old.tools != prompt.tools, old.effort != prompt.effort
            if found.where:
                turn.cause, turn.where = causes.cause(old, prompt, request.after_summary), found.where
                turn.before, turn.after = found.before, found.after
        else:
            related = filter(None, [request.branched_from, self._with_system.get(prompt.system), *self.requests[-1:]])
            shared = {other: causes.difference(other.prompt, prompt).kept_bytes for other in related} or {request: 0}
            kept = shared[basis := max(shared, key=shared.__getitem__)]

        tokens = round(prompt.size / BYTES_PER_TOKEN)
        if reply := exchange.reply:
            turn.take(reply, streamed=reply.wait_s < reply.total_s)
            if "usage.input_tokens_details.cached_tokens" in reply.fields:
                # Through Responses, Ollama 0.24 says 0 whatever happened. A 0 counts once the server has said more.
                self._has_counted |= bool(reply.cached_tokens)
                turn.cached_reported = reply.cached_tokens if self._has_counted else None
            turn.truncated = 0 < (reply.prompt_tokens or 0) < tokens / 2 - 64
            if reply.prompt_tokens and not turn.truncated:
                tokens, turn.sized_by = reply.prompt_tokens, "scaled"
        previous = tokens * basis.prompt.size / prompt.size
        if basis is not request and (earlier := self.turns[basis.index - self._first]).sized_by == turn.sized_by:
            previous = earlier.prompt_tokens
        turn.size(tokens, previous, kept / basis.prompt.size)
        if reply and not turn.truncated:
            queued = not reply.prefill_s and (turn.time_s or 0) < self._busy_until
            never_read = request.predecessor and self.turns[request.predecessor.index - self._first].failed
            turn.server_lost = None if never_read else self._misses.spot(turn, use_time=not queued)
        if reply and turn.time_s:
            self._busy_until = max(self._busy_until, turn.time_s + reply.total_s)
        request.compared_with = None if basis is request else basis
        self._with_system[prompt.system] = request
        self.requests.append(request)
        self.turns.append(turn)
        return turn


@dataclass
class Audit:
    turns: list[Turn] = field(default_factory=list)
    recordings: list[list[Request]] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    damaged: bool = False
    layout: str = ASSUMED_LAYOUT
    replayed: bool = False

    @property
    def basis(self) -> list[str]:
        """What the numbers rest on."""
        sizes = "; or ".join(SIZED_BY[name] for name in dict.fromkeys(turn.sized_by for turn in self.turns))
        lines = [self.layout, f"Tokens are {sizes}."]
        if any(turn.seconds is not None for turn in self.turns):
            when = "in a replay" if self.replayed else "while recording"
            lines.append(f"Seconds were measured {when}: the server's prefill timer or, with none, the first token.")
        return lines


def audit(recordings: Iterable[Path]) -> Audit:
    """Conversations do not run on from one recording into the next."""
    result = Audit()
    for path in recordings:
        recording, auditor = Recording(path), Auditor(len(result.turns))
        for line, exchange, prompt in recording:
            turn = auditor.add(exchange, prompt)
            turn.file, turn.line = path.name, line
        result.turns += auditor.turns
        result.recordings.append(auditor.requests)
        result.notices += recording.notices
        result.damaged |= recording.damaged
    if not result.turns:
        raise LabError(" ".join(["No chat request was found.", *result.notices[:3], "See docs/audit.md for formats."]))
    if held := sum(request.prompt.continues_on_server for requests in result.recordings for request in requests):
        result.notices.append(
            f"{held} requests leave their history with the server (previous_response_id). Each is taken to continue "
            "the request before it, and sizes leave out the model's replies."
        )
    if cut := sum(turn.truncated for turn in result.turns):
        result.notices.append(
            f"In {cut} requests the server counted under half of the tokens sent, so it probably cut the prompt. "
            "Raise its context; on Ollama, OLLAMA_CONTEXT_LENGTH."
        )
    return result
