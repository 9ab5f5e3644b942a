"""Could a new conversation have shared its head with an earlier one, but for a few lines?"""

from dataclasses import dataclass

from labutils.traffic.audit import causes
from labutils.traffic.audit.conversations import Request
from labutils.traffic.audit.prompt_patterns import shared_length
from labutils.traffic.record.request_formats import Part, Prompt

WORTH_SHARING = 3_000  # bytes
MOST_LINES = 4  # that may differ
LONGEST_DIFFERENCE = 400  # characters within one line


@dataclass
class MissedHead:
    cause: str
    detail: str | None
    size: int  # bytes after the first difference that are the same in both
    of: Request | None = None  # the earlier request


def missed_head(old: Prompt, new: Prompt) -> MissedHead | None:
    at = shared_length(old.parts, new.parts)
    was, now = old.parts[at:], new.parts[at:]
    if not (was and now) or was[0].role != now[0].role or (old.model, old.effort) != (new.model, new.effort):
        return None
    if min(sum(part.size for part in parts) for parts in (was, now)) < WORTH_SHARING:
        return None
    if now[0].role == "definition":
        return _reordered_tools(old, new, was, now)
    size, first_lines = _same_after_differences(_text(was), _text(now))
    if size < WORTH_SHARING:
        return None
    if now[0].kind == "billing":
        return MissedHead("volatile_value", "billing", size)
    in_place = "system_prompt_edit" if now[0].role == "system" else "history_edit"
    return MissedHead(causes.value_cause(*first_lines) or in_place, None, size)


def _text(parts: tuple[Part, ...]) -> str:
    return "\n".join(part.printed for part in parts)


def _reordered_tools(old: Prompt, new: Prompt, was: tuple[Part, ...], now: tuple[Part, ...]) -> MissedHead | None:
    """Other tools belong to another agent. The same ones, in another order or with a changing value, need not."""
    if sorted(tool.name for tool in old.tools) != sorted(tool.name for tool in new.tools):
        return None
    size = sum(part.size for part in now if part.role == "definition")
    if size < WORTH_SHARING:
        return None
    changed = causes.value_cause(was[0].text, now[0].text) if was[0].name == now[0].name else None
    return MissedHead(changed or "tool_list", None, size)


def _same_after_differences(old: str, new: str) -> tuple[int, tuple[str, str]]:
    """Return how much is the same once a few short differences are passed over, and the first lines that differ."""
    at = shared_length(old, new)
    line_start = old.rfind("\n", 0, at) + 1
    first_lines = old[line_start:].partition("\n")[0], new[line_start:].partition("\n")[0]
    same = 0
    for _ in range(MOST_LINES):
        (old_line, _, old), (new_line, _, new) = old[at:].partition("\n"), new[at:].partition("\n")
        ending = shared_length(old_line[::-1], new_line[::-1])
        if max(len(old_line), len(new_line)) - ending > LONGEST_DIFFERENCE:
            break
        at = shared_length(old, new)
        same += len(old_line[len(old_line) - ending :].encode()) + len(old[:at].encode())
    return same, first_lines
