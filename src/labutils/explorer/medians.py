"""Groups one experiment's samples, so that a median never spans requests that were set up differently."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from labutils.explorer.open_runs import OpenRun
from labutils.runs.description import endpoint_name
from labutils.runs.samples import RUN_COLUMNS, SAMPLE_COLUMNS

SIGNALS = {
    "prefill_s": "server's prefill time (s)",
    "wait_s": "caller's wait (s)",
    "prompt_tokens": "prompt tokens",
    "cached_reported": "cached tokens, reported",
    "cached_expected": "cached tokens, expected",
}
SWEPT = {
    "length": "prompt length (tokens)",
    "position": "position of the edit (share of the prompt)",
    "turn": "turn",
    "step": "step",
    "back": "distance of the edit from the end (tokens)",
    "conversations": "conversations held",
    "section": "section of the prompt",
    "max_output": "output tokens allowed",
}
# Tags that the library adds to record a result. Every other tag says how a request was set up.
_RESULT = re.compile(
    r"window_\w+|\w+_joules|\w+_idle_watts|stream_s_per_token|overlapped|broke|rendered|tools_late|unloaded_first"
    r"|read_again|lost_all|kept|expiry_s|memory_mb"
)
_STATUS = {"shipped": "the study's trials", "own": "your notebook's trials", "earlier": "earlier trials"}


@dataclass
class Grouped:
    samples: pd.DataFrame  # with the column `variant`, which says in words what sets a request apart from its case
    swept: str | None  # the column that goes along the horizontal axis

    @property
    def keys(self) -> list[str]:
        return ["run", "case", "variant", *filter(None, [self.swept])]

    def medians(self, signal: str) -> pd.DataFrame:
        groups = self.samples.dropna(subset=signal).groupby(self.keys, sort=False, dropna=False)
        table = groups[signal].agg(["median", "min", "max", "count"])
        return table.assign(prompt_tokens=groups.prompt_tokens.median()).reset_index()

    def table(self) -> pd.DataFrame:
        """Return the samples with the columns that a reader needs."""
        own = [name for name in self.samples if name not in (*SAMPLE_COLUMNS, *RUN_COLUMNS, *self.keys)]
        return self.samples[[*self.keys, "repeat", *SIGNALS, "disturbed", *own]]


def for_reading(table: pd.DataFrame) -> pd.DataFrame:
    """Return a table of samples or medians with words for its headers, and without an empty `variant`."""
    unused = [] if table.variant.any() else ["variant"]
    return table.drop(columns=unused).rename(columns=SIGNALS)


def group(samples: pd.DataFrame, runs: Sequence[OpenRun]) -> Grouped:
    """`samples` are of one experiment, and come from these runs."""
    samples = samples.rename(columns={"variant": "variant_tag"})
    experiment = samples.experiment.iloc[0]
    trials = [trial for run in runs for trial in run.saved.records if trial.experiment == experiment]
    parameters = {name for trial in trials for name in trial.parameters}
    own = [name for name in samples if name not in (*SAMPLE_COLUMNS, *RUN_COLUMNS, "run")]
    settings = [name for name in own if not _RESULT.fullmatch(name) and samples[name].notna().any()]
    numbers = [name for name in settings if name not in parameters and samples[name].dtype.kind in "if"]
    swept = next((name for name in numbers if name in SWEPT or samples[name].nunique() > 1), None)

    # Of the columns that could tell requests apart, take only those that add something to the ones before.
    keys = ["run", "case", *filter(None, [swept])]
    telling: list[str] = []
    count = samples.groupby(keys, dropna=False).ngroups
    for name in ["endpoint", *settings, "trial_status", "parameters"]:
        if name != swept and samples[name].nunique(dropna=False) > 1:
            finer = samples.groupby([*keys, *telling, name], dropna=False).ngroups
            if finer > count:
                telling, count = [*telling, name], finer
    variant = _variants(samples, telling, runs) if telling else ""
    return Grouped(samples.assign(variant=variant), swept)


def _variants(samples: pd.DataFrame, telling: list[str], runs: Sequence[OpenRun]) -> list[str]:
    endpoints = {run.name: run.saved.manifest.endpoints for run in runs}

    def in_words(run: str, name: str, value: object) -> str:
        if name == "endpoint":
            endpoint = endpoints[run][str(value)]
            return (
                endpoint_name(endpoint.server, endpoint.model, endpoint.flag)
                if value in ("main", "depth")
                else str(value)
            )
        if name == "trial_status":
            return _STATUS[str(value)]
        if name == "parameters":
            return str(value)
        return f"{name.replace('_', ' ')}: {f'{value:,.10g}' if isinstance(value, float) else value}"

    return [
        ", ".join(in_words(run, name, value) for name, value in zip(telling, values, strict=True) if pd.notna(value))
        for run, *values in samples[["run", *telling]].itertuples(index=False)
    ]
