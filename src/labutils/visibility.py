"""What each endpoint's replies show of a cache hit, and a cached count worked out from time alone."""

from collections.abc import Mapping

import pandas as pd

from labutils import tables, wording
from labutils.clients.usage import CACHED_FIELDS, Fields
from labutils.cost import CostModel
from labutils.schema import Role, Subject
from labutils.stats import CLEAR_HIT, written


def count_as_sent(fields: Fields) -> str:
    """A number, "null" or "absent": three different things, of which only the first is a count."""
    present = [fields[name] for name in [*CACHED_FIELDS, "usage.prompt_tokens_details"] if name in fields]
    return next((written(value) for value in present if value is not None), "null" if present else "absent")


def repeats(samples: pd.DataFrame, endpoints: Mapping[Role, Subject]) -> pd.DataFrame:
    """The repeated request of each trial, with its server, and whether it is known to have hit."""
    again = samples[samples.case == "repeated"].set_index("trial")
    subjects = [endpoints[role] for role in again.endpoint]
    speedup = tables.ratio(samples, "cold", "repeated")
    return again.assign(
        kind=[subject.server.kind for subject in subjects],
        cloud=[subject.model.cloud for subject in subjects],
        flag=[subject.flag for subject in subjects],
        speedup=speedup,
        counted=again.cached_reported.notna(),
        hit=(speedup.reindex(again.index) >= CLEAR_HIT) | (again.cached_reported > again.prompt_tokens / 2),
    )


def matrix(samples: pd.DataFrame, endpoints: Mapping[Role, Subject]) -> pd.DataFrame:
    """One row for each endpoint, one column for each signal."""
    rows = []
    for role, again in repeats(samples, endpoints).groupby("endpoint", sort=False):
        subject, own = endpoints[role], samples[samples.endpoint == role]
        miss, turn = own[own.case == "cold"].iloc[-1], own[own.case == "next turn"].iloc[-1]
        hit = again.hit.all()
        if pd.notna(turn.cached_reported):
            overcount = "none"
        elif hit:
            overcount = f"{written(turn.prompt_tokens / (turn.prompt_tokens - turn.cached_expected), '×')} (expected)"
        else:
            overcount = "cannot be told"
        rows.append(
            {
                "endpoint": wording.endpoint_name(subject.server, subject.model, subject.flag),
                "prompt tokens": miss.prompt_tokens,
                "count on a miss": count_as_sent(miss.fields),
                "count on a repeat": count_as_sent(again.fields.iloc[-1]),
                "prefill timer": "yes" if subject.calibration.has_timer else "no",
                "cold ÷ repeat": written(again.speedup.median(), "×"),
                "hit seen": "yes"
                if hit
                else "no"
                if again.counted.all() or subject.calibration.has_timer
                else "cannot be told",
                "overcount of the next turn": overcount,
            }
        )
    return pd.DataFrame(rows)


def inferred(samples: pd.DataFrame, fitted_on: pd.DataFrame) -> pd.DataFrame:
    """`samples` with `cached_inferred`, `inferred_low` and `inferred_high`. The fit sees no reported count."""
    cost = CostModel.fit_typical(fitted_on.cached_expected, fitted_on.prompt_tokens, fitted_on.seconds)
    guesses = [cost.infer_cached(*row) for row in zip(samples.prompt_tokens, samples.seconds, strict=True)]
    return samples.join(pd.DataFrame(guesses, samples.index, ["cached_inferred", "inferred_low", "inferred_high"]))
