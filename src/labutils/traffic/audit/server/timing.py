"""What the times of one model's requests show about the cache, where the server gives no count."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from statistics import median
from typing import Literal, NamedTuple

from labutils.runs.server_facts import Reply
from labutils.traffic.audit.server.sizes import Reusable
from labutils.traffic.audit.steps import Step

SHORTEST_TELLING_S = 0.1
LOAD_MARGIN_S = 0.15  # Ollama reports a little load time on every request
LONG_REPLY = 16  # tokens
QUICKEST_TOKEN_S = 0.0002  # output that comes quicker than this was held back, as Ollama holds a tool call
READING_OVER_WRITING = 300  # no local server reads a prompt this many times as fast as it writes a reply
USUAL_READING_OVER_WRITING = 150  # and few read this many times as fast
QUICKEST_READ_S = 0.00002  # for one token of a cold prompt
SLOWEST_NETWORK_S = 2
NEIGHBOURS = 3


class _Read(NamedTuple):
    """A request that read a prompt of `tokens` from `cached` on."""

    tokens: float
    cached: float
    seconds: float

    def bounds(self, tokens: float, cached: float) -> tuple[float, float]:
        """Return the least and the most that another read should take. Time grows from linearly to quadratically."""
        linear = (tokens - cached) / (self.tokens - self.cached)
        quadratic = (tokens**2 - cached**2) / (self.tokens**2 - self.cached**2)
        return self.seconds * min(linear, quadratic), self.seconds * max(linear, quadratic)


class Clock:
    def __init__(self, steps: Sequence[Step], reusable: dict[Step, Reusable]) -> None:
        self._reusable = reusable
        replies = [step.reply for step in steps if step.reply]
        paces = [pace for reply in replies if (pace := _seconds_per_token(reply))]
        self._token_s = median(paces) if paces else None
        self.usual_load_s = min((reply.load_s for reply in replies if reply.load_s), default=0.0)
        self._at_most: dict[Step, float] = {}
        self._exact: dict[Step, float] = {}
        busy_until = 0.0
        for step in steps:
            if step.reply and step.reply.total_s and not step.turn.failed:
                sent = step.sent_s
                self._time(step, step.reply, queued=sent is not None and sent < busy_until - 0.05)
                busy_until = max(busy_until, (sent or 0) + step.reply.total_s)
        timed = [step for step in self._exact if not step.turn.truncated and step.turn.cached_reported in (None, 0)]
        self._appends = [step for step in timed if step.follows and not step.change and step.reply]
        self._append_numbers = [step.turn.index for step in self._appends]
        self._slower_than_appends = {step for step in timed if self._is_slower_than_appends(step)}
        cold = [step for step in timed if self._is_cold(step)]
        # A break stands for one only if it took about as long as a start, since the server may have ignored it.
        pace_s = min((self._exact[step] / step.turn.prompt_tokens for step in cold if not step.follows), default=0)
        cold = [step for step in cold if self._exact[step] / step.turn.prompt_tokens >= pace_s / 4]
        # A miss may have kept a part of the prompt, so it stands for a cold read only where there is no other.
        cold = cold or [step for step in timed if step in self._slower_than_appends]
        self._sure_of_a_hit = self._shows_a_hit_by_itself(timed)
        # With no timer for it, the first request's wait may be mostly the loading of the model.
        first = steps[0]
        may_hold_a_load = first.turn.load_s is None and first.provider.kind != "llama-server"
        self._cold_may_be_a_load = may_hold_a_load and cold == [first] and not self._sure_of_a_hit
        self._cold = sorted(_Read(step.turn.prompt_tokens, 0, self._exact[step]) for step in cold)

    def _time(self, step: Step, reply: Reply, queued: bool) -> None:
        turn, output = step.turn, reply.output_tokens or 0
        is_streamed = reply.wait_s < reply.total_s
        turn.seconds = reply.prefill_s or (reply.wait_s if is_streamed else None)
        seconds, is_exact = reply.prefill_s or reply.wait_s, bool(reply.prefill_s) or not queued
        if not reply.prefill_s:
            writing_s = output * (self._token_s or QUICKEST_TOKEN_S)
            if output > LONG_REPLY and reply.total_s - reply.wait_s < writing_s / 2:
                # The first token came only when the reply was written, so that time is no part of reading.
                is_exact = False
                turn.waited_s = max(0.0, reply.total_s - writing_s) if self._token_s else None
            elif is_streamed or 0 < output <= 2:
                turn.waited_s = seconds
            else:
                is_exact = False
        else:
            turn.waited_s = seconds + (reply.load_s or 0)
        self._at_most[step] = seconds
        if is_exact:
            self._exact[step] = seconds

    def loaded(self, step: Step) -> bool:
        """Return whether the server's own timer shows that it loaded the model for this request."""
        return (step.turn.load_s or 0) > 4 * self.usual_load_s + LOAD_MARGIN_S

    def _is_too_quick_to_be_cold(self, step: Step) -> bool:
        if self._token_s is None or step.provider.hosted:
            return False
        return self._at_most[step] < step.turn.prompt_tokens * self._token_s / READING_OVER_WRITING

    def _shows_a_hit_by_itself(self, timed: Sequence[Step]) -> bool:
        """Return whether some request was a hit, whatever the first one's time may hold."""
        # No request takes longer than a cold read, so the slowest of the later ones shows how long that is at least.
        slowest_s = max((self._exact[step] / step.turn.prompt_tokens for step in timed if step.follows), default=0)
        quickest_cold_s = self._token_s / USUAL_READING_OVER_WRITING if self._token_s else QUICKEST_READ_S
        return any(
            self._reusable[step].least > 0 and seconds / step.turn.prompt_tokens < max(quickest_cold_s, slowest_s / 4)
            for step, seconds in self._at_most.items()
        )

    def _is_cold(self, step: Step) -> bool:
        if self._exact[step] < SHORTEST_TELLING_S or self._is_too_quick_to_be_cold(step):
            return False
        if (
            self._token_s
            and self._exact[step] / step.turn.prompt_tokens < 1.5 * self._token_s / USUAL_READING_OVER_WRITING
        ):
            return self.loaded(step)  # it may have been in the cache from before the recording
        return self.loaded(step) or step.turn.cached_expected < step.turn.prompt_tokens / 10

    def _is_slower_than_appends(self, step: Step) -> bool:
        """Return whether it took far longer than the pace of the nearest appends allows. This needs no cold read."""
        at = bisect_left(self._append_numbers, step.turn.index)
        least = self._reusable[step].least
        limits = []
        for other in self._appends[max(0, at - NEIGHBOURS) : at + NEIGHBOURS + 1]:
            # The server also held its own reply, so the other request may have had very little to read.
            replied = other.basis.reply.output_tokens or 0 if other.basis and other.basis.reply else 0
            tokens = other.turn.prompt_tokens
            read = _Read(tokens, min(tokens - 1, other.turn.cached_expected + replied), self._exact[other])
            if other is not step:
                limits.append(max(read.seconds, read.bounds(step.turn.prompt_tokens, max(0, least))[1]))
        if least < step.turn.prompt_tokens / 2 or not limits:
            return False
        return self._exact[step] > 4 * min(limits) + 3 * SHORTEST_TELLING_S

    def _cold_near(self, step: Step) -> _Read | None:
        """Return a cold read of about this size. Of several it takes a middling one, as the first may hold a load."""
        tokens = step.turn.prompt_tokens
        at = bisect_left(self._cold, (tokens,))
        own = (tokens, 0, self._exact.get(step))
        near = [read for read in self._cold[max(0, at - NEIGHBOURS) : at + NEIGHBOURS] if read != own]
        near = [read for read in near if min(tokens / 8, 2_000) <= read.tokens]
        near = sorted(near, key=lambda read: abs(math.log(read.tokens / tokens)))[:NEIGHBOURS]
        near = [read for read in near if 0.5 <= read.tokens / near[0].tokens <= 2]
        return sorted(near, key=lambda read: read.seconds / read.tokens)[(len(near) - 1) // 2] if near else None

    def judge(self, step: Step) -> Literal["hit", "miss"] | None:
        """Return whether the server reused what the prompts allow, or None if its time does not tell."""
        if step not in self._at_most:
            return None
        if self.loaded(step) or step in self._slower_than_appends:
            return "miss"
        seconds, tokens, cold = self._at_most[step], step.turn.prompt_tokens, self._cold_near(step)
        if cold is None:
            return "hit" if self._is_too_quick_to_be_cold(step) else None
        slowest_hit = cold.bounds(tokens, max(0, self._reusable[step].least))[1]
        quickest_miss, slowest_miss = cold.bounds(tokens, 0)
        if seconds <= max(2 * slowest_hit, quickest_miss / 10) and seconds < quickest_miss / 2:
            return None if self._cold_may_be_a_load else "hit"
        may_be_all_network = self._token_s is None or step.provider.hosted
        if may_be_all_network and seconds < SLOWEST_NETWORK_S and not (self._sure_of_a_hit or step.turn.load_s):
            return None
        if step not in self._exact or seconds < SHORTEST_TELLING_S or self._is_too_quick_to_be_cold(step):
            return None
        if seconds > 4 * max(slowest_miss, cold.seconds) and (step.turn.idle_s or 0) < 60:
            return None  # so that other read was not cold: the server held its prompt from before the recording
        is_near_a_cold_read = seconds > 0.6 * slowest_miss and seconds > 1.8 * slowest_hit
        return "miss" if is_near_a_cold_read or seconds > max(3 * slowest_hit, quickest_miss / 5) else None

    def ignored_the_change(self, step: Step) -> bool:
        """Return whether a break that should have cost most of a cold read took only as long as an append."""
        turn, cold = step.turn, self._cold_near(step)
        if cold is None or step not in self._at_most or turn.reread_tokens < turn.prompt_tokens / 2:
            return False
        if self._cold_may_be_a_load:
            return False
        as_a_break = cold.bounds(turn.prompt_tokens, turn.cached_expected)[0]
        as_an_append = cold.bounds(turn.prompt_tokens, turn.cached_expected + turn.reread_tokens)[1]
        return self._at_most[step] < min(as_a_break / 6, 1.5 * as_an_append + as_a_break / 50)

    def stands_out(self, step: Step) -> bool:
        """Return whether it took several times as long as the usual append, whatever the reason."""
        others = [self._exact[other] for other in self._appends[:200] if other is not step]
        return bool(others) and self._exact.get(step, 0) > 5 * median(others) + SHORTEST_TELLING_S

    def cached_in_a_miss(self, step: Step) -> int:
        """Return roughly the tokens that the server still reused."""
        turn, cold = step.turn, self._cold_near(step)
        if cold is None or self.loaded(step):
            return 0
        share = self._at_most[step] / cold.bounds(turn.prompt_tokens, 0)[0]
        return 0 if share > 0.6 else round(min(turn.prompt_tokens * (1 - share), 0.75 * turn.cached_expected))


def _seconds_per_token(reply: Reply) -> float | None:
    output = reply.output_tokens or 0
    if output <= LONG_REPLY:
        return None
    pace = ((reply.fields.get("eval_duration") or 0) / 1e9 or reply.total_s - reply.wait_s) / output
    return pace if pace > QUICKEST_TOKEN_S else None
