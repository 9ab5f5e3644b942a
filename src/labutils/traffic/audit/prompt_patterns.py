"""What agents' prompts look like, whoever wrote the agent. Threading and causes both go by these."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from labutils.traffic.record.request_formats import Part, Prompt

_ASKS_FOR_SUMMARY = re.compile(
    r"\b(summari[sz]e|summari[sz]ation|condense)\b"
    r"|\b(write|create|provide|produce|generate|update)\b[^.]{0,60}\b(summary|hand-?off|checkpoint)\b",
    re.IGNORECASE,
)
_DIGEST, _PAST = (
    r"(summar|checkpoint|hand-?off|compact|condensed)",
    r"(conversation|context|session|history|earlier|so far)",
)
_DIGEST_WORDS = ("summar", "checkpoint", "handoff", "hand-off", "compact", "condense", "snapshot")
_IS_SUMMARY = re.compile(
    rf"<[\w-]*({_DIGEST}|snapshot)|{_DIGEST}.{{0,120}}{_PAST}|{_PAST}.{{0,120}}{_DIGEST}"
    r"|^\W*summary\b",
    re.IGNORECASE | re.DOTALL,
)
_KEEPS_MEMORY = re.compile(
    r"\bmemor(y|ies)\b.{0,40}\b(sub-?)?agent\b|\bextract\w*\b.{0,60}\bmemor(y|ies)\b", re.IGNORECASE
)
_ENDING = 200  # characters by which a transcript is recognised in a longer one
_READ = 4_000  # characters of a message; what it is shows near its start


def shared_length(old: Sequence[Any], new: Sequence[Any]) -> int:
    """Return the length of the prefix that two sequences share. Comparing slices by halves is quick in Python."""
    shorter = min(len(old), len(new))
    if old[:shorter] == new[:shorter]:
        return shorter
    return bisect_left(range(shorter), True, key=lambda at: old[: at + 1] != new[: at + 1])


def asks_for_summary(part: Part) -> bool:
    return part.role in ("user", "system") and _holds(part, _ASKS_FOR_SUMMARY)


def is_summary(part: Part) -> bool:
    return part.role != "tool" and _holds(part, _IS_SUMMARY)


def _holds(part: Part, pattern: re.Pattern[str]) -> bool:
    opening = part.text[:_READ].lower()
    may_hold = any(word in opening for word in _DIGEST_WORDS)  # far quicker than either pattern
    return may_hold and bool(pattern.search(opening))


def keeps_memory(prompt: Prompt) -> bool:
    """Return whether the request comes from a sub-agent that files away notes on a conversation."""
    openings = [part.text[:300].lower() for part in prompt.system[:2]]
    return any("memor" in opening and _KEEPS_MEMORY.search(opening) for opening in openings)


def has_reply(prompt: Prompt) -> bool:
    return len(prompt.history) > 1 and any(part.role == "assistant" for part in prompt.history)


def extends(old: Sequence[Part], new: Sequence[Part]) -> bool:
    """Return whether `new` only adds to `old`, be it by further messages or by more text in the last one."""
    last = len(old) - 1
    if len(new) <= last or new[:last] != old[:last]:
        return False
    was, now = old[last], new[last]
    return was is now or ((was.role, was.name) == (now.role, now.name) and now.printed.startswith(was.printed))


def continuation_of(old: str, new: str) -> int | None:
    """Return where `new` goes on from the end of `old`, if both are whole transcripts in one text and it does."""
    ending = old[-_ENDING:]
    if len(ending) < _ENDING or new.endswith(ending):
        return None
    at = new.rfind(ending, 0, len(old) + _ENDING)
    return at + _ENDING if at >= 0 else None


@lru_cache(maxsize=256)
def _words(parts: tuple[Part, ...]) -> frozenset[str]:
    return frozenset(word for part in parts for word in part.printed.split())


def are_alike(old: tuple[Part, ...], new: tuple[Part, ...]) -> bool:
    """Return whether the two share most words of the longer one."""
    return old == new or 2 * len(_words(old) & _words(new)) > max(len(_words(old)), len(_words(new)))


def is_edit_of(old: Part, new: Part) -> bool:
    """Return whether the two are the same message, give or take a reminder or a few words."""
    shorter, longer = sorted((old.text, new.text), key=len)
    return old.role == new.role and (bool(shorter and shorter in longer) or are_alike((old,), (new,)))


def same_agent(old: Prompt, new: Prompt) -> bool:
    """Return whether one agent wrote both, and neither comes from a title writer or another kind of sub-agent."""
    if old.tools and old.tools == new.tools:
        return True
    return are_alike(old.system, new.system) and (bool(old.tools) == bool(new.tools) or old.system == new.system)
