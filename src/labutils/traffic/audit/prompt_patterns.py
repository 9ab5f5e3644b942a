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
_IS_SUMMARY = re.compile(
    rf"<[\w-]*({_DIGEST}|snapshot)|{_DIGEST}.{{0,120}}{_PAST}|{_PAST}.{{0,120}}{_DIGEST}"
    r"|^\W*summary\b",
    re.IGNORECASE | re.DOTALL,
)
_READ = 4_000  # characters of a message; what it is shows near its start


def shared_length(old: Sequence[Any], new: Sequence[Any]) -> int:
    """Return the length of the prefix that two sequences share. Comparing slices by halves is quick in Python."""
    shorter = min(len(old), len(new))
    if old[:shorter] == new[:shorter]:
        return shorter
    return bisect_left(range(shorter), True, key=lambda at: old[: at + 1] != new[: at + 1])


def asks_for_summary(part: Part) -> bool:
    return part.role in ("user", "system") and bool(_ASKS_FOR_SUMMARY.search(part.text, 0, _READ))


def is_summary(part: Part) -> bool:
    return part.role != "tool" and bool(_IS_SUMMARY.search(part.text, 0, _READ))


def has_reply(prompt: Prompt) -> bool:
    return any(part.role == "assistant" for part in prompt.history)


def extends(old: Sequence[Part], new: Sequence[Part]) -> bool:
    """Return whether `new` only adds to `old`, be it by further messages or by more text in the last one."""
    last = len(old) - 1
    if len(new) <= last or new[:last] != old[:last]:
        return False
    was, now = old[last], new[last]
    return was is now or ((was.role, was.name) == (now.role, now.name) and now.printed.startswith(was.printed))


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
