"""Trials as one table, with a row for each request."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from labutils.common.errors import LabError
from labutils.runs import disturbance
from labutils.runs.records import Manifest, TrialRecord

DRIFT_PROBE = "drift_probe"

# docs/formats.md explains each.
SAMPLE_COLUMNS = {
    "notebook": "str",
    "experiment": "str",
    "endpoint": "str",
    "model": "str",
    "trial": "str",
    "repeat": "int64",
    "request": "int64",
    "case": "str",
    "warmup": "bool",
    "left_out": "bool",
    "prompt_tokens": "int64",
    "prompt_source": "str",
    "cached_reported": "float64",
    "cached_expected": "int64",
    "output_tokens": "float64",
    "seconds": "float64",
    "clock": "str",
    "prefill_s": "float64",
    "wait_s": "float64",
    "total_s": "float64",
    "load_s": "float64",
    "disturbed": "bool",
    "fields": "object",
}
RUN_COLUMNS = ("parameters", "trial_status")  # a saved run's samples have these too


def as_stored(values: dict[str, Any], taken: Iterable[str] = ()) -> dict[str, Any]:
    """Return a trial's parameters or a request's tags as they will come back from disk."""
    if clashing := sorted(values.keys() & {*SAMPLE_COLUMNS, *RUN_COLUMNS, *taken}):
        raise LabError(f"{clashing[0]!r} is already a column of the samples. Give yours another name.")

    def unwrap(value: Any) -> Any:
        if isinstance(value, np.generic | np.ndarray | range):
            return np.asarray(value).tolist()
        raise LabError(f"Parameters and tags are numbers, text or lists of them, not {type(value).__name__}.")

    for name, value in values.items():
        if isinstance(value, float) and math.isinf(value):  # JSON would turn it into "unknown"
            raise LabError(f"{name} is infinite, which a run cannot store. Give a finite number.")
    return msgspec.json.decode(msgspec.json.encode(values, enc_hook=unwrap))


def samples_table(trials: Iterable[TrialRecord], manifest: Manifest) -> pd.DataFrame:
    """Return one row for each request. A trial's single-valued parameters and a request's tags are further columns."""
    rows, extras = [], []
    for trial in trials:
        endpoint = manifest.endpoints[trial.role]
        timed = endpoint.calibration.has_timer
        disturbed = bool(disturbance.causes(trial, manifest))
        parameters = {name: value for name, value in trial.parameters.items() if not isinstance(value, list | dict)}
        for index, sample in enumerate(trial.samples):
            reply = sample.reply
            extras.append(parameters | sample.tags)
            rows.append(
                {
                    "notebook": trial.notebook,
                    "experiment": trial.experiment,
                    "endpoint": trial.role,
                    "model": endpoint.model.name,
                    "trial": trial.key,
                    "repeat": trial.repeat,
                    "request": index,
                    "case": sample.case,
                    "warmup": sample.warmup,
                    "left_out": sample.left_out,
                    "prompt_tokens": sample.prompt_tokens,
                    "prompt_source": sample.prompt_source,
                    "cached_reported": sample.cached_reported,
                    "cached_expected": sample.cached_expected,
                    "output_tokens": reply.output_tokens,
                    "seconds": reply.prefill_s if timed else reply.wait_s,
                    "clock": "server" if timed else "caller",
                    "prefill_s": reply.prefill_s,
                    "wait_s": reply.wait_s,
                    "total_s": reply.total_s,
                    "load_s": reply.load_s,
                    "disturbed": disturbed,
                    "fields": reply.fields,
                }
            )
    fixed = {name: pd.Series([row[name] for row in rows], dtype=kind) for name, kind in SAMPLE_COLUMNS.items()}
    # A stored tag can be older than a column of ours with its name.
    tags = pd.DataFrame(extras).rename(columns={name: f"{name}_tag" for name in (*SAMPLE_COLUMNS, *RUN_COLUMNS)})
    return pd.concat([pd.DataFrame(fixed), tags], axis="columns")


def counted_requests(requests: pd.DataFrame) -> pd.DataFrame:
    """Return the requests that results are made from: not the warm-ups, nor those that were sent again."""
    return requests[~(requests.warmup | requests.left_out)].reset_index(drop=True)


def format_parameters(parameters: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in parameters.items())
