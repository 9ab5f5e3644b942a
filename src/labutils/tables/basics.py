"""What any experiment needs of its samples: ratios within a trial, cached tokens and a cost model."""

import pandas as pd

from labutils.analysis.claims import published
from labutils.analysis.cost_model import SHORTEST_READ, CostModel
from labutils.common.errors import LabError
from labutils.runs.samples import DRIFT_PROBE, counted_requests


def trials_with(samples: pd.DataFrame, case: str | None = None, column: str | None = None) -> pd.DataFrame:
    """Return the samples of the one experiment that has a case matching this pattern, or values in this column.

    Experiments are known by what they hold, so a notebook is free to name its trial functions.
    """
    samples = counted_requests(samples)
    marked = samples.case.str.fullmatch(case) if case else pd.Series(True, samples.index)
    if column:
        marked &= samples[column].notna() if column in samples else False
    return _comparable(samples[samples.trial.isin(samples.trial[marked])])


def one_experiment(samples: pd.DataFrame, case: str | None = None, column: str | None = None) -> pd.DataFrame:
    """Return one experiment's samples, given either just those or a whole run's, as for `trials_with`."""
    if samples.experiment.nunique() == 1:
        return _comparable(counted_requests(samples))
    found = trials_with(samples, case, column)
    if found.empty:
        wanted = f"the case {case!r}" if case else f"the column {column!r}"
        raise LabError(f"These samples hold no trial with {wanted}. Run the notebook that measures it.")
    return found


def _comparable(samples: pd.DataFrame) -> pd.DataFrame:
    """Keep trials that may be pooled. Of a saved run's, those are the ones behind a shipped notebook's findings."""
    if samples.empty:
        return samples
    if "trial_status" in samples:
        best = min(set(samples.trial_status), key=["shipped", "own", "earlier"].index)
        samples = samples[samples.trial_status == best]
    samples = samples[samples.experiment == samples.experiment.iloc[0]]
    if "trial_status" in samples:
        call_of_measure = samples.trial.str.rpartition("-")[0]
        samples = samples[call_of_measure == call_of_measure.iloc[-1]]
    return samples.reset_index(drop=True)


def ratio(samples: pd.DataFrame, top: str, bottom: str, signal: str = "seconds", by: str | None = None) -> pd.Series:
    """Return one case ÷ another, paired within each trial (and each value of `by`)."""
    index = ["trial"] if by is None else [by, "trial"]
    cases = samples.pivot_table(index=index, columns="case", values=signal, aggfunc="median")
    if missing := {top, bottom} - set(cases.columns):
        raise LabError(f"The samples have no {signal} for the case {missing.pop()!r}.")
    return (cases[top] / cases[bottom]).dropna()


def cached_tokens(samples: pd.DataFrame) -> tuple[pd.Series, str]:
    """Return the cached tokens and their source: "reported" if the server gave every count, and else "expected"."""
    if samples.cached_reported.notna().all():
        return samples.cached_reported, "reported"
    return samples.cached_expected, "expected"


def cost_model(samples: pd.DataFrame, signal: str = "seconds") -> CostModel:
    timed = samples[samples[signal] > 0]
    return CostModel.fit(cached_tokens(timed)[0], timed.prompt_tokens, timed[signal])


def waiting_model(samples: pd.DataFrame, model: str) -> CostModel:
    """Return a cost model of the caller's wait, fitted to a run's samples of that model."""
    # The headline notebooks send one plain request at a time, and each continues the one before it.
    plain = {claim.notebook for claim in published().claims.values() if claim.headline}
    usable = samples[(samples.model == model) & samples.notebook.isin(plain) & (samples.experiment != DRIFT_PROBE)]
    usable = usable[usable.request > 0]  # with no warm-up before it, a request also waits for the model to load
    usable = usable[usable.prompt_tokens - cached_tokens(usable)[0] >= SHORTEST_READ]
    if len(usable) < 6:
        raise LabError(f"This run has too few samples of {model} to fit a cost model. Run the whole study.")
    return cost_model(usable, "wait_s")
