"""Why a server read again what the prompts would have let it reuse."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from labutils.traffic.audit import layouts
from labutils.traffic.audit.prompt_patterns import keeps_memory
from labutils.traffic.audit.server.sizes import BLOCK_TOKENS, UNEVENNESS, block_of
from labutils.traffic.audit.server.timing import Clock
from labutils.traffic.audit.server.truncation import nearly_fills_a_context
from labutils.traffic.audit.steps import Step
from labutils.traffic.audit.turns import ServerCause
from labutils.traffic.record.request_settings import keep_alive_s

MOST_BETWEEN = 20  # the latest requests between two of a conversation that are looked at
SMALLEST_STEP = 256  # tokens
NEAR_THE_END = 400  # tokens; every known engine can resume this close to the end of the previous prompt
SLOW_LOAD_S = 0.25


@dataclass
class Reason:
    cause: ServerCause
    detail: str | None = None
    requests: tuple[int, ...] = ()  # those that pushed it out


class Timeline:
    """The order in which one recording's requests reached the server. Its lines are in the order of their ends."""

    def __init__(self, steps: Sequence[Step]) -> None:
        read = [step for step in steps if not step.turn.failed or step.reply]
        is_timed = all(step.sent_s is not None for step in read)
        self._by_end, self._numbers = read, [step.turn.index for step in read]
        self._by_start = sorted(read, key=lambda step: step.sent_s or 0) if is_timed else read
        self._place = {step: at for at, step in enumerate(self._by_start)}
        self.last_to_model: dict[Step, Step] = {}
        self.running_at_start: dict[Step, Step] = {}  # the earlier request that ends last, if it has not ended yet
        latest: dict[str, Step] = {}
        last_to_end = None
        for step in self._by_start:
            if last_to_end and (seconds_since(step, last_to_end) or 0) < 0:
                self.running_at_start[step] = last_to_end
            last_to_end = max(step, last_to_end or step, key=_ended_s)
            if step.shown.model in latest:
                self.last_to_model[step] = latest[step.shown.model]
            latest[step.shown.model] = step

    def between(self, step: Step) -> list[Step]:
        """Return the latest requests that came before this one, and after or beside the one that it builds on."""
        if step.basis is None or step not in self._place:
            return []
        own = self._place[step]
        started = self._by_start[max(self._place.get(step.basis, own) + 1, own - MOST_BETWEEN) : own]
        first, last = (bisect_left(self._numbers, each.turn.index) for each in (step.basis, step))
        ended = [other for other in self._by_end[max(first, last - MOST_BETWEEN) : last] if self._place[other] < own]
        return [other for other in dict.fromkeys(ended + started) if other is not step.basis]


def _ended_s(step: Step) -> float:
    return (step.sent_s or 0) + (step.reply.total_s if step.reply else 0)


def seconds_since(step: Step, earlier: Step | None) -> float | None:
    if earlier is None or step.sent_s is None or earlier.sent_s is None:
        return None
    return step.sent_s - earlier.sent_s - (earlier.reply.total_s if earlier.reply else 0)


def changed_options(step: Step, timeline: Timeline) -> list[str]:
    """Return the options whose change costs this server its cache. On Ollama, a request in between can do it too."""
    assert step.basis is not None
    others = [step.basis]
    if step.provider.kind == "ollama":
        others += [other for other in timeline.between(step) if other.shown.model == step.shown.model]
    own = step.shown.options
    differing = [other.shown.options for other in others if other.shown.options != own]
    names = [name for name in step.provider.options if any(each.get(name) != own.get(name) for each in differing)]
    # Leaving it out asks for the server's own context, which may be the same.
    if step.server and "num_ctx" in names:
        contexts = {options.get("num_ctx", str(step.server.context)) for options in [own, *differing]}
        return [name for name in names if name != "num_ctx" or len(contexts) > 1]
    return names


class Reasons:
    """Explains the losses of one model's requests. What the server did at other times settles doubtful cases."""

    def __init__(self, steps: Sequence[Step], timeline: Timeline, clock: Clock) -> None:
        self._timeline, self._clock = timeline, clock
        self._most_survived, self._fewest_fatal = 0, math.inf  # requests in between
        self._steps_back = any(step.server and step.server.stepped for step in steps)
        self._has_blocks = block_of(steps) > 0
        self._ever_hit = any(step.turn.checked_by and step.turn.cached_tokens > BLOCK_TOKENS for step in steps)
        if not any(step.turn.server_lost for step in steps):
            return
        for step in steps:
            turn = step.turn
            if not (step.follows and turn.checked_by) or turn.truncated or self._reload_or_expiry(step):
                continue
            rivals = self._rivals(step)
            if not rivals:
                self._steps_back |= bool(turn.server_lost and step.change and not self._shares_too_little(step))
            elif self._kept_more_than(step, rivals):
                self._most_survived = max(self._most_survived, len(rivals))
                self._steps_back |= bool(turn.server_lost and step.change)
            elif turn.server_lost and turn.lost_tokens < NEAR_THE_END:
                self._fewest_fatal = min(self._fewest_fatal, len(rivals))

    def of(self, step: Step) -> Reason:
        return (
            _request_rule(step)
            or self._reload_or_expiry(step)
            or _template_rule(step)
            or _provider_rule(step)
            or self._eviction_or_step(step)
            or self._last_resort(step)
        )

    def _reload_or_expiry(self, step: Step) -> Reason | None:
        turn, provider, lifetime_s = step.turn, step.provider, step.provider.lifetime_s
        if turn.cached_tokens > turn.cached_expected / 2 and not provider.hosted:
            return None
        idle_s, loaded = turn.idle_s, self._clock.loaded(step)
        if provider.kind == "ollama":  # it is the model that expires, and any request keeps that loaded
            last = self._timeline.last_to_model.get(step)
            idle_s = seconds_since(step, last)
            asked_s = keep_alive_s(last.shown.ollama_settings.get("keep_alive")) if last else None
            lifetime_s = lifetime_s if asked_s is None else asked_s
            if turn.load_s is not None and turn.load_s < SLOW_LOAD_S and not loaded:
                return None
            if asked_s is not None and asked_s <= (idle_s or 0):
                return Reason("expired", "keep_alive")
        elif step.basis and step.basis.shown.markers and step.basis.shown.markers.last_an_hour:
            lifetime_s = 3600
        if idle_s is not None and lifetime_s is not None and idle_s > lifetime_s:
            return Reason("expired", "hour" if provider.needs_markers and lifetime_s == 3600 else None)
        if not loaded:
            return None
        others = [other for other in self._timeline.between(step) if other.shown.model != step.shown.model]
        return Reason("reloaded", "other_model" if others else None, _numbers(others))

    def _rivals(self, step: Step) -> list[Step]:
        """Return the requests in between that lack a part of what this one builds on, and so may have replaced it."""
        return self._sharing_under(step, 0.9 * step.kept)

    def _siblings(self, step: Step) -> list[Step]:
        """Return those that lack only the end of it, as sub-agents do, if the server lost little more than that."""
        is_end_only = step.turn.cached_tokens > 0.8 * step.turn.cached_expected
        return self._sharing_under(step, step.kept) if is_end_only else []

    def _sharing_under(self, step: Step, size: float) -> list[Step]:
        if step.provider.hosted:
            return []
        same_model = [other for other in self._timeline.between(step) if other.shown.model == step.shown.model]
        return [other for other in same_model if step.shared_with(other) < size]

    def _kept_more_than(self, step: Step, rivals: list[Step]) -> bool:
        """Return whether the server reused more than the rivals alone would have left it."""
        left = max(map(step.shared_with, rivals)) * step.turn.prompt_tokens / step.size
        return step.turn.cached_tokens > (1 + UNEVENNESS) * left + BLOCK_TOKENS

    def _shares_too_little(self, step: Step) -> bool:
        return step.turn.cached_expected < step.provider.least_shared * step.turn.prompt_tokens

    def _eviction_or_step(self, step: Step) -> Reason | None:
        turn, rivals = step.turn, self._rivals(step)
        # It parts from the earlier prompt before that one's end, where such a model has no state to resume from.
        goes_back = step.basis is not None and step.kept < step.basis.size
        is_at_a_step = _is_at_a_step(turn.cached_reported or 0) or (
            self._has_blocks and turn.cached_tokens > BLOCK_TOKENS
        )
        if not rivals:
            if self._shares_too_little(step) and not self._steps_back:
                return Reason("provider_rule", "least_shared")
            is_unlikely = step.provider.kind in ("anthropic", "openai") or not (step.follows or turn.cached_tokens)
            may_step = self._steps_back or (self._ever_hit and not is_unlikely)
            if is_at_a_step or (goes_back and may_step):
                return Reason("stepped")
            if siblings := self._siblings(step):
                return Reason("evicted", None, _numbers(siblings))
            others = [other for other in self._timeline.between(step) if other.shown.model != step.shown.model]
            if others and not step.provider.hosted and turn.load_s is None:
                return Reason("evicted", "other_model", _numbers(others))
            return None
        if turn.checked_by == "count" and self._kept_more_than(step, rivals):
            is_stepped = goes_back or is_at_a_step
        else:
            goes_far_back = goes_back and step.basis is not None and self._tokens_back(step) >= NEAR_THE_END
            survives = len(rivals) < self._fewest_fatal and self._most_survived > 0
            # llama-server does not fetch a stored prompt of which under a quarter can be used.
            always_survives = self._fewest_fatal == math.inf and turn.cached_expected > self._tokens_back(step) / 3
            is_stepped = goes_far_back and survives and (self._steps_back or always_survives)
        if is_stepped:
            return Reason("stepped")
        is_for_memory = any(keeps_memory(each.shown) for each in [step, *rivals])
        return Reason("evicted", "memory" if is_for_memory else None, _numbers(rivals))

    def _tokens_back(self, step: Step) -> int:
        return step.basis.turn.prompt_tokens - step.turn.cached_expected if step.basis else 0

    def _last_resort(self, step: Step) -> Reason:
        if not self._ever_hit and (step.turn.load_s or 0) >= SLOW_LOAD_S:
            return Reason("reloaded")  # for every request, so that no load stood out
        if not step.follows and (step.turn.idle_s or 0) < 0:
            return Reason("unknown", "at_once")
        if self._ever_hit and nearly_fills_a_context(step):
            return Reason("unknown", "full_context")
        return Reason("unknown", None if self._ever_hit else "never_cached")


def _numbers(steps: Sequence[Step]) -> tuple[int, ...]:
    return tuple(sorted(step.turn.index for step in steps))


def _is_at_a_step(cached: int) -> bool:
    """Return whether a count lies at, or a few tokens before, a multiple of a large power of two."""
    return cached >= SMALLEST_STEP and -cached % (512 if cached < 8_000 else 1_024) <= 4


def _request_rule(step: Step) -> Reason | None:
    """Return a rule that the request broke, and that no wait could have mattered beside."""
    assert step.basis is not None
    if "cache_prompt" in step.shown.options:
        return Reason("provider_rule", "cache_prompt")
    if step.basis.turn.prompt_tokens < step.provider.minimum:
        return Reason("provider_rule", "minimum")
    markers = [each.shown.markers for each in (step.basis, step)]
    if step.provider.needs_markers and not all(each and each.places for each in markers):
        return Reason("provider_rule", "no_markers")
    return None


def _template_rule(step: Step) -> Reason | None:
    """Return what many templates do to such a request, where we do not know this server's."""
    if step.knows_layout or step.provider.hosted or not (step.follows and step.basis):
        return None
    if layouts.adds_system_message(step.basis.shown, step.shown):
        return Reason("provider_rule", "late_system")
    if layouts.ends_a_thinking_turn(step.basis.shown, step.shown) and step.turn.cached_tokens > BLOCK_TOKENS:
        return Reason("provider_rule", "thinking")
    return None


def _provider_rule(step: Step) -> Reason | None:
    assert step.basis is not None
    provider, basis, turn = step.provider, step.basis, step.turn
    old, new = basis.shown.markers, step.shown.markers
    if not (provider.needs_markers and old and new):
        return None
    wrote = basis.reply.fields.get("usage.cache_creation_input_tokens") if basis.reply else None
    stored_nothing = not (wrote or basis.turn.cached_reported or turn.cached_reported)
    billing = [each.request.prompt.system[:1] for each in (basis, step)]
    if billing[0] != billing[1] and billing[1] and billing[1][0].kind == "billing" and not turn.cached_reported:
        return Reason("provider_rule", "billing")  # so it is not Anthropic itself that answers
    if stored_nothing and basis.turn.prompt_tokens < provider.largest_minimum:
        return Reason("provider_rule", "minimum")
    if basis.shown.options.get("tool_choice") != step.shown.options.get("tool_choice"):
        return Reason("provider_rule", "tool_choice")
    stored_at = max(old.places)
    if step.kept < basis.size or stored_at < old.blocks - 1:
        return Reason("provider_rule", "marker_place")
    if provider.look_back and not any(0 <= place - stored_at < provider.look_back for place in new.places):
        return Reason("provider_rule", "look_back" if max(new.places) > stored_at else "marker_place")
    return None
