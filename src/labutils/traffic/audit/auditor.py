"""Recordings as turns: what each request continues, what it could reuse, and why not more."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import msgspec

from labutils.common.errors import LabError
from labutils.runs.server_facts import Reply
from labutils.traffic.audit import causes
from labutils.traffic.audit.conversations import Conversations, Request
from labutils.traffic.audit.server_misses import MissSpotter
from labutils.traffic.record.recordings import Exchange, Recording
from labutils.traffic.record.request_formats import Part, Prompt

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

    def set_change(self, old: Prompt, new: Prompt, after_summary: bool = False) -> int:
        """Set whether the step from one prompt to the other is a break, and why. Return the bytes that it keeps."""
        found = causes.difference(old, new)
        if found.where:
            self.outcome, self.cause = "break", causes.cause_of_break(old, new, after_summary)
            self.where, self.before, self.after = found.where, found.before, found.after
        else:
            self.outcome = "append"
            self.cause = self.where = self.before = self.after = None
        return found.kept_bytes

    def set_sizes(self, tokens: int, previous: float, kept: float) -> None:
        """Set the token counts.

        `previous` is the size of the prompt compared with, and `kept` the share of it reused.
        """
        self.prompt_tokens, self.cached_expected = tokens, min(tokens, round(previous * kept))
        self.uncached_tokens = tokens - self.cached_expected
        self.lost_tokens = max(1, round(previous) - self.cached_expected) if self.outcome == "break" else 0

    def set_reply(self, reply: Reply, streamed: bool) -> None:
        self.cached_reported = reply.cached_tokens
        self.seconds = reply.prefill_s or (reply.wait_s if streamed else None)


class Auditor:
    """Takes the exchanges of one recording in order. A later one can revise an earlier turn."""

    def __init__(self) -> None:
        self.turns: dict[Request, Turn] = {}
        self._conversations, self._misses = Conversations(), MissSpotter()
        self._with_system: dict[tuple[Part, ...], Request] = {}
        self._busy_until, self._has_counted = 0.0, False

    def add(self, index: int, exchange: Exchange, prompt: Prompt) -> Turn:
        headers = {name.lower(): str(value) for name, value in (exchange.headers or {}).items()}
        request = self._conversations.add(index, prompt, headers)
        for branch in self._conversations.revised:
            revised = self.turns[branch]
            revised.set_change(prompt, prompt)
            revised.outcome, revised.summary, revised.lost_tokens = "start", branch.summarises, 0
            revised.predecessor = revised.tools_changed = revised.effort_changed = revised.server_lost = None
        turn = Turn(index=index, time_s=exchange.time_s, model=prompt.model, summary=request.summarises)
        turn.client = re.split(r"[ /]", headers.get("user-agent", ""))[0] or None
        turn.failed = not exchange.complete or (exchange.status or 200) >= 400
        kept = self._kept_bytes(request, turn)
        tokens = self._prompt_tokens(turn, exchange.reply, prompt.size, kept)
        basis, previous = request.compared_with or request, self.turns.get(request.compared_with or request)
        if previous and previous.sized_by == turn.sized_by:
            turn.set_sizes(tokens, previous.prompt_tokens, kept / basis.prompt.size)
        else:
            turn.set_sizes(tokens, tokens * basis.prompt.size / prompt.size, kept / basis.prompt.size)
        if reply := exchange.reply:
            queued = not reply.prefill_s and (turn.time_s or 0) < self._busy_until
            self._busy_until = max(self._busy_until, (turn.time_s or 0) + reply.total_s)
            # Anthropic caches no prompt under 1,024 tokens, and then says that it neither read nor wrote any.
            too_short = turn.prompt_tokens < 1_024 and reply.fields.get("usage.cache_creation_input_tokens") == 0
            if not (turn.truncated or too_short or (previous and previous.failed)):
                turn.server_lost = self._misses.spot(turn, use_time=not queued)
        self._with_system[prompt.system], self.turns[request] = request, turn
        return turn

    def _kept_bytes(self, request: Request, turn: Turn) -> int:
        """Return the bytes that it shares with its predecessor or, for a start, with the closest of a few earlier
        prompts.
        """
        new = request.prompt
        if before := request.predecessor:
            request.compared_with, turn.predecessor = before, before.index
            old = before.prompt
            turn.tools_changed, turn.effort_changed = old.tools != new.tools, old.effort != new.effort
            return turn.set_change(old, new, request.after_summary)
        related = [request.branched_from, self._with_system.get(new.system), next(reversed(self.turns), None)]
        shared = {other: causes.difference(other.prompt, new).kept_bytes for other in related if other}
        request.compared_with = max(shared, key=shared.__getitem__, default=None)
        return max(shared.values(), default=0)

    def _prompt_tokens(self, turn: Turn, reply: Reply | None, size: int, kept: int) -> int:
        """Return the prompt's tokens: the server's count where that can be believed."""
        estimate, new = round(size / BYTES_PER_TOKEN), (size - kept) / BYTES_PER_TOKEN
        if not reply:
            return estimate
        turn.set_reply(reply, streamed=reply.wait_s < reply.total_s)
        if "usage.input_tokens_details.cached_tokens" in reply.fields:
            # Through Responses, Ollama 0.24 says 0 whatever happened. A 0 counts once the server has said more.
            self._has_counted |= bool(reply.cached_tokens)
            turn.cached_reported = reply.cached_tokens if self._has_counted else None
        counted = reply.prompt_tokens or 0
        if counted and counted >= estimate / 2 - 64:
            turn.sized_by = "scaled"
            return counted
        only_the_new = reply.cached_tokens is None and abs(counted - new) < max(48, new / 2)  # as Ollama 0.30.0 counts
        turn.truncated = bool(counted) and not only_the_new
        return estimate


@dataclass
class Audit:
    turns: list[Turn] = field(default_factory=list)
    recordings: list[list[Request]] = field(default_factory=list)
    names: list[str] = field(default_factory=list)  # of the files, with which some notices begin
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


def audit(files: Iterable[Path]) -> Audit:
    """Explain every request of these recordings. Conversations do not run on from one into the next."""
    result = Audit()
    for path in files:
        recording, auditor = Recording(path), Auditor()
        for line, exchange, prompt in recording:
            turn = auditor.add(len(result.turns), exchange, prompt)
            result.turns.append(turn)
            turn.file, turn.line = path.name, line
        result.recordings.append(list(auditor.turns))
        result.names.append(path.name)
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
