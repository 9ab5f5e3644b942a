"""The one table of turns that recordings, hash traces and usage logs all yield. docs/traces.md defines its terms."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from labutils.traffic.depths import DEPTH_TOPS, depth_rows, is_big

COLUMNS = {
    "conversation": "object",
    "client": "object",
    "account": "object",
    "model": "object",
    "time_s": "float64",
    "predecessor": "Int64",  # a row number; NA for a start, and for a request with no conversation
    "prompt_tokens": "int64",
    "previous_tokens": "float64",
    "cached_tokens": "float64",  # NaN is unknown, never 0
    "reread_tokens": "float64",  # of the previous prompt: growth is not re-read
    "outcome": "object",  # start, append, break or unknown
    "cause": "object",
    "tools_changed": "boolean",
    "effort_changed": "boolean",
    "wait_s": "float64",
    "joules": "float64",
}


def turns_table(**columns: Any) -> pd.DataFrame:
    """Return one row a request. Only `prompt_tokens` is required, and a single value stands for a whole column.

    Where absent, `previous_tokens` follows from `predecessor`, `reread_tokens` from `cached_tokens`, and `outcome`
    from `reread_tokens`. Anything else is unknown.
    """
    if strange := columns.keys() - COLUMNS.keys():
        raise TypeError(f"the table of turns has no column {min(strange)!r}")
    rows = pd.RangeIndex(len(columns["prompt_tokens"]))

    def column(name: str, default: Any = None) -> pd.Series:
        values = columns.get(name, default)
        values = values.array if isinstance(values, pd.Series) else values  # by position, whatever its index
        values = np.full(len(rows), None) if values is None and COLUMNS[name] == "object" else values
        return pd.Series(values, index=rows, dtype=COLUMNS[name])

    turns = pd.DataFrame({name: column(name) for name in COLUMNS})
    follows = turns.predecessor.notna()
    before = turns.prompt_tokens.to_numpy()[turns.predecessor.fillna(0).to_numpy(int)]
    turns["previous_tokens"] = column("previous_tokens", before).where(follows)
    lost = np.minimum(turns.previous_tokens, turns.prompt_tokens) - turns.cached_tokens
    turns["reread_tokens"] = column("reread_tokens", lost.clip(lower=0)).where(follows)
    kind = np.select([~follows, turns.reread_tokens == 0, turns.reread_tokens > 0], [0, 1, 2], 3)
    turns["outcome"] = column("outcome", np.array(["start", "append", "break", "unknown"], object)[kind])
    return turns


def join_tables(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Return several tables as one. Conversations stay apart even where two tables give them the same name."""
    if len(tables) == 1:
        return tables[0]
    parts, offset = [], 0
    for number, part in enumerate(tables, 1):
        names = part.conversation.map(f"{{}}:{number}".format, na_action="ignore").astype(object)
        parts.append(part.assign(conversation=names, predecessor=part.predecessor + offset))
        offset += len(part)
    return pd.concat(parts, ignore_index=True) if parts else turns_table(prompt_tokens=[])


def depth_index(turns: pd.DataFrame) -> np.ndarray:
    """Return each request's place in DEPTHS."""
    return np.searchsorted(DEPTH_TOPS, turns.prompt_tokens)


def is_big_break(turns: pd.DataFrame) -> pd.Series:
    return is_big(turns.reread_tokens, turns.prompt_tokens)


def new_tokens(turns: pd.DataFrame) -> pd.Series:
    """Return what each pure append added; NaN for other requests."""
    return (turns.prompt_tokens - turns.previous_tokens).where(turns.outcome == "append")


def by_depth(turns: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each depth. `known` counts the follow-ups whose re-read is known, which rates divide by."""
    follows = turns.predecessor.notna()
    columns = [turns.prompt_tokens, turns.reread_tokens, new_tokens(turns)]
    return pd.DataFrame(depth_rows(*(column[follows].to_numpy(float) for column in columns)))
