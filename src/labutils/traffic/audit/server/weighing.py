"""Weighs what the prompts allow against what the server did. Its counts and times outrank our prediction."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import msgspec

from labutils.runs.server_facts import count_is_null
from labutils.traffic.audit import causes, layouts
from labutils.traffic.audit.heads import MissedHead, missed_head
from labutils.traffic.audit.history_causes import picture_count
from labutils.traffic.audit.server import truncation
from labutils.traffic.audit.server.reasons import SLOW_LOAD_S, Reasons, Timeline, changed_options, seconds_since
from labutils.traffic.audit.server.sizes import BLOCK_TOKENS, Reusable, block_of, picture_tokens, set_sizes
from labutils.traffic.audit.server.slow_turns import explain_slow_turns
from labutils.traffic.audit.server.timing import Clock
from labutils.traffic.audit.steps import Step
from labutils.traffic.audit.turns import BYTES_PER_TOKEN

LARGEST_BLOCK = 1_100  # tokens; rounding down to a larger one is a loss worth telling of
MOST_AT_ONCE = 32  # requests that are under way together
QUICKEST_LOAD_S = 0.05
SHORTEST_HEAD = 1_000  # tokens that a new conversation must share with an earlier one for a miss to count


def weigh(steps: Sequence[Step]) -> None:
    """Give each step of one recording its turn."""
    by_model = defaultdict(list)
    # The recorder asks about its server only when that is idle, so the first few requests may lack the answer.
    known = {step.shown.model: step for step in reversed(steps) if step.server}
    for step in steps:
        if step.provider.kind == "unknown" and step.shown.model in known:
            step.provider = known[step.shown.model].provider
        _begin_turn(step)
        by_model[step.provider.kind, step.shown.model].append(step)
    reusable, timeline = set_sizes(steps), Timeline(steps)
    for own in by_model.values():
        _read_missing_counts(own)
        if 0 < (block := block_of(own)) <= LARGEST_BLOCK:
            for step in own:
                if step.turn.cached_reported:
                    reusable[step].least -= block - BLOCK_TOKENS
        clock = Clock(own, reusable)
        _doubt_constant_zeros(own, clock, reusable)
        for step in own:
            if step.turn.truncated:
                _weigh_cut(step)
            elif _may_lose_its_head_to_its_tools(step):
                _weigh_other_tools(step, clock)
            elif step.basis and step.was_read:
                _weigh(step, reusable[step], clock, timeline)
            else:
                step.turn.change_tokens = step.turn.reread_tokens
        reasons = Reasons(own, timeline, clock)
        for step in own:
            turn = step.turn
            if turn.server_lost and not turn.server_cause:
                reason = reasons.of(step)
                turn.server_cause, turn.server_detail, turn.evicted_by = reason.cause, reason.detail, reason.requests
            if not (clock.loaded(step) or turn.server_cause in ("reloaded", "expired")):
                turn.load_s = None
        explain_slow_turns(own, timeline)


def _begin_turn(step: Step) -> None:
    turn = step.turn = msgspec.structs.replace(step.facts)
    turn.summary, turn.server = step.request.summarises_a_conversation, step.provider.kind
    if step.reply:
        turn.cached_reported, turn.load_s = step.reply.cached_tokens, step.reply.load_s
    if step.basis is None:
        return
    turn.compared_with, turn.idle_s = step.basis.facts.index, seconds_since(step, step.basis)
    if step.follows:
        old, new = step.basis.shown, step.shown
        turn.predecessor, turn.outcome = turn.compared_with, "append"
        turn.tools_changed, turn.effort_changed = old.tools != new.tools, old.effort != new.effort
        _set_change(step, step.change)


def _set_change(step: Step, change: causes.Change | None) -> None:
    turn = step.turn
    if change:
        turn.outcome, turn.cause, turn.detail = "break", change.cause, change.detail
        turn.where, turn.before, turn.after = change.where, change.before, change.after
    else:
        turn.outcome = "append"
        turn.cause = turn.detail = turn.where = turn.before = turn.after = None


def _read_missing_counts(steps: Sequence[Step]) -> None:
    """A server that reports its hits, and otherwise nothing, means a miss by that."""
    counts = {step.turn.cached_reported for step in steps}
    if not any(counts):
        return
    for step in steps:
        if step.reply and step.reply.prompt_tokens and step.turn.cached_reported is None:
            step.turn.cached_reported = 0 if count_is_null(step.reply) or 0 not in counts else None


def _doubt_constant_zeros(steps: Sequence[Step], clock: Clock, reusable: dict[Step, Reusable]) -> None:
    """Some servers report 0 whatever happened, as Ollama 0.24 does through Responses. Their times give that away."""
    if any(step.turn.cached_reported for step in steps) or steps[0].provider.hosted:
        return
    zeros = [step for step in steps if step.turn.cached_reported == 0]
    hits = [step for step in zeros if reusable[step].least > SHORTEST_HEAD and clock.judge(step) == "hit"]
    times_show_hits = len(hits) > len(zeros) / 5 and any(map(clock.is_far_quicker_than_cold, hits))
    if times_show_hits or any(step.server and step.server.reports_only_zeros for step in zeros):
        for step in zeros:
            step.turn.cached_reported = None


def _weigh_cut(step: Step) -> None:
    turn = step.turn
    turn.server_cause = "truncated"
    if turn.cached_reported is None and step.follows:
        turn.cached_inferred = truncation.left_in_the_cache(step)
    turn.checked_by = "count"
    turn.change_tokens = min(turn.reread_tokens, turn.read_tokens)
    turn.server_lost_tokens = max(0, turn.read_tokens - turn.uncached_tokens) if step.follows else 0
    if turn.server_lost_tokens:
        turn.server_lost = "inferred" if turn.cached_reported is None else "reported"


def _weigh(step: Step, reusable: Reusable, clock: Clock, timeline: Timeline) -> None:
    turn = step.turn
    missed = _find_miss(step, reusable, clock)
    options = changed_options(step, timeline) if reusable.least > 0 and (step.follows or missed) else []
    if options and _lost_to_options(step, missed):
        _blame_options(step, options, timeline)
    elif missed:
        turn.server_lost = "reported" if turn.checked_by == "count" else "inferred"
    if turn.server_lost:
        turn.server_lost_tokens = max(0, turn.cached_expected - turn.cached_tokens)
    if turn.cause and turn.cause != "request_option" and _ignored_the_change(step, reusable, clock):
        turn.checked_by = turn.checked_by or "time"
        turn.cached_expected, turn.lost_tokens = turn.cached_expected + turn.reread_tokens, 0
        turn.uncached_tokens = turn.prompt_tokens - turn.cached_expected
        _set_change(step, None)
    had = turn.cached_expected + turn.reread_tokens
    rest = max(0, had - turn.cached_tokens - turn.server_lost_tokens)
    if turn.cause:
        turn.change_tokens = min(rest, max(0, turn.read_tokens - turn.server_lost_tokens - _added_tokens(step)))
    elif step.follows:
        turn.rounding_tokens = rest
    else:
        _weigh_head(step, step.head)


def _added_tokens(step: Step) -> int:
    """Return the tokens that a break which shortened the prompt would have had to read in any case."""
    assert step.basis is not None
    if step.turn.cause in ("moved_text", "reminder_removed"):  # the newest message holds old text
        return 0
    added = layouts.added_parts(step.basis.shown, step.shown)
    size = sum(part.size for part in added)
    if step.turn.cause == "picture_removed" and (each := picture_tokens(step)):
        return round(size / BYTES_PER_TOKEN + each * picture_count(added))
    is_shortened = step.size - size < step.basis.size - BLOCK_TOKENS * BYTES_PER_TOKEN
    return round(size * step.turn.prompt_tokens / step.size) if is_shortened else 0


def _find_miss(step: Step, reusable: Reusable, clock: Clock) -> bool:
    """Return whether the server reused clearly less than it could have, and note by what that was checked."""
    turn = step.turn
    turn.shares_head = reusable.least >= SHORTEST_HEAD and _could_find_its_head(step)
    if not (step.follows or turn.shares_head):
        return False
    if turn.cached_reported is not None:
        # With less than a block to reuse, a count of 0 is no loss. It is no sign of a working cache either.
        is_telling = turn.cause or reusable.least > 0 or turn.cached_reported > turn.cached_expected / 2
        turn.checked_by = "count" if is_telling else None
        return turn.cached_reported < (reusable.least if step.follows else reusable.least / 2)
    if reusable.least <= 0:
        return False
    verdict = clock.judge(step)
    if verdict != "miss" and _may_have_moved_a_message(step) and clock.stands_out(step):
        turn.checked_by = "time"
        turn.cached_inferred = round(sum(part.size for part in step.shown.system) * turn.prompt_tokens / step.size)
        return True
    turn.checked_by = "time" if verdict else None
    if verdict == "miss":
        turn.cached_inferred = clock.cached_in_a_miss(step)
    return verdict == "miss"


def _may_have_moved_a_message(step: Step) -> bool:
    if step.knows_layout or step.provider.hosted or not (step.follows and step.basis):
        return False
    return layouts.adds_system_message(step.basis.shown, step.shown)


def _lost_to_options(step: Step, missed: bool) -> bool:
    """Return whether a changed option cost the whole cache. It is taken to, unless the server shows otherwise."""
    turn = step.turn
    if turn.checked_by == "count":
        return missed and turn.cached_tokens < turn.cached_expected / 2
    if turn.load_s is not None and (turn.load_s >= SLOW_LOAD_S or turn.load_s < QUICKEST_LOAD_S):
        turn.checked_by = "time" if turn.load_s >= SLOW_LOAD_S else turn.checked_by
        return turn.load_s >= SLOW_LOAD_S
    return missed or turn.checked_by is None


def _blame_options(step: Step, options: list[str], timeline: Timeline) -> None:
    assert step.basis is not None
    turn, old, new = step.turn, step.basis.shown.options, step.shown.options
    turn.server_cause = "reloaded" if step.provider.kind == "ollama" else "provider_rule"
    turn.options_changed, turn.server_detail = tuple(options), ", ".join(options)
    if turn.cached_reported is None:
        turn.cached_inferred = 0
    own = [name for name in options if old.get(name) != new.get(name)]
    if not own:
        others = [other for other in timeline.between(step) if other.shown.model == step.shown.model]
        turn.evicted_by = tuple(sorted(other.turn.index for other in others if other.shown.options != new))
    if own and step.follows and not turn.cause:
        before, after = causes.excerpts(old.get(own[0], "not set"), new.get(own[0], "not set"))
        _set_change(step, causes.Change("request_option", own[0], before, after, turn.server_detail))
        turn.lost_tokens, turn.cached_expected, turn.uncached_tokens = turn.cached_expected, 0, turn.prompt_tokens
    else:
        turn.server_lost = "reported" if turn.checked_by == "count" else "inferred"


def _ignored_the_change(step: Step, reusable: Reusable, clock: Clock) -> bool:
    """Return whether the server reused what the change should have cost, as when it leaves that text out."""
    turn = step.turn
    if turn.cached_reported is None:
        return not turn.server_lost and clock.ignored_the_change(step)
    had = turn.cached_expected + turn.reread_tokens
    return turn.cached_reported > reusable.most and had - turn.cached_reported <= min(
        BLOCK_TOKENS, turn.lost_tokens / 5
    )


def _may_lose_its_head_to_its_tools(step: Step) -> bool:
    """Return whether a start shares a long system prompt but not its tools, which many servers put first."""
    if step.basis is None or step.knows_layout or step.basis.shown.tools == step.shown.tools:
        return False
    return step.turn.cached_expected >= SHORTEST_HEAD and _could_find_its_head(step)


def _weigh_other_tools(step: Step, clock: Clock) -> None:
    assert step.basis is not None
    turn, head = step.turn, step.head
    turn.shares_head = True
    if turn.cached_reported is None:
        turn.checked_by = "time" if clock.judge(step) == "hit" else None
    elif turn.cached_reported >= turn.cached_expected / 2:
        turn.checked_by = "count"
    elif with_tools_first := missed_head(step.basis.shown, step.shown, tools_first=True):
        head = replace(with_tools_first, of=step.basis.request)
        turn.checked_by, turn.cached_expected = "count", turn.cached_reported
        turn.uncached_tokens = turn.prompt_tokens - turn.cached_expected
    _weigh_head(step, head)


def _could_find_its_head(step: Step) -> bool:
    """Return whether this is a start, sent after the server had read an earlier request with the same head."""
    if step.follows or step.turn.summary or not step.was_read:
        return False
    earlier = step.basis
    for _ in range(MOST_AT_ONCE):
        if earlier is None:
            break
        if step.sent_s is None or earlier.sent_s is None or earlier.reply is None:
            return True
        if earlier.sent_s + earlier.reply.wait_s <= step.sent_s:
            return True
        earlier = earlier.basis if earlier.kept >= 0.9 * step.kept else None
    return False


def _weigh_head(step: Step, head: MissedHead | None) -> None:
    turn = step.turn
    if head is None or head.of is None:
        return
    could_reuse = min(turn.prompt_tokens, turn.cached_expected + round(head.size * turn.prompt_tokens / step.size))
    missed = could_reuse - max(turn.cached_tokens, turn.cached_expected)
    found = causes.first_difference(layouts.visible(head.of.prompt, step.layout, step.provider.ignores), step.shown)
    if found and missed > max(BLOCK_TOKENS, (could_reuse - turn.cached_expected) / 2):
        turn.head_cause, turn.detail, turn.change_tokens = head.cause, head.detail, missed
        turn.where, turn.before, turn.after = found
        turn.compared_with = head.of.index
