"""Chooses where to edit a prompt next, so that few cold reads find how far back a model can resume."""

from collections.abc import Generator, Iterator

from labutils.analysis.resume import SLACK, Edit
from labutils.measure.trial import Trial
from labutils.runs.records import Sample

NEAREST = 32  # tokens from the end
JUST_BEFORE = 16
FINE_STEPS = 8
# Of the prompt. Some servers start afresh when little is left, and time cannot tell a far edit from a cold read.
FURTHEST_BY_COUNT, FURTHEST_BY_TIME = 0.75, 0.35


def distances_to_try(trial: Trial, cold: Sample) -> Iterator[int]:
    """Yield how far from its end to edit the prompt. Send each edit before taking the next distance.

    The distance doubles until an edit loses everything, and a checkpoint that the server names is skipped to at once.
    Each sample gets the tags `read_again` and `lost_all`.
    """
    share = FURTHEST_BY_TIME if cold.cached_reported is None else FURTHEST_BY_COUNT
    furthest, back, last = round(share * cold.prompt_tokens), NEAREST, None
    while True:
        edit = yield from _probe(trial, cold, min(back, furthest))
        if edit.lost_all or max(back, edit.read) >= furthest:
            break
        is_at_a_checkpoint = not edit.is_exact and cold.cached_reported is not None
        back, last = edit.read + JUST_BEFORE if is_at_a_checkpoint else 2 * back, edit
    if edit.lost_all and last and last.is_exact:  # a sliding window ends somewhere between the two
        for step in range(1, FINE_STEPS):
            between = last.back + (edit.back - last.back) * step // FINE_STEPS
            if (yield from _probe(trial, cold, between, lost_from=edit.back)).lost_all:
                break


def _probe(trial: Trial, cold: Sample, back: int, lost_from: int | None = None) -> Generator[int, None, Edit]:
    yield back
    first = trial.samples[-1]
    edit = _tagged(trial, first, cold, lost_from)
    if first.cached_reported is None and not edit.is_exact:  # one slow read decides nothing
        yield back + JUST_BEFORE
        again = _tagged(trial, trial.samples[-1], cold, lost_from)
        if again.read < edit.read:
            first.left_out, edit = True, again
        else:
            trial.samples[-1].left_out = True
    return edit


def _tagged(trial: Trial, sample: Sample, cold: Sample, lost_from: int | None) -> Edit:
    tokens, back = sample.prompt_tokens, sample.prompt_tokens - sample.cached_expected
    cached = _cached_by_time(trial, sample, cold) if sample.cached_reported is None else sample.cached_reported
    # A server may save its state where an earlier edit failed. Falling back to that is no resume point of the model.
    lost_all = cached < sample.cached_expected / 10 or (lost_from is not None and tokens - cached >= lost_from - SLACK)
    sample.tags |= {"read_again": tokens - cached, "lost_all": lost_all}
    return Edit(back, tokens - cached, lost_all)


def _cached_by_time(trial: Trial, sample: Sample, cold: Sample) -> int:
    """Return the expected count if the time agrees with it, and else a rough one from the time."""
    cost, tokens = trial.calibration.cost, sample.prompt_tokens
    assert cost is not None

    def share_of_cold(cached: int) -> float:
        return float(cost.seconds(cached, tokens) / cost.seconds(0, tokens))

    share = trial.seconds(sample) / trial.seconds(cold)
    if share > 0.8:
        return 0
    if share < 1.5 * share_of_cold(sample.cached_expected) + 0.08:
        return sample.cached_expected
    return min(range(0, sample.cached_expected, 16), key=lambda cached: abs(share_of_cold(cached) - share))
