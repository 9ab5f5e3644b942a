"""What each endpoint's replies show of a cache hit, and a cached count worked out from time alone."""

from collections.abc import Mapping

import pandas as pd

from labutils.analysis.cost_model import CostModel
from labutils.runs.description import endpoint_name
from labutils.runs.records import EndpointRecord, Role
from labutils.runs.server_facts import CACHED_FIELDS, Fields
from labutils.stats import CLEAR_HIT, format_quantity
from labutils.tables.basics import ratio


def count_as_sent(fields: Fields) -> str:
    """Return the reply's cached count as text: a number, "null" or "absent". Only the first is a count."""
    present = [fields[name] for name in [*CACHED_FIELDS, "usage.prompt_tokens_details"] if name in fields]
    return next((format_quantity(value) for value in present if value is not None), "null" if present else "absent")


def repeated_requests(samples: pd.DataFrame, endpoints: Mapping[Role, EndpointRecord]) -> pd.DataFrame:
    """Return the repeated request of each trial, with its server, and whether it is known to have hit."""
    again = samples[samples.case == "repeated"].set_index("trial")
    asked = [endpoints[role] for role in again.endpoint]
    speedup = ratio(samples, "cold", "repeated")
    return again.assign(
        kind=[endpoint.server.kind for endpoint in asked],
        cloud=[endpoint.model.cloud for endpoint in asked],
        flag=[endpoint.flag for endpoint in asked],
        speedup=speedup,
        counted=again.cached_reported.notna(),
        hit=(speedup.reindex(again.index) >= CLEAR_HIT) | (again.cached_reported > again.prompt_tokens / 2),
    )


def visibility_matrix(samples: pd.DataFrame, endpoints: Mapping[Role, EndpointRecord]) -> pd.DataFrame:
    """Return one row for each endpoint, one column for each signal."""
    rows = []
    for role, again in repeated_requests(samples, endpoints).groupby("endpoint", sort=False):
        endpoint, own = endpoints[role], samples[samples.endpoint == role]
        miss, turn = own[own.case == "cold"].iloc[-1], own[own.case == "next turn"].iloc[-1]
        hit = again.hit.all()
        if pd.notna(turn.cached_reported):
            overcount = "none"
        elif hit:
            overcount = (
                f"{format_quantity(turn.prompt_tokens / (turn.prompt_tokens - turn.cached_expected), '×')} (expected)"
            )
        else:
            overcount = "cannot be told"
        if hit:
            hit_seen = "yes"
        elif again.counted.all() or endpoint.calibration.has_timer:
            hit_seen = "no"
        else:
            hit_seen = "cannot be told"
        rows.append(
            {
                "endpoint": endpoint_name(endpoint.server, endpoint.model, endpoint.flag),
                "prompt tokens": miss.prompt_tokens,
                "count on a miss": count_as_sent(miss.fields),
                "count on a repeat": count_as_sent(again.fields.iloc[-1]),
                "prefill timer": "yes" if endpoint.calibration.has_timer else "no",
                "cold ÷ repeat": format_quantity(again.speedup.median(), "×"),
                "hit seen": hit_seen,
                "overcount of the next turn": overcount,
            }
        )
    return pd.DataFrame(rows)


def with_inferred_counts(samples: pd.DataFrame, fitted_on: pd.DataFrame) -> pd.DataFrame:
    """Add the columns `cached_inferred`, `inferred_low` and `inferred_high`. The fit sees no reported count."""
    cost = CostModel.fit_typical(fitted_on.cached_expected, fitted_on.prompt_tokens, fitted_on.seconds)
    guesses = [cost.infer_cached(*row) for row in zip(samples.prompt_tokens, samples.seconds, strict=True)]
    return samples.join(pd.DataFrame(guesses, samples.index, ["cached_inferred", "inferred_low", "inferred_high"]))
