"""How much of a prompt the server reused: by its count where it gives one, and else by the edit.

A time can agree with that or fail to. It never decides, because one timing on a machine in use is too noisy.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from os.path import commonprefix

import msgspec

from labutils.measure.live.messages import Answer
from labutils.prompts import QUESTION
from labutils.runs.records import Calibration, Sample
from labutils.stats import CLEAR_HIT, format_seconds

BROWSER_NOISE = 0.25  # the browser and JupyterLab share the machine with the server
ROUGHNESS = 0.1  # bytes map onto tokens only this well
ROUNDING_TOKENS = 8

BUSY = "Disturbed: other programs are busy, so these times can be too long. Close them for a fair timing."
UNLOADED = "The server had unloaded the model, so its cache was empty."
OTHER_CLIENT = "Another program has used the server since your last prompt, and may have taken its cache."
NO_HIT_SEEN = "When we tried this server, a repeated prompt was hardly quicker than a new one. It may cache nothing."
STEPPED = "This model reuses its cache in steps, so it may have read from well before your edit."


@dataclass(frozen=True)
class Circumstances:
    earlier: Sequence[str] = ()  # the texts that were sent before, the latest last
    unloaded: bool = False
    other_client: bool = False
    stepped: bool = False
    busy: bool = False


def explain(text: str, sample: Sample, calibration: Calibration, seen: Circumstances) -> Answer:
    previous = seen.earlier[-1] if seen.earlier else ""
    unchanged = len(commonprefix([previous, text]))
    scale = _Scale(text, sample.prompt_tokens, calibration)
    if sample.cached_reported is None:
        answer = _by_edit(0 if seen.unloaded else unchanged, scale, sample, calibration, seen)
    else:
        answer = _by_count(sample.cached_reported, unchanged, scale, seen)
    reply = sample.reply
    timer = f"Prefill took {format_seconds(reply.prefill_s)}. " if calibration.has_timer and reply.prefill_s else ""
    answer.lines.insert(0, f"{timer}You waited {format_seconds(reply.wait_s)} for {sample.prompt_tokens:,} tokens.")
    if seen.unloaded:
        answer.lines.append(UNLOADED)
    if seen.busy:
        answer.warnings.append(BUSY)
    return answer


class _Scale:
    """Converts between a place in the user's text and the tokens of the whole request up to there."""

    def __init__(self, text: str, tokens: int, calibration: Calibration) -> None:
        self.text, self._bytes = text, text.encode()
        self._before = calibration.sizer.shared(["nonce a", QUESTION], ["nonce b", QUESTION])
        self._tokens = max(1, tokens - calibration.sizer.smallest)

    def tokens_up_to(self, characters: int) -> float:
        return self._before + self._tokens * len(self.text[:characters].encode()) / len(self._bytes)

    def characters_in(self, tokens: int) -> int:
        share = max(0, tokens - self._before) / self._tokens
        return len(self._bytes[: round(share * len(self._bytes))].decode(errors="ignore"))

    def agrees(self, tokens: int, characters: int) -> bool:
        """Return whether a count fits a place. Near either end of the text, there is little room for error."""
        start, place, end = (self.tokens_up_to(each) for each in (0, characters, len(self.text)))
        if tokens <= start:
            return characters == 0
        return abs(min(tokens, end) - place) <= ROUNDING_TOKENS + ROUGHNESS * min(place - start, end - place)


def _by_count(count: int, unchanged: int, scale: _Scale, seen: Circumstances) -> Answer:
    # A server may keep older prompts too, but none can reuse text that it was never sent.
    places = [unchanged, *(len(commonprefix([earlier, scale.text])) for earlier in seen.earlier)]
    fitting = [place for place in places if scale.agrees(count, place)]
    reused = fitting[0] if fitting else min(max(places), scale.characters_in(count))
    line = f"The server reports that it reused {count:,} of them."
    if reused == unchanged:
        line += " That fits your edit." if fitting else " It counts tokens, so the colours show the place of your edit."
    elif reused > unchanged:
        line += " That is more than your last edit allows, so it had kept an earlier prompt."
    else:
        line += " That is less than your edit allows, and the colours show roughly where it began to read."
    return Answer(reused=reused, source="reported", lines=[line])


def _by_edit(unchanged: int, scale: _Scale, sample: Sample, calibration: Calibration, seen: Circumstances) -> Answer:
    assert calibration.cost
    tokens, expected = sample.prompt_tokens, scale.tokens_up_to(unchanged)
    cost = msgspec.structs.replace(calibration.cost, error=max(calibration.cost.error, BROWSER_NOISE))
    if calibration.has_timer and sample.reply.prefill_s:  # it is spared the work that no cache saves, and its jitter
        _, low, high = msgspec.structs.replace(cost, a=0, d=0).infer_cached(tokens, sample.reply.prefill_s)
    else:
        _, low, high = cost.infer_cached(tokens, sample.reply.total_s)
    fits = low - ROUGHNESS * tokens <= expected <= high + ROUGHNESS * tokens
    # A time that would fit the opposite too confirms nothing, and other programs can make anything slow.
    rules_out_the_opposite = low > 0 if expected > tokens / 2 else high < (1 - ROUGHNESS) * tokens and not seen.busy
    confirmed = fits and rules_out_the_opposite

    doubts = []
    if unchanged and not confirmed:
        if CLEAR_HIT * cost.seconds(cost.longest, cost.longest) > cost.seconds(0, cost.longest):
            doubts.append(NO_HIT_SEEN)
        if seen.other_client:
            doubts.append(OTHER_CLIENT)
        if seen.stepped and unchanged < len(seen.earlier[-1]):
            doubts.append(STEPPED)
    line = "This server gives no count of reused tokens, so the colours are expected from your edit. "
    line += "The time agrees with them." if confirmed else "The time cannot confirm them."
    return Answer(reused=unchanged, is_sure=not doubts, source="expected", lines=[line], warnings=doubts)
