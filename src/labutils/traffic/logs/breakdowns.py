"""A table of turns by model and by cause, and its costliest breaks."""

import pandas as pd

COSTLIEST = 10
NO_CAUSE = "no reason"


def by_model(turns: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each model. `counted_tokens` are those of the prompts whose cached part is known."""
    parts = turns[["prompt_tokens", "cached_tokens"]].assign(
        counted_tokens=turns.prompt_tokens.where(turns.cached_tokens.notna(), 0),
        judged=turns.outcome.isin(["append", "break"]),
        breaks=turns.outcome == "break",
    )
    groups = parts.groupby(turns.model.fillna("not named").rename("model"))
    table = groups.sum(min_count=1).assign(requests=groups.size())
    columns = ["requests", "prompt_tokens", "counted_tokens", "cached_tokens", "judged", "breaks"]
    return table[columns].astype("Int64").sort_values("prompt_tokens", ascending=False).reset_index()


def totals(turns: pd.DataFrame) -> pd.Series:
    return by_model(turns).drop(columns="model").sum(min_count=1)


def by_cause(turns: pd.DataFrame) -> pd.DataFrame:
    broken = turns[turns.outcome == "break"]
    groups = broken.reread_tokens.groupby(broken.cause.fillna(NO_CAUSE).rename("cause"))
    table = pd.DataFrame({"breaks": groups.size(), "reread_tokens": groups.sum().astype(int)})
    return table.sort_values("reread_tokens", ascending=False).reset_index()


def costliest_breaks(turns: pd.DataFrame) -> pd.DataFrame:
    """Return the breaks that re-read most, each with the pause since its predecessor."""
    broken = turns[(turns.outcome == "break") & (turns.reread_tokens > 0)].nlargest(COSTLIEST, "reread_tokens")
    pause_s = broken.time_s - turns.time_s.to_numpy()[broken.predecessor.to_numpy(int)]
    columns = ["conversation", "time_s", "model", "prompt_tokens", "reread_tokens", "cause"]
    return broken[columns].assign(pause_s=pause_s).astype({"reread_tokens": int})
