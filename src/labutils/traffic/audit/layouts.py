"""A request as its server prints it: without what the server leaves out, and in the server's order."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import dropwhile, takewhile

from labutils.traffic.audit.prompt_patterns import shared_length
from labutils.traffic.record.request_formats import Part, Prompt
from labutils.traffic.record.upstream import BLOCK_BYTES, CHECKSUM_DIGITS, Layout, Rendering

ASSUMED = Layout()


def visible(prompt: Prompt, layout: Layout, ignores: Sequence[str]) -> Prompt:
    """Return the request without the parts that never reach the cached prompt, so that no change in them counts."""
    hides_history = layout.thinking == "dropped" or layout.late_system == "dropped"
    if not (ignores or hides_history or layout.tools == "dropped"):
        return prompt
    placed = list(zip(prompt.system + prompt.history, prompt.places, strict=True))
    system = [(part, place) for part, place in placed[: len(prompt.system)] if part.kind not in ignores]
    history = placed[len(prompt.system) :]
    if layout.thinking == "dropped":
        history = [(part.bare or part, place) for part, place in history if not _only_thinks(part)] or history
    if layout.late_system == "dropped":
        history = [(part, place) for part, place in history if part.role != "system"] or history
    shown = replace(
        prompt,
        system=tuple(part for part, _ in system),
        tools=tuple(tool for tool in prompt.tools if tool.kind not in ignores and layout.tools != "dropped"),
        history=tuple(part for part, _ in history),
        places=tuple(place for _, place in system + history),
    )
    shown.size = sum(part.size for part in shown.parts)
    return shown


def _only_thinks(part: Part) -> bool:
    return bool(part.thinking) and not (part.text or part.calls)


def in_order(prompt: Prompt, layout: Layout) -> tuple[Part, ...]:
    system, tools, history = prompt.system, prompt.tools, prompt.history
    if layout.late_system == "first":
        system += tuple(part for part in history if part.role == "system")
        history = tuple(part for part in history if part.role != "system")
    question = next((at for at in reversed(range(len(history))) if history[at].role == "user"), 0)
    earlier, last_turn = history[:question], history[question:]
    if layout.thinking == "last turn":
        earlier = tuple(part.bare or part for part in earlier if not _only_thinks(part))
    if layout.tools == "last turn":
        return system + earlier + (tools if len(last_turn) == 1 else ()) + last_turn
    return (tools + system if layout.tools == "first" else system + tools) + earlier + last_turn


def shared_bytes(old: Sequence[Part], new: Sequence[Part]) -> int:
    """Return the size of the opening that two prompts share."""
    at = shared_length(old, new)
    kept = sum(part.size for part in old[:at])
    if at < min(len(old), len(new)) and old[at].role == new[at].role:
        before = old[at].printed
        shared = before[: shared_length(before, new[at].printed)]
        kept += old[at].size if shared == before and at == len(old) - 1 else len(shared.encode())
    return kept


def lost_share(old: Rendering, new: Rendering) -> float:
    """Return the share of a rendered prompt that the next does not begin with.

    The last whole block does not count, as it may hold the opening of a reply, which the history need not repeat.
    """
    blocks = shared_length(old.checksums, new.checksums) // CHECKSUM_DIGITS
    if blocks >= len(old.checksums) // CHECKSUM_DIGITS - 1:
        return 0
    return 1 - blocks * BLOCK_BYTES / old.size


def added_parts(old: Prompt, new: Prompt) -> list[Part]:
    """Return the latest reply and all after it, if they are new. No cache could have held them."""
    known = set(old.history)
    fresh = list(takewhile(lambda part: part not in known, reversed(new.history)))
    return list(dropwhile(lambda part: part.role != "assistant", reversed(fresh)))


def adds_system_message(old: Prompt, new: Prompt) -> bool:
    was, now = ([part for part in prompt.history if part.role == "system"] for prompt in (old, new))
    return was != now


def ends_a_thinking_turn(old: Prompt, new: Prompt) -> bool:
    """Return whether the user speaks again after replies with thinking, which many templates then leave out."""
    for part in reversed(old.history):
        if part.role == "user":
            return False
        if part.thinking:
            return any(added.role == "user" for added in new.history[len(old.history) - 1 :])
    return False
