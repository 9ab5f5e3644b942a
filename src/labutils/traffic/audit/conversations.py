"""Which earlier request does each one continue? Titles, summaries, sub-agents and retries are mixed in."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice

from labutils.traffic.audit.prompt_patterns import (
    asks_for_summary,
    continuation_of,
    extends,
    has_reply,
    is_edit_of,
    is_summary,
    keeps_memory,
    same_agent,
    shared_length,
)
from labutils.traffic.record.recordings import CONVERSATION_HEADER, SUMMARY_HEADER, SUMMARY_MARK
from labutils.traffic.record.request_formats import Part, Prompt

_RECENT_TRANSCRIPTS = 4
_SHORTEST_TRANSCRIPT = 200  # characters
_LONGEST_QUOTATION = 3_000  # characters of a chat that a request for its title may hold
_RECENT = 32  # conversations searched for one that shares no whole message with a request


@dataclass(eq=False, slots=True)
class Request:
    index: int
    prompt: Prompt
    predecessor: "Request | None" = None
    successor: "Request | None" = None
    branched_from: "Request | None" = None  # for a summary or a fork, which starts with another's history
    is_aside: bool = False  # the conversation whose history it borrows goes on without it
    summarises: bool = False
    after_summary: bool = False  # one was asked for since its predecessor

    @property
    def summarises_a_conversation(self) -> bool:
        """Whether it asks for a summary of a history. One of a document is ordinary work."""
        if not self.summarises:
            return False
        asking = [*self.prompt.system, self.prompt.history[-1]]
        return self.is_aside or has_reply(self.prompt) or any(map(is_summary, asking))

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
    of_asides: set[tuple[Part, ...]] = field(default_factory=set)  # system prompts that only asides have had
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
        marked = any(SUMMARY_HEADER.search(name) or SUMMARY_MARK.search(value) for name, value in headers.items())
        if (
            before
            and not is_retry
            and (marked or _is_aside(before.prompt, prompt) or _is_known_aside(group, before, prompt))
        ):
            request.branched_from, request.is_aside = before, True
        elif before and _is_fork(group, before := self._past_asides(group, before, prompt), prompt):
            request.branched_from = before
        elif before:
            request.predecessor, before.successor = before, request
            request.after_summary = group.last_summary > before.index or any(r.summarises for r in self.revised)
            group.tips.pop(before, None)
        if request.predecessor is None:
            asked = marked or any(map(asks_for_summary, [*prompt.system, prompt.history[-1]]))
            request.summarises = asked and (request.is_aside or not prompt.tools)
            group.last_summary = index if request.summarises else group.last_summary
        group.ending.setdefault(prompt.history[-1], []).append(request)
        if not (request.is_aside or (is_retry and before and before.is_aside)):
            group.holder.update(dict.fromkeys(prompt.history, request))
            group.tips[request] = None
        return request

    def _past_asides(self, group: _HeaderGroup, before: Request, prompt: Prompt) -> Request:
        """Return the real predecessor, skipping requests that this one shows to have been asides.

        An aside borrows a conversation's history for something else, and the conversation goes on without it.
        """
        if branch := before.successor:
            by_another = same_agent(before.prompt, prompt) and not same_agent(branch.prompt, prompt)
            if by_another or not extends(before.prompt.history, branch.prompt.history):
                self._detach(group, branch)
        while before.predecessor and _was_aside(before, prompt):
            group.tips.pop(before, None)
            before = self._detach(group, before)
        return before

    def _detach(self, group: _HeaderGroup, request: Request) -> Request:
        parent = request.branched_from = request.predecessor
        assert parent is not None
        request.is_aside = True
        if not same_agent(parent.prompt, request.prompt):
            group.of_asides.add(request.prompt.system)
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
    replied = has_reply(prompt)
    if len(history) == 1 and (grown := _grown_from(recent, prompt)):
        return grown

    def score(request: Request) -> tuple[int, bool, bool, int]:
        old = request.prompt.history
        # An agent most often edits the opening message or the latest, so those count if they are nearly there.
        ends = {at for at in (0, len(old) - 1) if at < len(history) and old[at] not in held}
        shared = len(held.intersection(old)) + sum(is_edit_of(old[at], history[at]) for at in ends)
        return shared, same_agent(request.prompt, prompt), extends(old, history), request.index

    scores = {request: score(request) for request in candidates}
    best = max(scores, key=scores.__getitem__, default=None)
    if replied and (not best or best.successor or not scores[best][2]):
        # With no message in common, only a request of one or two messages can be this one's with an edit.
        near = [tip for tip in recent if named or scores or len(tip.prompt.history) <= 2]
        scores |= {request: score(request) for request in near if request not in scores}
        best = max(scores, key=scores.__getitem__, default=None)
    if best and not scores[best][2]:
        # What shares most may be a sub-agent or a sibling, while this request simply goes on from its own.
        own = [request for request, (_, alike, appended, _) in scores.items() if alike and appended]
        whole = max(own, key=scores.__getitem__, default=None)
        if whole and (not scores[best][1] or (not whole.successor and not _carries_on(best.prompt, prompt))):
            best = whole
    shared, alike, appended, _ = scores[best] if best else (0, False, False, 0)
    if best is None:
        return _compacted_from(group, recent, prompt)
    is_retry = alike and best.prompt.system == prompt.system
    if appended and not best.successor and (is_retry or replied or (alike and best.prompt.history != history)):
        return best
    if compacted := _compacted_from(group, [best.latest, *recent] if shared else recent, prompt):
        return compacted
    if not replied:
        return None
    if appended:
        return best
    old = best.prompt.history
    is_answered = alike and old[-1] in history[:-1]
    if is_answered or shared == len(set(old)) or any(part.role != "user" for part in held.intersection(old)):
        return best.latest
    return next((tip for tip in recent if named and same_agent(tip.prompt, prompt)), None)


def _grown_from(recent: list[Request], prompt: Prompt) -> Request | None:
    """Return the request that this one continues, where each holds a whole transcript in a single message."""
    new = prompt.history[0].text
    for tip in recent[:_RECENT_TRANSCRIPTS]:
        old = tip.prompt.history[0].text
        if len(tip.prompt.history) > 1 or len(old) < _SHORTEST_TRANSCRIPT:
            continue
        has_grown = len(new) > len(old) and new.startswith(old)
        if (has_grown or _goes_on(old, new, is_next=tip is recent[0])) and same_agent(tip.prompt, prompt):
            return tip
    return None


def _goes_on(old: str, new: str, is_next: bool) -> bool:
    end = continuation_of(old, new)
    if end is None:
        return False
    # Requests for a title or tags quote a chat's latest lines, and so overlap as a sliding window does.
    has_slid = end < len(old) - _SHORTEST_TRANSCRIPT / 2
    return is_next or len(old) > _LONGEST_QUOTATION or not has_slid


def _carries_on(old: Prompt, new: Prompt) -> bool:
    """Return whether the new request holds what the old one last asked, give or take a note or a document."""
    history, held = old.history, set(new.history)
    last_reply = next((at for at in reversed(range(len(history))) if history[at].role == "assistant"), -1)
    asked = history[last_reply + 1 :]
    if not asked or any(part.role == "tool" for part in asked):
        return not held.isdisjoint(history[max(0, last_reply) :])
    if not held.isdisjoint(asked):
        return True
    questions = [part.text.strip() for part in new.history if part.role == "user" and part not in history]
    return any(now in was.text or was.text.strip() in now for was in asked for now in filter(None, questions[-6:]))


def _is_fork(group: _HeaderGroup, before: Request, prompt: Prompt) -> bool:
    """Return whether the request shares only an opening with `before`, such as a greeting or a set of examples."""
    old, new = before.prompt.history, prompt.history
    if extends(old, new) or len(new) == 1 or _carries_on(before.prompt, prompt):
        return False
    at = shared_length(old, new)
    if len(new) > len(old) and at >= len(old) - 1:
        return False  # its last question was rewritten, and answered
    if at == 0 and len(new) < len(old) / 2 and is_edit_of(old[0], new[0]):
        return False  # compacted, under the same opening
    asked_for_summary = group.last_summary > before.index or asks_for_summary(old[-1])
    holds_a_summary = any(is_summary(part) and not _opens_with_a_request(part) for part in new[at : at + 2])
    ends_in_a_question = new[-1].role == "user" and bool(set(old) & set(new))
    return ends_in_a_question and not (asked_for_summary or holds_a_summary)


def _compacted_from(group: _HeaderGroup, tips: list[Request], prompt: Prompt) -> Request | None:
    longer = [tip for tip in tips if len(tip.prompt.history) >= max(2, len(prompt.history))]
    asked = any(group.last_summary > tip.index for tip in longer)
    if not (asked or any(map(is_summary, prompt.history[:3] + prompt.history[3:][-3:]))):
        longer = longer[:2]  # only one that itself asked for a summary is left, and that was just now
    return next((tip for tip in longer if _is_compaction(group, tip, prompt)), None)


def _is_compaction(group: _HeaderGroup, tip: Request, prompt: Prompt) -> bool:
    """Return whether the same agent goes on with less history, having asked for a summary or holding one."""
    old, new = tip.prompt.history, prompt.history
    was_answered = has_reply(tip.prompt) or (tip.after_summary and group.last_summary > tip.index)
    if len(new) > len(old) or not (was_answered and same_agent(tip.prompt, prompt)):
        return False
    known = set(old)
    fresh = [part for part in new if part not in known][:2]
    asked = group.last_summary > tip.index or (tip.predecessor and asks_for_summary(old[-1]) and old[-1] not in new)
    if asked and not fresh:  # the new summary may read as the last one did
        return tip.after_summary and new != old
    return bool(fresh) and bool(asked or any(is_summary(part) and not _opens_with_a_request(part) for part in fresh))


def _opens_with_a_request(part: Part) -> bool:
    return asks_for_summary(Part(part.role, part.text[:100]))


def _is_aside(old: Prompt, new: Prompt) -> bool:
    """Return whether the request borrows the conversation's history to ask something else, such as a title."""
    question = new.history[-1]
    if question.role != "user" or not has_reply(new):
        return False
    if keeps_memory(new):
        return True
    if old.tools and not new.tools and asks_for_summary(question):
        return True
    if not same_agent(old, new) and not new.tools:
        return bool(old.tools) or asks_for_summary(question) or "title" in question.text.lower()
    if new.forbids_tools and not old.forbids_tools:
        return True
    dropped_the_end = len(new.history) <= len(old.history) and new.history[:-1] == old.history[: len(new.history) - 1]
    return dropped_the_end and _opens_with_a_request(question)


def _is_known_aside(group: _HeaderGroup, before: Request, prompt: Prompt) -> bool:
    return prompt.system in group.of_asides and prompt.system != before.prompt.system


def _was_aside(before: Request, prompt: Prompt) -> bool:
    """Return whether the closing question of `before` never entered the conversation that `prompt` continues."""
    old, new = before.prompt.history, prompt.history
    if old[-1].role != "user" or old[-1] in new or (len(new) >= len(old) and is_edit_of(old[-1], new[len(old) - 1])):
        return False
    assert before.predecessor is not None
    unanswered = new == old[:-1] and len(new) > len(before.predecessor.prompt.history)
    answered = len(new) >= len(old) and new[: len(old) - 1] == old[:-1] and new[len(old) - 1].role == "assistant"
    return unanswered or (asks_for_summary(old[-1]) and not answered)
