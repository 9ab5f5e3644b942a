"""What the samples say about a cache's limits: where a model resumes, and how many conversations stay."""

from dataclasses import dataclass

import pandas as pd

from labutils.analysis import what_if
from labutils.analysis.cost_model import CostModel
from labutils.analysis.resume import Edit, Resume
from labutils.tables.basics import trials_with

_ONE_FOR_EACH_TOKEN = CostModel(a=0, b=1, c=0, d=0, longest=0)


def resume_points(samples: pd.DataFrame) -> Resume | None:
    """Return where the model resumed after each edit, or None if that was not measured or its cache gave no hit."""
    rows = trials_with(samples, column="read_again")
    if rows.empty:
        return None
    rows = rows[(rows.trial == rows.trial.iloc[0]) & rows.read_again.notna()]
    edits = [
        Edit(int(row.prompt_tokens - row.cached_expected), int(row.read_again), bool(row.lost_all))
        for row in rows.itertuples()
    ]
    source = "reported" if rows.cached_reported.notna().all() else "inferred"
    return Resume(int(rows.prompt_tokens.iloc[0]), tuple(sorted(edits, key=lambda edit: edit.back)), source)


def cost_of_rewrites(resume: Resume | None) -> float:
    """Return the tokens read in the what-if's conversation of "92% cached", ÷ those of one that only appends."""
    turns = what_if.predict(_ONE_FOR_EACH_TOKEN, what_if.PRESETS["92% cached"], resume)
    return turns.predicted_s.sum() / turns.clean_predicted_s.sum()


@dataclass(frozen=True)
class Capacity:
    conversations: int
    is_limit: bool  # False if all that were tried stayed
    tokens: int

    @property
    def text(self) -> str:
        number = f"{'' if self.is_limit else 'at least '}{self.conversations}"
        return f"{number} conversation{'' if self.conversations == 1 else 's'} of {self.tokens:,} tokens"


def capacity(samples: pd.DataFrame) -> Capacity | None:
    """Return the most conversations that all stayed cached, or None if that was not measured."""
    rows = trials_with(samples, column="conversations")
    if rows.empty:
        return None
    returns = rows[rows.kept.notna()]
    lost_at = returns.conversations[~returns.kept.astype(bool)].groupby(returns.trial).min()
    # Of several trials the best counts, since a slow moment can only pass for a loss.
    is_limit = len(lost_at) == returns.trial.nunique()
    most = lost_at.max() - 1 if is_limit else returns.conversations.max()
    return Capacity(int(most), is_limit, int(rows.prompt_tokens.iloc[0]))
