"""Trials as tidy tables, and tables as text."""

from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from labutils import disturbance
from labutils.errors import LabError
from labutils.schema import Manifest, TrialRecord
from labutils.stats import written

PROBE = "drift_probe"

# docs/formats.md explains each.
COLUMNS = {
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


def plain(values: dict[str, Any], taken: Iterable[str] = ()) -> dict[str, Any]:
    """A trial's parameters or a request's tags, as they will come back from disk."""
    if clashing := sorted(values.keys() & {*COLUMNS, *taken}):
        raise LabError(f"{clashing[0]!r} is already a column of the samples. Give yours another name.")

    def unwrap(value: Any) -> Any:
        if isinstance(value, np.generic | np.ndarray | range):
            return np.asarray(value).tolist()
        raise LabError(f"Parameters and tags are numbers, text or lists of them, not {type(value).__name__}.")

    return msgspec.json.decode(msgspec.json.encode(values, enc_hook=unwrap))


def samples(trials: Iterable[TrialRecord], manifest: Manifest) -> pd.DataFrame:
    """One row for each request. A trial's single-valued parameters and a request's tags are further columns."""
    rows, extras = [], []
    for trial in trials:
        subject = manifest.subjects[trial.role]
        timed = subject.calibration.has_timer
        disturbed = bool(disturbance.causes(trial, manifest))
        parameters = {name: value for name, value in trial.parameters.items() if not isinstance(value, list | dict)}
        for index, sample in enumerate(trial.samples):
            reply = sample.reply
            extras.append(parameters | sample.tags)
            rows.append(
                (
                    *(trial.notebook, trial.experiment, trial.role, subject.model.name, trial.key, trial.repeat, index),
                    *(sample.case, sample.warmup, sample.left_out, sample.prompt_tokens, sample.prompt_source),
                    *(sample.cached_reported, sample.cached_expected, reply.output_tokens),
                    *((reply.prefill_s, "server") if timed else (reply.wait_s, "caller")),
                    *(reply.prefill_s, reply.wait_s, reply.total_s, reply.load_s, disturbed, reply.fields),
                )
            )
    columns = zip(*rows, strict=True) if rows else [()] * len(COLUMNS)
    fixed = {name: pd.Series(values, dtype=kind) for (name, kind), values in zip(COLUMNS.items(), columns, strict=True)}
    return pd.concat([pd.DataFrame(fixed), pd.DataFrame(extras)], axis="columns")


def csv(table: pd.DataFrame) -> bytes:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def inert(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value

    table = table.drop(columns="fields", errors="ignore").rename(columns=inert)
    return table.astype(object).map(inert).to_csv(index=False).encode()


def printed(table: pd.DataFrame) -> list[list[str]]:
    """The header and rows as they appear in the report."""

    def cell(value: Any) -> str:
        is_number = isinstance(value, int | float | np.number) and not isinstance(value, bool)
        return written(float(value)) if is_number else str(value)

    return [[cell(value) for value in row] for row in [table.columns, *table.itertuples(index=False)]]
