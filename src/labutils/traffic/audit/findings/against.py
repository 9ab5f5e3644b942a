"""What a fix saved: one recording from before it against one from after it."""

from collections.abc import Sequence

import msgspec

from labutils.stats import format_quantity, format_seconds
from labutils.traffic.audit.auditor import Audit
from labutils.traffic.audit.findings.costs import CauseCost, costs_by_cause, totals_of
from labutils.traffic.audit.findings.explanations import Rows, aligned_lines, counted
from labutils.traffic.audit.prompt_patterns import same_agent
from labutils.traffic.audit.steps import Step
from labutils.traffic.audit.turns import Turn

UNEQUAL_WORK = 1.25


class Side(msgspec.Struct):
    """One recording without its first request, which is cold or warm by what the server did before it."""

    verdict: str
    requests: int
    main_requests: int  # those of the agent itself, without titles, summaries and sub-agents
    new_tokens: int  # that the main requests added
    read_tokens: int
    waited_s: float | None  # None unless every request that got an answer was timed
    main_waited_s: float | None
    causes: list[CauseCost]


class Gain(msgspec.Struct):
    """--json's `against`."""

    before: Side
    after: Side
    saved_s: float | None
    speedup: float | None  # of the main requests, for each of them
    same_work: bool


def _side(found: Audit) -> Side:
    steps = [step for steps in found.steps for step in steps if not step.turn.failed]
    own = main_steps(steps)
    main, firsts = [step.turn for step in own[1:]], steps[:1] + own[:1]
    turns = [step.turn for step in steps if step not in firsts]
    costs = costs_by_cause(found.turns)
    return Side(
        verdict=totals_of(found.turns, costs, found.damaged).verdict,
        requests=len(turns),
        main_requests=len(main),
        new_tokens=sum(max(0, turn.uncached_tokens - turn.change_tokens) for turn in main),
        read_tokens=sum(turn.read_tokens for turn in turns),
        waited_s=_waited(turns),
        main_waited_s=_waited(main),
        causes=costs,
    )


def main_steps(steps: Sequence[Step]) -> list[Step]:
    """Return the requests of the agent itself, which is taken to be whoever has the most tools, or else most text."""
    own = [step for step in steps if not (step.request.is_aside or step.turn.summary)] or steps
    longest = max(own, key=lambda step: (len(step.shown.tools), step.size), default=None)
    return [step for step in own if longest and same_agent(longest.shown, step.shown)]


def _waited(turns: Sequence[Turn]) -> float | None:
    waits = [turn.waited_s for turn in turns if turn.waited_s is not None]
    return sum(waits) if waits and len(waits) == len(turns) else None


def gain_between(earlier: Audit, later: Audit) -> Gain:
    before, after = _side(earlier), _side(later)
    sizes = sorted(side.new_tokens + 500 * side.main_requests for side in (before, after))
    gain = Gain(before, after, None, None, sizes[1] <= UNEQUAL_WORK * sizes[0])
    if before.waited_s is not None and after.waited_s is not None and gain.same_work:
        gain.saved_s = before.waited_s - after.waited_s
    if before.main_waited_s and after.main_waited_s:
        gain.speedup = (before.main_waited_s / before.main_requests) / (after.main_waited_s / after.main_requests)
    return gain


def gain_lines(gain: Gain) -> list[str]:
    return [*gain_sentences(gain), "", *aligned_lines(cause_rows(gain))]


def gain_sentences(gain: Gain) -> list[str]:
    before, after, lines = gain.before, gain.after, []
    if after.verdict == "truncated":
        lines.append("THE SERVER TRUNCATED prompts after the fix, so its times are not those of the whole work.")
    if not (before.main_requests and after.main_requests):
        return [*lines, "Nothing can be compared: each recording needs a second request of the agent."]
    if not gain.same_work:
        lines.append(
            f"The recordings do not hold the same work: {counted(before.main_requests, 'request')} of the agent with "
            f"{before.new_tokens:,} new tokens, against {after.main_requests:,} with {after.new_tokens:,}. "
            "No saving is given. Record the same steps twice."
        )
    elif gain.saved_s is None or before.waited_s is None or after.waited_s is None:
        lines.append("Not measured: the seconds saved, since some requests have no time. --replay measures them.")
    else:
        effect = (
            f"saved {format_seconds(gain.saved_s)}" if gain.saved_s > 0 else f"added {format_seconds(-gain.saved_s)}"
        )
        lines.append(
            f"The fix {effect} of waiting: {format_seconds(before.waited_s)} before, and "
            f"{format_seconds(after.waited_s)} after."
        )
    if gain.same_work and gain.speedup and before.main_waited_s and after.main_waited_s:
        was, now = before.main_waited_s / before.main_requests, after.main_waited_s / after.main_requests
        lines.append(
            f"The agent's own requests took {format_seconds(was)} each before, and {format_seconds(now)} after "
            f"({format_quantity(gain.speedup, '×')} as fast)."
        )
    extra = [sum(cost.extra_tokens for cost in side.causes) for side in (before, after)]
    if gain.saved_s and gain.saved_s > 0 and extra[1] >= 0.9 * extra[0]:
        lines.append("No fewer tokens were read again, so this saving is not the cache's. It may be noise.")
    if after.verdict == "unchecked":
        lines.append("Not checked: whether the server kept its cache in every request after the fix.")
    return [*lines, "The times leave out each recording's first request, and each was measured once."]


def cause_rows(gain: Gain) -> Rows:
    tokens = [{cost.cause: cost.extra_tokens for cost in side.causes} for side in (gain.before, gain.after)]
    rows = [[cause, *(f"{side.get(cause, 0):,}" for side in tokens)] for cause in tokens[0] | tokens[1]]
    return [["extra tokens", "before", "after"], *rows, ["in all", *(f"{sum(side.values()):,}" for side in tokens)]]
