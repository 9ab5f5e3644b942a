"""Which earlier request does each one continue? Titles, summaries, sub-agents and retries are mixed in."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice

from labutils.traffic.audit.prompt_patterns import (
    asks_for_summary,
    extends,
    has_reply,
    is_edit_of,
    is_summary,
    same_agent,
)
from labutils.traffic.record.recordings import CONVERSATION_HEADER, SUMMARY_HEADER
from labutils.traffic.record.request_formats import Part, Prompt

_RECENT = 32  # conversations searched for one that shares no whole message with a request


@dataclass(eq=False, slots=True)
class Request:
    index: int
    prompt: Prompt
    predecessor: "Request | None" = None
    successor: "Request | None" = None
    branched_from: "Request | None" = None  # for a summary or a fork, which starts with another's history
    compared_with: "Request | None" = None  # its predecessor or, for a start, the closest earlier prompt
    summarises: bool = False
    after_summary: bool = False  # one was asked for since its predecessor

    @property
    def latest(self) -> "Request":
        request = self
        while request.successor:
            request = request.successor
        return request


@dataclass
class _HeaderGroup:
    """The requests that carry one set of conversation headers, or none."""

    holder: dict[Part, Request] = field(default_factory=dict)  # the latest to hold each message
    ending: dict[Part, list[Request]] = field(default_factory=dict)  # those that end with it
    tips: dict[Request, None] = field(default_factory=dict)  # not continued yet, oldest first
    last_summary: int = -1


class Conversations:
    def __init__(self) -> None:
        self._groups: dict[tuple[tuple[str, str], ...], _HeaderGroup] = defaultdict(_HeaderGroup)
        self.revised: list[Request] = []  # by the last `add`: they looked like follow-ups, and proved to be branches

    def add(self, index: int, prompt: Prompt, headers: Mapping[str, str]) -> Request:
        ids = tuple(sorted(pair for pair in headers.items() if CONVERSATION_HEADER.search(pair[0])))
        group, request = self._groups[ids], Request(index, prompt)
        self.revised = []
        before = _find_predecessor(group, prompt, named=bool(ids))
        is_retry = before is not None and before.prompt.history == prompt.history
        marked = any(map(SUMMARY_HEADER.search, headers))
        if before and not is_retry and (marked or _is_aside(before.prompt, prompt)):
            request.branched_from = before
        elif before:
            request.predecessor = before = self._past_asides(group, before, prompt)
            before.successor = request
            request.after_summary = group.last_summary > before.index or any(r.summarises for r in self.revised)
            group.tips.pop(before, None)
        if request.predecessor is None:
            asked = marked or any(map(asks_for_summary, [*prompt.system, prompt.history[-1]]))
            request.summarises = asked and (bool(request.branched_from) or not prompt.tools)
            group.last_summary = index if request.summarises else group.last_summary
        group.ending.setdefault(prompt.history[-1], []).append(request)
        if not (request.branched_from or (is_retry and before and before.branched_from)):
            group.holder.update(dict.fromkeys(prompt.history, request))
            group.tips[request] = None
        return request

    def _past_asides(self, group: _HeaderGroup, before: Request, prompt: Prompt) -> Request:
        """Return the real predecessor, skipping requests that this one shows to have been asides.

        An aside borrows a conversation's history for something else, and the conversation goes on without it.
        """
        if (branch := before.successor) and not extends(before.prompt.history, branch.prompt.history):
            self._detach(branch)
        while before.predecessor and _was_aside(before, prompt):
            group.tips.pop(before, None)
            before = self._detach(before)
        return before

    def _detach(self, request: Request) -> Request:
        parent = request.branched_from = request.predecessor
        assert parent is not None
        request.predecessor, request.summarises = None, asks_for_summary(request.prompt.history[-1])
        self.revised.append(request)
        return parent


def _find_predecessor(group: _HeaderGroup, prompt: Prompt, named: bool) -> Request | None:
    history = prompt.history
    held = set(history)
    ended = next(filter(None, map(group.ending.get, reversed(history))), [])
    candidates = {request for request in ended[-4:] if extends(request.prompt.history, history)}
    candidates.update(filter(None, set(map(group.holder.get, held))))
    recent = list(islice(reversed(group.tips), _RECENT))

    def score(request: Request) -> tuple[int, bool, bool, int]:
        old = request.prompt.history
        # An agent most often edits the opening message or the latest, so those count if they are nearly there.
        ends = {at for at in (0, len(old) - 1) if at < len(history) and old[at] not in held}
        shared = len(held.intersection(old)) + sum(is_edit_of(old[at], history[at]) for at in ends)
        return shared, same_agent(request.prompt, prompt), extends(old, history), request.index

    scores = {request: score(request) for request in candidates}
    best = max(scores, key=scores.__getitem__, default=None)
    if not best or best.successor or not scores[best][2]:
        scores |= {request: score(request) for request in recent if request not in scores}
        best = max(scores, key=scores.__getitem__, default=None)
    if best is None:
        return None
    shared, alike, appended, _ = scores[best]
    replied = has_reply(prompt)
    if appended and not best.successor and (alike or replied):
        return best
    tips = [best.latest, *recent] if shared else recent
    if compacted := next((tip for tip in tips if _is_compaction(group, tip, prompt)), None):
        return compacted
    if not replied:
        return None
    if appended:
        return best
    old = best.prompt.history
    if shared == len(set(old)) or any(part.role != "user" for part in held.intersection(old)):
        return best.latest
    return next((tip for tip in recent if named and same_agent(tip.prompt, prompt)), None)


def _is_compaction(group: _HeaderGroup, tip: Request, prompt: Prompt) -> bool:
    """Return whether the same agent goes on with less history, having asked for a summary or holding one."""
    old, new = tip.prompt.history, prompt.history
    if len(new) > len(old) or not (has_reply(tip.prompt) and same_agent(tip.prompt, prompt)):
        return False
    known = set(old)
    fresh = [part for part in new if part not in known][:2]
    asked = group.last_summary > tip.index or (tip.predecessor and asks_for_summary(old[-1]) and old[-1] not in new)
    return bool(fresh) and bool(asked or any(is_summary(part) and not _opens_with_a_request(part) for part in fresh))


def _opens_with_a_request(part: Part) -> bool:
    return asks_for_summary(Part(part.role, part.text[:100]))


def _is_aside(old: Prompt, new: Prompt) -> bool:
    """Return whether the request borrows the conversation's history to ask something else, such as a title."""
    question = new.history[-1]
    if question.role != "user" or not has_reply(new):
        return False
    if not same_agent(old, new) and not new.tools:
        return bool(old.tools) or asks_for_summary(question) or "title" in question.text.lower()
    if new.forbids_tools and not old.forbids_tools:
        return True
    dropped_the_end = len(new.history) <= len(old.history) and new.history[:-1] == old.history[: len(new.history) - 1]
    return dropped_the_end and _opens_with_a_request(question)


def _was_aside(before: Request, prompt: Prompt) -> bool:
    """Return whether the closing question of `before` never entered the conversation that `prompt` continues."""
    old, new = before.prompt.history, prompt.history
    if old[-1].role != "user" or old[-1] in new or (len(new) >= len(old) and is_edit_of(old[-1], new[len(old) - 1])):
        return False
    assert before.predecessor is not None
    unanswered = new == old[:-1] and len(new) > len(before.predecessor.prompt.history)
    answered = len(new) >= len(old) and new[: len(old) - 1] == old[:-1] and new[len(old) - 1].role == "assistant"
    return unanswered or (asks_for_summary(old[-1]) and not answered)
