"""Why a request was slow, where no lost cache accounts for that."""

from collections.abc import Sequence
from statistics import median_low

from labutils.traffic.audit.server.reasons import Timeline
from labutils.traffic.audit.steps import Step
from labutils.traffic.audit.turns import SlowCause

NOTICED_S = 2
SLOWER_THAN_USUAL = 3


def explain_slow_turns(steps: Sequence[Step], timeline: Timeline) -> None:
    """Give a `slow_cause` to each of one model's requests that waited far longer than its usual follow-up."""
    waits = {step: seconds for step in steps if (seconds := _wait_s(step)) is not None}
    plain = [step for step in waits if step.follows and not (step.turn.is_finding or step.turn.failed)]
    usual_s = median_low(waits[step] for step in plain) if len(plain) > 1 else 0
    usual_tokens = median_low(step.turn.read_tokens for step in plain) if len(plain) > 1 else 0
    for step, seconds in waits.items():
        turn = step.turn
        if seconds < max(NOTICED_S, SLOWER_THAN_USUAL * usual_s):
            continue
        ahead = _running_for_most_of(step, seconds, timeline)
        if ahead and not turn.cancelled:
            turn.slow_cause, turn.slow_s, turn.queued_behind = "queued", seconds, ahead.turn.index
        elif turn.cancelled or not (turn.is_finding or turn.summary):
            turn.slow_cause, turn.slow_s = _own_cause(step, seconds, usual_s, usual_tokens), seconds


def _wait_s(step: Step) -> float | None:
    """Return the wait as the agent saw it. Unlike the server's own timers, that includes any time in a queue."""
    reply, waited_s = step.reply, step.turn.waited_s
    if reply and step.turn.cancelled:
        return reply.total_s
    if reply is None or waited_s is None:
        return None
    # A server that has timers may also hold back the first token, so only its total shows time that went elsewhere.
    writing_s = (reply.fields.get("eval_duration") or 0) / 1e9 or (reply.fields.get("timings.predicted_ms") or 0) / 1e3
    return max(waited_s, min(reply.wait_s, reply.total_s - writing_s)) if writing_s else waited_s


def _running_for_most_of(step: Step, seconds: float, timeline: Timeline) -> Step | None:
    """Return the earlier request that kept a local server busy for over half of this one's wait."""
    other = timeline.running_at_start.get(step)
    if other is None or other.reply is None or step.provider.hosted or other.sent_s is None or step.sent_s is None:
        return None
    busy_s = other.sent_s + other.reply.total_s - step.sent_s
    # If it ran on past this one's first token, the two had a slot each.
    return other if seconds / 2 < busy_s < seconds + 0.1 else None


def _own_cause(step: Step, seconds: float, usual_s: float, usual_tokens: int) -> SlowCause:
    turn = step.turn
    if turn.cancelled:
        return "cancelled"
    if step.reply and (step.reply.load_s or 0) > seconds / 2:
        return "model_load"
    if not step.follows:
        return "first_prompt" if turn.uncached_tokens > turn.prompt_tokens / 10 else "unknown"
    if not usual_tokens:
        return "new_text" if turn.checked_by and turn.read_tokens > turn.prompt_tokens / 10 else "unknown"
    # Tokens cost more deep in a prompt, so a longer read may take somewhat more than its share.
    at_the_usual_pace_s = usual_s * turn.read_tokens / usual_tokens
    return "new_text" if turn.read_tokens > 1.5 * usual_tokens and seconds < 2.5 * at_the_usual_pace_s else "unknown"
