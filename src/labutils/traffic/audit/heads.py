"""Could a new conversation have shared its head with an earlier one, but for a little text that varies?"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import dropwhile

from labutils.traffic.audit import causes, layouts
from labutils.traffic.audit.conversations import Request
from labutils.traffic.audit.prompt_patterns import shared_length
from labutils.traffic.record.request_formats import Part, Prompt

WORTH_SHARING = 3_000  # bytes
SHORT_DIFFERENCE = 400  # characters, which may differ however little is the same
VARYING_SHARE = 1 / 3  # of what is the same; text that differs by more is another agent's or another task's
MOST_STRETCHES = 32
SOUGHT = 48  # characters by which a stretch is found in the other text


@dataclass
class MissedHead:
    cause: str
    detail: str | None
    size: int  # bytes after the first difference that are the same in both
    of: Request | None = None  # the earlier request


def missed_head(old: Prompt, new: Prompt, tools_first: bool) -> MissedHead | None:
    if (old.model, old.effort) != (new.model, new.effort) or min(old.size, new.size) < WORTH_SHARING:
        return None
    has_same_tools = _tool_names(old.tools) == _tool_names(new.tools)
    sections = list(zip(_sections(old, tools_first), _sections(new, tools_first), strict=True))
    sections = list(dropwhile(lambda pair: pair[0] == pair[1], sections))
    size = 0
    for was, now in sections:
        if was == now:
            size += sum(part.size for part in now)
            continue
        if not (was and now) or _tool_names(was) != _tool_names(now):  # other tools belong to another agent
            break
        sharable, reaches_the_end = _sharable(_text(was), _text(now), VARYING_SHARE if has_same_tools else 0)
        size += sharable
        if not reaches_the_end:
            break
    if size < WORTH_SHARING:
        return None
    size -= layouts.shared_bytes(*sections[0])
    return MissedHead(*_cause_and_detail(*sections[0]), size) if size >= WORTH_SHARING else None


def _sections(prompt: Prompt, tools_first: bool) -> list[tuple[Part, ...]]:
    head = [prompt.tools, prompt.system] if tools_first else [prompt.system, prompt.tools]
    return [*head, prompt.history]


def _tool_names(parts: Sequence[Part]) -> set[str]:
    return {part.name for part in parts if part.role == "definition"}


def _text(parts: Sequence[Part]) -> str:
    """Return a section's text. Tools are put in one order, as the agent could have sent them."""
    if _tool_names(parts):
        parts = sorted(parts, key=lambda tool: tool.name)
    return "\n".join(part.printed for part in parts)


def _cause_and_detail(was: Sequence[Part], now: Sequence[Part]) -> tuple[str, str | None]:
    at = min(shared_length(was, now), len(was) - 1, len(now) - 1)
    before, after = was[at], now[at]
    if after.kind == "billing":
        return "volatile_value", "billing"
    if after.role == "definition":
        if before.name != after.name:
            return "tool_list", "order"
        return causes.value_cause(before.text, after.text) or "tool_list", None
    line_start = before.printed.rfind("\n", 0, shared_length(before.printed, after.printed)) + 1
    first_lines = (part.printed[line_start:].partition("\n")[0] for part in (before, after))
    in_place = "system_prompt_edit" if after.role == "system" else "history_edit"
    return causes.value_cause(*first_lines) or in_place, None


def _sharable(old: str, new: str, varying_share: float) -> tuple[int, bool]:
    """Return the bytes that two texts would share if what varies came last, and whether that is all of them."""
    sharable = same_bytes = same = 0
    for stretch, read in _common_stretches(old, new):
        same_bytes, same = same_bytes + len(stretch.encode()), same + len(stretch)
        if read - same <= max(SHORT_DIFFERENCE, varying_share * same):
            sharable = same_bytes
    return sharable, max(len(old), len(new)) - same <= max(SHORT_DIFFERENCE, varying_share * same)


def _common_stretches(old: str, new: str) -> Iterator[tuple[str, int]]:
    """Yield the stretches that both texts have, each with its end in the text where that comes later.

    Each search reaches further than the last, so a stretch that is short beside the difference before it is missed.
    """
    old_end = new_end = shared_length(old, new)
    yield new[:new_end], new_end
    for _ in range(MOST_STRETCHES):
        place = new_end
        while (found := old.find(new[place : place + SOUGHT], old_end)) < 0:
            place += SOUGHT + (place - new_end) // 2
        if place + SOUGHT > len(new):
            return
        back = shared_length(old[old_end:found][::-1], new[new_end:place][::-1])
        ahead = shared_length(old[found:], new[place:])
        old_end, new_end = found + ahead, place + ahead
        yield new[place - back : new_end], max(old_end, new_end)
