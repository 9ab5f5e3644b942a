"""Did the server cut a prompt? It does not say so, and only its count of tokens gives it away."""

import re
from functools import lru_cache

from labutils.traffic.audit import layouts
from labutils.traffic.audit.history_causes import picture_count
from labutils.traffic.audit.steps import Step
from labutils.traffic.audit.turns import BYTES_PER_TOKEN
from labutils.traffic.record.request_formats import Part

SMALLEST_CONTEXT = 2_048
_REPEATS = re.compile(r"(.)\1{2,}", re.DOTALL)
# After these, a prompt has about the same text as before, and so its count must go on growing.
_SAME_TEXT = ("date", "volatile_value", "key_order", "reminder_removed", "template")


def is_cut(step: Step, estimate: float, earlier: Step | None, largest: int) -> bool:
    """Return whether the server read less than it was sent.

    `earlier` is the conversation's latest request that was read whole, and `estimate` the tokens that this one has
    at that rate. `largest` is the highest count that this model gave.
    """
    if _has_too_few_tokens(step):
        return True
    context = _context(step)
    if context and step.count > context:  # the server has since been given a larger one
        context = None
    if _stops_at_the_context(step, estimate, context, largest, is_rough=earlier is None):
        return True
    basis = step.basis
    if not (basis and step.follows):
        return False
    if context and earlier and context < estimate / 1.25 and not picture_count(earlier.shown.history):
        return True  # whatever else changed, so much text does not fit
    if basis.turn.truncated and step.size >= basis.size and _context(basis) == _context(step):
        return _is_still_cut(step, basis, estimate)
    if earlier is not basis or (step.change and step.change.cause not in _SAME_TEXT):
        return False
    return _has_stopped_growing(step, basis, context, largest)


def left_in_the_cache(step: Step) -> int:
    """Return roughly the tokens of a truncated follow-up that the server could still reuse."""
    assert step.basis is not None
    basis = step.basis
    if fills_a_context(step):  # it was cut through a message, which keeps only the end
        return 0
    grown, due = step.count - basis.count, step.turn.prompt_tokens - basis.turn.prompt_tokens
    if basis.turn.truncated and not step.change and grown >= 0.8 * due > 0:  # no further message was dropped
        return basis.count
    head = min(step.kept, sum(part.size for part in step.shown.system + step.shown.tools))
    return min(step.count, round(head * step.turn.prompt_tokens / step.size))


def comparable_sizes(old: Step, new: Step) -> tuple[int, int]:
    """Return the bytes of two prompts, as the server rendered them if it rendered both."""
    if old.rendering and new.rendering:
        return old.rendering.size, new.rendering.size
    return old.size, new.size


def fills_a_context(step: Step) -> bool:
    """Return whether the count is one that Ollama leaves when it cuts through a message: all or half of a context."""
    count = step.count
    return any(_is_a_context(step, tokens) for tokens in (count, count + 1, 2 * count - 4, 2 * count - 6))


def nearly_fills_a_context(step: Step) -> bool:
    """Return whether Ollama may have dropped a message so short that the count does not show it."""
    context = _context(step) or max(SMALLEST_CONTEXT, 2 ** step.count.bit_length())
    return step.provider.kind == "ollama" and 0.93 * context < step.count <= context


def _is_a_context(step: Step, tokens: int) -> bool:
    known = _context(step)
    return tokens == known if known else tokens >= SMALLEST_CONTEXT and tokens.bit_count() == 1


def _context(step: Step) -> int | None:
    asked = step.shown.options.get("num_ctx", "")
    return int(asked) if asked.isdecimal() else (step.server.context if step.server else None)


def _has_too_few_tokens(step: Step) -> bool:
    """Return whether the count is under half of what so much text usually has."""

    def fewest_tokens(size: int) -> float:
        return size / BYTES_PER_TOKEN / 2 - 64

    size = step.rendering.size if step.rendering else step.size
    if step.count >= fewest_tokens(size):  # far quicker than what follows
        return False
    thinking = 0 if step.knows_layout else sum(len(part.thinking) for part in step.shown.parts)
    return step.count < fewest_tokens(size - thinking - sum(map(_padding, step.shown.parts)))


def _stops_at_the_context(step: Step, estimate: float, context: int | None, largest: int, is_rough: bool) -> bool:
    if step.provider.hosted or not fills_a_context(step):
        return False
    if context:
        is_the_limit = step.count >= context - 1
    else:
        is_the_limit = step.provider.kind == "ollama" and step.count == largest and step.count.bit_count() == 1
    # A count of half the context is left only of a prompt that was longer than all of it.
    is_half = _is_a_context(step, 2 * step.count - 4) or _is_a_context(step, 2 * step.count - 6)
    return is_the_limit or (
        estimate > (1.6 if is_half and is_rough else 1.1) * step.count and largest <= 2 * step.count
    )


def _is_still_cut(step: Step, basis: Step, estimate: float) -> bool:
    cut_before = basis.turn.prompt_tokens - basis.count
    return step.count < estimate - cut_before / 2 or step.count <= basis.count


def _has_stopped_growing(step: Step, basis: Step, context: int | None, largest: int) -> bool:
    """Return whether the count grew far less than the prompt. Ollama drops the oldest messages until the rest fits."""
    size_before, size = comparable_sizes(basis, step)
    per_byte = min(basis.count / size_before, 1 / BYTES_PER_TOKEN)
    grown = step.count - basis.count
    if grown >= 0.7 * (size - size_before) * per_byte > 0:
        return False
    added = step.shown.history[len(basis.shown.history) :]
    due = (size - size_before - _may_be_dropped(step, basis) - sum(map(_padding, added))) * per_byte
    if step.change:
        due -= 24 + (basis.size - step.kept) * per_byte / 50
    if due < 0:
        return grown < 2 * due - 4
    limit = context or max(SMALLEST_CONTEXT, 2 ** (largest - 1).bit_length())
    passes_the_limit = basis.count + due > limit and not step.provider.hosted
    return grown < (0.7 if passes_the_limit else 0.25) * due - 4


@lru_cache(maxsize=2**14)  # every later request holds the part again
def _padding(part: Part) -> int:
    """Return the bytes in runs of one character, such as a table's spaces and lines, which take next to no tokens."""
    return sum(len(run[0].encode()) - 2 for run in _REPEATS.finditer(part.printed))


def _may_be_dropped(step: Step, basis: Step) -> int:
    """Return the bytes by which an unknown template could have made the prompt shorter than the request."""
    if step.server and step.server.layout:
        return 0
    old, new = basis.shown, step.shown
    added = new.history[len(old.history) :]
    dropped = sum(part.size if part.role == "system" else len(part.thinking.encode()) for part in added)
    if layouts.ends_a_thinking_turn(old, new):
        dropped += sum(len(part.thinking.encode()) for part in old.history)
    if old.history[-1].role == "user" and new.history[-1].role == "tool":
        dropped += sum(tool.size for tool in new.tools)
    return dropped
