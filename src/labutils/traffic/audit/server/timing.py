"""What the times of one model's requests show about the cache, where the server gives no count."""

import math
from collections.abc import Sequence
from functools import cached_property
from statistics import median, median_low
from typing import TYPE_CHECKING, Literal

from labutils.runs.server_facts import Reply
from labutils.traffic.audit import layouts
from labutils.traffic.audit.server.sizes import BLOCK_TOKENS, Reusable
from labutils.traffic.audit.steps import Step

if TYPE_CHECKING:
    from labutils.traffic.audit.server.paces import Paces

SHORTEST_TELLING_S = 0.1
LOAD_MARGIN_S = 0.15  # Ollama reports a little load time on every request
LONG_REPLY = 16  # tokens
QUICKEST_TOKEN_S = 0.0002  # output that comes quicker than this was held back, as Ollama holds a tool call
LONG_PAUSE_S = 60
LONGEST_STALL_S = 3  # by which a network or a busy machine may hold up a reply
SURE = 0.95  # the share of the paces under which a verdict must hold


class Clock:
    def __init__(self, steps: Sequence[Step], reusable: dict[Step, Reusable]) -> None:
        self._first, self._reusable = steps[0], reusable
        replies = [step.reply for step in steps if step.reply]
        token_times = [seconds for reply in replies if (seconds := _seconds_per_token(reply))]
        self._token_s = median(token_times) if token_times else None
        self._usual_load_s = min((reply.load_s for reply in replies if reply.load_s), default=0.0)
        self._has_timer = any(reply.prefill_s for reply in replies)
        # No token took longer to write than the whole of its reply did for each.
        per_token = [reply.total_s / reply.output_tokens for reply in replies if reply.output_tokens and reply.total_s]
        self._slowest_token_s = 2 * (self._token_s or min(per_token, default=math.inf))
        self._at_least: dict[Step, float] = {}  # the seconds that the server took to read the prompt
        self._at_most: dict[Step, float] = {}
        busy_until = 0.0
        for step in steps:
            if step.reply and (step.reply.wait_s or step.reply.prefill_s) and step.was_read:
                sent = step.sent_s
                self._time(step, step.reply, queued_s=0 if sent is None else max(0, busy_until - sent))
                busy_until = max(busy_until, (sent or 0) + step.reply.total_s)

    def _time(self, step: Step, reply: Reply, queued_s: float) -> None:
        turn, output = step.turn, reply.output_tokens or 0
        is_streamed = reply.wait_s != reply.total_s
        turn.seconds = reply.prefill_s or (reply.wait_s if is_streamed else None)
        if reply.prefill_s:
            turn.waited_s = reply.prefill_s + (reply.load_s or 0)
            self._at_least[step] = self._at_most[step] = reply.prefill_s
            return
        writing_s = output * (self._token_s or QUICKEST_TOKEN_S)
        # The first token may come only when the reply is written, and that time is no part of reading.
        was_held_back = output > LONG_REPLY and 0 <= reply.total_s - reply.wait_s < writing_s / 2
        if (is_streamed and not was_held_back) or 0 < output <= 2:
            turn.waited_s = at_least_s = at_most_s = reply.wait_s
        else:
            turn.waited_s = max(0.0, reply.total_s - writing_s) if self._token_s and output else None
            at_least_s = reply.wait_s - output * self._slowest_token_s if output else 0
            at_most_s = max(reply.wait_s / 2, reply.wait_s - writing_s / 2)
        if at_most_s > 0:
            self._at_least[step], self._at_most[step] = max(0, at_least_s - queued_s), at_most_s

    def loaded(self, step: Step) -> bool:
        """Return whether the server's own timer shows that it loaded the model for this request."""
        return (step.turn.load_s or 0) > 4 * self._usual_load_s + LOAD_MARGIN_S

    @cached_property
    def _paces(self) -> "Paces":
        from labutils.traffic.audit.server import paces  # it imports numpy, which a recording with counts does without

        reads = []
        for step, seconds in self._at_most.items():
            tokens = step.turn.truncated_to or step.turn.prompt_tokens
            least, most = self._cached_in_a_hit(step)
            read = paces.Read(
                at_least_s=self._at_least[step],
                at_most_s=seconds,
                tokens=tokens,
                least=min(tokens - 1, least),
                most=min(tokens - 1, most),
                if_ignored=min(tokens - 1, most + step.turn.reread_tokens),
                warm_chance=self._warm_chance(step),
                load_chance=0.5 if self._may_hold_a_load(step) else 0,
            )
            reads.append(read)
        provider = self._first.provider
        is_local = self._has_timer or any(step.server and not step.provider.hosted for step in self._at_most)
        return paces.fit(reads, paces.Known(is_local, self._has_timer, None if provider.hosted else self._token_s))

    def _cached_in_a_hit(self, step: Step) -> tuple[float, float]:
        """Return the fewest and the most tokens that the server reused, if it lost none."""
        if step.turn.cached_reported or self.loaded(step):
            return step.turn.cached_reported or 0, step.turn.cached_reported or 0
        # It may also hold its own reply, which the next request repeats.
        replied = step.basis.reply.output_tokens or 0 if step.follows and step.basis and step.basis.reply else 0
        return max(0, self._reusable[step].least), max(0, self._reusable[step].most - BLOCK_TOKENS) + replied

    def _warm_chance(self, step: Step) -> float:
        if step.turn.truncated:  # any part of it may have been cached
            return 1
        if step.follows or self.loaded(step):
            return 0
        return 0.2 if step is self._first else 0.1

    def _may_hold_a_load(self, step: Step) -> bool:
        """Return whether its time may include the loading of the model, for which this server has no timer."""
        if self._has_timer or step.provider.hosted or step.provider.kind == "llama-server":
            return False
        return step is self._first or _is_interrupted(step)

    def judge(self, step: Step) -> Literal["hit", "miss"] | None:
        """Return whether the server reused what the prompts allow, or None if its time does not tell."""
        if step not in self._at_most:
            return None
        if self.loaded(step):
            return "miss"
        seconds, tokens = self._at_most[step], step.turn.prompt_tokens
        hit_s, cold_s = (self._paces.seconds(tokens, cached) for cached in (max(0, self._reusable[step].least), 0))
        is_quick = (seconds < 1.7 * hit_s + SHORTEST_TELLING_S) & (seconds < 0.6 * cold_s)
        if (is_quick & (cold_s > SHORTEST_TELLING_S)).mean() >= SURE:
            return "hit"
        seconds = self._at_least[step]
        # A stall looks like the loss of a part. So that needs a likely reason, or more time than a stall takes.
        stall_s = LONGEST_STALL_S / 2 if self._has_timer else LONGEST_STALL_S
        margin_s = 2 * SHORTEST_TELLING_S if _is_at_risk(step) else stall_s
        lost_a_part = seconds > 2.5 * hit_s + margin_s
        lost_all = (
            (seconds > 0.65 * cold_s)
            & (seconds > 1.6 * hit_s + SHORTEST_TELLING_S / 2)
            & (seconds > SHORTEST_TELLING_S)
        )
        may_exceed_a_read = self._has_timer or self._may_hold_a_load(step) or step.provider.kind == "ollama"
        is_a_read = (seconds < 2 * cold_s) | may_exceed_a_read
        return "miss" if (lost_a_part | lost_all).mean() >= SURE and is_a_read.mean() > 0.5 else None

    def is_far_quicker_than_cold(self, step: Step) -> bool:
        """Return whether a hit is beyond what the jitter of a network could feign."""
        return (self._at_most[step] < self._paces.seconds(step.turn.prompt_tokens, 0) / 4).mean() > 0.5

    def ignored_the_change(self, step: Step) -> bool:
        """Return whether a break that should have cost most of a cold read took only as long as an append."""
        turn = step.turn
        if step not in self._at_most or turn.reread_tokens < turn.prompt_tokens / 2:
            return False
        as_a_break = self._paces.seconds(turn.prompt_tokens, turn.cached_expected)
        as_an_append = self._paces.seconds(turn.prompt_tokens, turn.cached_expected + turn.reread_tokens - BLOCK_TOKENS)
        seconds = self._at_most[step]
        is_quick = (seconds < as_a_break / 3) & (seconds < 1.7 * as_an_append + SHORTEST_TELLING_S)
        return (is_quick & (as_a_break > SHORTEST_TELLING_S)).mean() >= SURE

    @cached_property
    def _usual_append_s(self) -> float | None:
        appends = [seconds for step, seconds in self._at_most.items() if step.follows and not step.change]
        return median_low(appends) if appends else None

    def stands_out(self, step: Step) -> bool:
        """Return whether it took several times as long as the usual append, whatever the reason."""
        usual_s = self._usual_append_s
        return usual_s is not None and self._at_least.get(step, 0) > 5 * usual_s + SHORTEST_TELLING_S

    def cached_in_a_miss(self, step: Step) -> int:
        """Return roughly the tokens that the server still reused. Near a cold read, noise hides whether it kept any."""
        turn = step.turn
        seconds = (self._at_least[step] + self._at_most[step]) / 2
        if self.loaded(step) or (seconds > 0.7 * self._paces.seconds(turn.prompt_tokens, 0)).mean() > 0.5:
            return 0
        return round(min(self._paces.cached_for(turn.prompt_tokens, seconds), self._reusable[step].least))


def _is_at_risk(step: Step) -> bool:
    """Return whether it comes after something that is known to cost servers their cache."""
    if step.basis is None or step.change or _is_interrupted(step):
        return True
    old, new = step.basis.shown, step.shown
    return layouts.adds_system_message(old, new) or layouts.ends_a_thinking_turn(old, new)


def _is_interrupted(step: Step) -> bool:
    """Return whether a pause or another request lies between it and the one that it builds on."""
    if step.basis is None:
        return False
    return step.basis.turn.index != step.turn.index - 1 or (step.turn.idle_s or 0) > LONG_PAUSE_S


def _seconds_per_token(reply: Reply) -> float | None:
    output = reply.output_tokens or 0
    if output <= LONG_REPLY:
        return None
    pace = ((reply.fields.get("eval_duration") or 0) / 1e9 or reply.total_s - reply.wait_s) / output
    return pace if pace > QUICKEST_TOKEN_S else None
