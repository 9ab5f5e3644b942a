"""What each endpoint's replies show of a cache hit, and a cached count worked out from time alone."""

from collections.abc import Mapping

import pandas as pd

from labutils.analysis.cost_model import CostModel
from labutils.runs.description import endpoint_name
from labutils.runs.records import EndpointRecord, Role
from labutils.runs.server_facts import CACHED_FIELDS, Fields
from labutils.stats import CLEAR_HIT, format_quantity, format_seconds
from labutils.tables.basics import ratio

_TIME_FIELDS = ("_duration", "_ms", "_per_second")


def count_as_sent(fields: Fields) -> str:
    """Return the reply's cached count as text: a number, "null" or "absent". Only the first is a count."""
    present = [fields[name] for name in [*CACHED_FIELDS, "usage.prompt_tokens_details"] if name in fields]
    return next((format_quantity(value) for value in present if value is not None), "null" if present else "absent")


def fields_that_differ(cold: Fields, repeated: Fields) -> list[str]:
    """Return the names of the numbers that differ between two replies, leaving out their times."""
    names = [name for name in cold | repeated if not name.endswith(_TIME_FIELDS)]
    return [name for name in names if cold.get(name) != repeated.get(name)]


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
    """Return a row for each endpoint, and a column for each thing that could show a hit."""
    rows = []
    for role, again in repeated_requests(samples, endpoints).groupby("endpoint", sort=False):
        endpoint, own = endpoints[role], samples[samples.endpoint == role]
        colds = own[own.case == "cold"]
        if again.hit.all():
            hit_seen = "yes"
        elif again.counted.all() or endpoint.calibration.has_timer:
            hit_seen = "no"
        else:
            hit_seen = "cannot be told"
        rows.append(
            {
                "server and model": endpoint_name(endpoint.server, endpoint.model, endpoint.flag),
                "prompt tokens": colds.prompt_tokens.iloc[-1],
                "cached count, cold": count_as_sent(colds.fields.iloc[-1]),
                "cached count, repeat": count_as_sent(again.fields.iloc[-1]),
                "prefill timer": "yes" if endpoint.calibration.has_timer else "no",
                "time, cold": format_seconds(colds.seconds.median()),
                "time, repeat": format_seconds(again.seconds.median()),
                "hit seen": hit_seen,
            }
        )
    return pd.DataFrame(rows)


def with_inferred_counts(samples: pd.DataFrame, fitted_on: pd.DataFrame) -> pd.DataFrame:
    """Add the columns `cached_inferred`, `inferred_low` and `inferred_high`. The fit sees no reported count."""
    cost = CostModel.fit_typical(fitted_on.cached_expected, fitted_on.prompt_tokens, fitted_on.seconds)
    guesses = [cost.infer_cached(*row) for row in zip(samples.prompt_tokens, samples.seconds, strict=True)]
    return samples.join(pd.DataFrame(guesses, samples.index, ["cached_inferred", "inferred_low", "inferred_high"]))
