"""How many tokens each prompt has, and how many of them the server could have reused."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from labutils.traffic.audit.history_causes import picture_count
from labutils.traffic.audit.server import truncation
from labutils.traffic.audit.steps import Step
from labutils.traffic.audit.turns import BYTES_PER_TOKEN

BLOCK_TOKENS = 160  # servers round down to blocks of up to 128 tokens, and read a reply's opening again
UNEVENNESS = 0.35  # how far a stretch of text may be from the tokens that its bytes suggest
MOST_ANCESTORS = 300


@dataclass(slots=True)
class Reusable:
    """The tokens of a prompt that an earlier request left in the cache."""

    least: float  # a server that reuses fewer has lost some
    most: float


def set_sizes(steps: Sequence[Step]) -> dict[Step, Reusable]:
    largest: dict[tuple[str, str | None], int] = {}
    for step in steps:
        largest[_runner(step)] = max(largest.get(_runner(step), 0), step.count)
    whole: dict[Step, Step] = {}  # for each step, the latest of its conversation whose count is that of all its text
    reusable = {}
    for step in steps:
        earlier = whole.get(step.basis) if step.basis and step.follows else None
        _set_tokens(step, earlier, largest[_runner(step)])
        if known := step if step.turn.sized_by == "scaled" else earlier:
            whole[step] = known
        if step.predicted_share is not None:
            step.turn.cached_predicted = round(step.predicted_share * step.turn.prompt_tokens)
        reusable[step] = _set_expected(step)
    return reusable


def block_of(steps: Sequence[Step]) -> int:
    """Return the size of the blocks that all of these cached counts are multiples of, or 0 if they show none."""
    counts = {step.turn.cached_reported or 0 for step in steps}
    counts = {count for count in counts if count > BLOCK_TOKENS}
    block = max(math.gcd(*(count + held_back for count in counts)) for held_back in (0, 1, 4))
    return block if block > BLOCK_TOKENS and len(counts) > 1 else 0


def picture_tokens(step: Step) -> float | None:
    """Return the tokens of one picture, going by the latest request of the conversation that plainly added some."""
    for _ in range(MOST_ANCESTORS):
        basis = step.basis if step.follows else None
        if step.count and not step.change and (basis is None or basis.count):
            pictures = picture_count(step.shown.history[len(basis.shown.history) if basis else 0 :])
            of_text = (step.size - (basis.size if basis else 0)) / BYTES_PER_TOKEN
            of_pictures = step.count - (basis.count if basis else 0) - of_text
            if pictures and of_pictures > UNEVENNESS * of_text:
                return of_pictures / pictures
        if basis is None:
            break
        step = basis
    return None


def _runner(step: Step) -> tuple[str, str | None]:
    return step.shown.model, step.shown.options.get("num_ctx")


def _set_tokens(step: Step, earlier: Step | None, largest: int) -> None:
    turn, count = step.turn, step.count
    if earlier:
        size_then, size_now = truncation.comparable_sizes(earlier, step)
        estimate = step.rendered_tokens or earlier.turn.prompt_tokens * size_now / size_then
    else:
        estimate = step.rendered_tokens or step.size / BYTES_PER_TOKEN
    is_whole = bool(count) and not _counts_only_the_new(step, count, estimate)
    if is_whole and step.provider.may_truncate and truncation.is_cut(step, estimate, earlier, largest):
        turn.truncated, turn.truncated_to, is_whole = True, count, False
        estimate = max(estimate, count + 1)
    if is_whole:
        turn.prompt_tokens, turn.sized_by = count, "counted" if count == step.rendered_tokens else "scaled"
    else:
        turn.prompt_tokens = max(1, round(estimate))
        turn.sized_by = "counted" if step.rendered_tokens else "estimated"


def _counts_only_the_new(step: Step, count: int, estimate: float) -> bool:
    """Return whether the count leaves out the cached part, as that of Ollama 0.30.0 does."""
    if step.reply is None or step.reply.cached_tokens is not None or step.kept < step.size / 4:
        return False
    if step.server and step.server.version not in (None, "0.30.0"):
        return False
    new = estimate * (1 - step.kept / step.size)
    return count < 0.75 * estimate and abs(count - new) < max(48, new / 2) and not truncation.fills_a_context(step)


def _set_expected(step: Step) -> Reusable:
    turn, basis = step.turn, step.basis
    turn.uncached_tokens = turn.prompt_tokens
    if basis is None:
        return Reusable(0, 0)
    by_own_rate = turn.prompt_tokens / step.size
    comparable = basis.turn.sized_by == turn.sized_by and basis.shown.model == step.shown.model
    previous = basis.turn.prompt_tokens if comparable else basis.size * by_own_rate
    if comparable and turn.sized_by == "scaled" and step.kept < basis.size and not step.rendered:
        expected, margin = _between_counts(basis, step.kept)
    else:
        expected = previous * min(1, step.kept / basis.size)
        is_exact = comparable and (turn.sized_by == "counted" or (turn.sized_by == "scaled" and not step.change))
        margin = 0 if is_exact else UNEVENNESS * expected
    turn.cached_expected = min(turn.prompt_tokens, round(expected))
    turn.uncached_tokens = turn.prompt_tokens - turn.cached_expected
    turn.lost_tokens = max(1, round(previous) - turn.cached_expected) if turn.cause else 0
    least = turn.cached_expected - margin
    if turn.cause and picture_count(basis.shown.history):  # a picture has many tokens and no bytes
        least = min(least, (1 - UNEVENNESS) * step.kept * min(by_own_rate, 1 / BYTES_PER_TOKEN))
    if not step.knows_layout and basis.shown.tools != step.shown.tools:  # many templates put them first
        least = 0
    if basis.turn.failed or basis.turn.truncated:
        least = min(least, _last_read(basis))
    return Reusable(least - BLOCK_TOKENS, turn.cached_expected + margin + BLOCK_TOKENS)


def _between_counts(basis: Step, kept: float) -> tuple[float, float]:
    """Return the tokens in the first `kept` bytes of a prompt, and by how much that may be off.

    Each earlier request that the prompt begins with has a count, which is exact for its place in the prompt.
    """
    low_bytes, low_tokens, high = 0, 0, basis
    step, common = basis, float(basis.size)
    for _ in range(MOST_ANCESTORS):
        if not (step.follows and step.basis):
            break
        step, common = step.basis, min(common, step.kept)
        if step.size <= common and step.turn.sized_by == "scaled":
            if step.size <= kept:
                low_bytes, low_tokens = step.size, step.turn.prompt_tokens
                break
            high = step
    between = max(0, high.turn.prompt_tokens - low_tokens)
    share = (kept - low_bytes) / max(1, high.size - low_bytes)
    return low_tokens + share * between, UNEVENNESS * between * min(share, 2 * (1 - share))


def _last_read(step: Step) -> int:
    """Return the tokens that a failed request is sure to have left in the cache: those of the last good one."""
    while step.turn.failed and step.follows and step.change is None and step.basis:
        step = step.basis
    return 0 if step.turn.failed or step.turn.truncated else step.turn.prompt_tokens
