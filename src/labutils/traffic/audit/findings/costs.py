"""Every token that was read again, put down to a cause, and what the recording comes to in all."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import msgspec

from labutils.traffic.audit.findings.advice import fix_for
from labutils.traffic.audit.turns import Turn

SUMMARIES = "summary requests"


class Charge(NamedTuple):
    """What one cause cost in one request."""

    turn: Turn
    cause: str
    detail: str | None
    lost_tokens: int
    tokens: int
    load_s: float = 0.0

    @property
    def fix(self) -> str:
        turn = self.turn
        fix = fix_for(self.cause, self.detail, turn.server, turn.agent)
        if _falls_back_to_a_marker(turn):
            return f"{fix} {fix_for('provider_rule', turn.server_detail, turn.server, turn.agent)}"
        return fix

    @property
    def seconds(self) -> float | None:
        """The part of the request's wait that went to these tokens, and to any loading of the model."""
        if self.turn.waited_s is None:
            return None
        if self.detail == "minimum":  # nothing could have saved it
            return 0.0
        reading_s = max(0.0, self.turn.waited_s - (self.turn.load_s or 0))
        return reading_s * min(1, self.tokens / max(1, self.turn.read_tokens)) + self.load_s


class CauseCost(msgspec.Struct):
    """One entry of --json's `causes`."""

    cause: str
    requests: int
    lost_tokens: int
    uncached_tokens: int
    extra_tokens: int  # read again or, in a summary request, read at all
    seconds: float | None  # of the whole requests; None unless every one was timed
    avoidable_s: float | None  # over those that were timed
    fix: str


class Totals(msgspec.Struct):
    """--json's `summary`."""

    verdict: Literal["truncated", "lost", "unchecked", "all_clear"]
    waited_s: float | None
    avoidable_s: float | None
    timed_requests: int
    extra_tokens: int
    unexplained_tokens: int
    rounding_tokens: int
    follow_ups: int
    checked_follow_ups: int


def _falls_back_to_a_marker(turn: Turn) -> bool:
    """Return whether a break also cost the text before it, back to a marker. Without the break, none was lost."""
    return turn.cause is not None and turn.server_detail == "marker_place"


def charges_of(turn: Turn) -> Iterator[Charge]:
    if turn.failed and not turn.is_finding:
        return
    if turn.summary and not turn.truncated:
        yield Charge(turn, SUMMARIES, None, 0, turn.read_tokens)
        return
    if turn.cause and _falls_back_to_a_marker(turn):
        before_it = turn.server_lost_tokens
        yield Charge(turn, turn.cause, turn.detail, turn.lost_tokens + before_it, turn.change_tokens + before_it)
        return
    blames_an_option = turn.server_cause in ("reloaded", "provider_rule") and bool(turn.options_changed)
    is_only_the_option = turn.cause == "request_option"
    if cause := turn.cause or turn.head_cause:
        load_s = (turn.load_s or 0) if is_only_the_option or cause == "model" else 0
        yield Charge(turn, cause, turn.detail, turn.lost_tokens or turn.change_tokens, turn.change_tokens, load_s)
    if turn.server_cause and not is_only_the_option:
        cause = "request_option" if blames_an_option else turn.server_cause
        lost = turn.server_lost_tokens
        yield Charge(turn, cause, turn.server_detail, lost, lost, turn.load_s or 0)


def costs_by_cause(turns: Sequence[Turn]) -> list[CauseCost]:
    """Return what each cause cost. Truncation comes first, and then the costliest: in seconds, or else in tokens."""
    by_cause = defaultdict(list)
    for turn in turns:
        for charge in charges_of(turn):
            by_cause[charge.cause].append(charge)
    costs = [_cost(cause, charges) for cause, charges in by_cause.items()]
    timed = all(charge.seconds is not None for charges in by_cause.values() for charge in charges)
    return sorted(
        costs, key=lambda cost: (cost.cause != "truncated", -((cost.avoidable_s or 0) if timed else cost.extra_tokens))
    )


def _cost(cause: str, charges: list[Charge]) -> CauseCost:
    whole_s = [charge.turn.seconds for charge in charges if charge.turn.seconds is not None]
    avoidable_s = [seconds for charge in charges if (seconds := charge.seconds) is not None]
    fixes: dict[str, int] = defaultdict(int)
    for charge in charges:
        fixes[charge.fix] += charge.tokens
    return CauseCost(
        cause=cause,
        requests=len(charges),
        lost_tokens=sum(charge.lost_tokens for charge in charges),
        uncached_tokens=sum(charge.turn.read_tokens for charge in charges),
        extra_tokens=sum(charge.tokens for charge in charges),
        seconds=sum(whole_s) if len(whole_s) == len(charges) else None,
        avoidable_s=sum(avoidable_s) if avoidable_s else None,
        fix=" ".join(sorted(fixes, key=lambda fix: -fixes[fix])[:2]),
    )


def follow_ups_to_check(turns: Sequence[Turn]) -> list[Turn]:
    """Return the follow-ups that must all be seen to hit, for an all-clear."""
    # A retry of a request that failed may have had nothing to reuse.
    failed = {turn.index for turn in turns if turn.failed}
    # One that the agent gave up on after a long wait may well have been a miss.
    sent = [turn for turn in turns if not turn.failed or turn.checked_by or turn.slow_cause == "cancelled"]
    return [
        turn
        for turn in sent
        if turn.predecessor is not None
        and (turn.checked_by or turn.cause or turn.predecessor not in failed or turn.cached_reported is None)
    ]


def unchecked_starts(turns: Sequence[Turn]) -> list[Turn]:
    return [turn for turn in turns if turn.shares_head and not turn.checked_by]


def totals_of(turns: Sequence[Turn], costs: Sequence[CauseCost], damaged: bool = False) -> Totals:
    waits = [turn.waited_s for turn in turns if turn.waited_s is not None]
    follow_ups = follow_ups_to_check(turns)
    checked = sum(turn.checked_by is not None for turn in follow_ups)
    is_all_checked = checked == len(follow_ups) and not (unchecked_starts(turns) or damaged)
    verdict: Literal["truncated", "lost", "unchecked", "all_clear"] = "unchecked"
    if any(turn.truncated for turn in turns):
        verdict = "truncated"
    elif any(turn.is_finding for turn in turns):
        verdict = "lost"
    elif is_all_checked and any(turn.checked_by for turn in turns):
        verdict = "all_clear"
    return Totals(
        verdict=verdict,
        waited_s=sum(waits) if waits else None,
        avoidable_s=sum(cost.avoidable_s or 0 for cost in costs) if waits else None,
        timed_requests=len(waits),
        extra_tokens=sum(cost.extra_tokens for cost in costs),
        unexplained_tokens=sum(cost.extra_tokens for cost in costs if cost.cause == "unknown"),
        rounding_tokens=sum(turn.rounding_tokens for turn in turns),
        follow_ups=len(follow_ups),
        checked_follow_ups=checked,
    )
