"""Judges each follow-up of a usage log by its counts, and keeps account of the rows that could not be used."""

from collections import Counter
from typing import Any

import numpy as np
import pandas as pd

from labutils.traffic.logs import turns
from labutils.traffic.logs.names import program_name

ROUNDING_TOKENS = 128  # providers cache whole blocks, so even a pure append re-reads up to one
ENOUGH_COUNTS = 8  # to tell the size of a block
IDLE_S = 300  # Anthropic's cache and Ollama's model both last five minutes by default
NO_TOKENS = "had no tokens, like a request that failed or was aborted"
CUT_OFF = "ended the file and seemed cut off"


class Notices:
    """What a reader must know about the logs. They hold counts and our own words, so a report may print them."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def count(self, what: str, count: Any) -> None:
        self._counts[what] += int(count)

    def left_out(self, why: str, count: Any) -> None:
        self.count(f"Rows left out because they {why}", count)

    def not_reported(self, count: Any) -> None:
        self.count(
            "Requests whose cached tokens were not reported. The log has 0 throughout, as it does on a server that "
            "gives no count (such as Ollama before 0.33.3), so it cannot show whether their cache worked",
            count,
        )

    @property
    def lines(self) -> list[str]:
        counted = []
        for text, count in self._counts.items():
            what, stop, rest = text.partition(". ")
            if count:
                counted.append(f"{what}: {count:,}. {rest}." if stop else f"{what}: {count:,}.")
        return counted


def _block(cached: np.ndarray, prompt: np.ndarray) -> int:
    """Return the step in which a model's cached counts move, if there are enough to tell and its prompts do not."""
    counts = pd.unique(cached[cached > 0]).astype(int)
    step = int(np.gcd.reduce(counts))
    return step if len(counts) >= ENOUGH_COUNTS and np.mean(prompt % step > 0) > 0.5 else 1


def _allowance(rows: pd.DataFrame, before: np.ndarray) -> np.ndarray:
    """Return for each request the tokens that rounding to the provider's blocks can leave uncached."""
    prompt, cached = rows.prompt_tokens.to_numpy(), rows.cached_tokens.to_numpy(float)
    model, conversation = (pd.factorize(rows[name], use_na_sentinel=False)[0] for name in ("model", "conversation"))
    allowance = np.full(len(rows), ROUNDING_TOKENS)
    for members in rows.groupby(model).indices.values():
        allowance[members] = max(ROUNDING_TOKENS, _block(cached[members], prompt[members]))

    # OpenAI's newer models count their steps from a place that differs between conversations.
    moves = (before >= 0) & (cached > cached[before]) & (cached[before] > 0)

    def share(happened: np.ndarray, group: np.ndarray) -> np.ndarray:
        seen = np.bincount(group, moves)
        shares = np.bincount(group, moves & happened) / np.maximum(seen, 1)
        return np.where(seen >= ENOUGH_COUNTS, shares, np.nan)[group]

    for step in (256, 512, 1_024, 2_048):
        in_step = ((cached - cached[before]) % step == 0) & (prompt % step > 0)
        own = share(in_step, conversation)
        fits = np.where(np.isnan(own), share(in_step, model), own) >= 0.7
        allowance[fits] = np.maximum(allowance[fits], step + ROUNDING_TOKENS)
    return allowance


def turns_of_usage(rows: pd.DataFrame, before: np.ndarray) -> pd.DataFrame:
    """Return the table of turns. `before` has each row's predecessor, or -1. `logged` is an agent's own reason."""
    prompt, cached = rows.prompt_tokens.to_numpy(), rows.cached_tokens.to_numpy(float)
    allowance = _allowance(rows, before)
    lost = np.minimum(prompt[before], prompt) - cached
    unlinked = rows.conversation.isna().to_numpy()
    kind = np.select([unlinked, before < 0, np.isnan(cached), prompt[before] - cached <= allowance], [1, 0, 1, 2], 3)
    outcome = np.array(["start", "unknown", "append", "break"], object)[kind]

    def changed(name: str) -> Any:
        values = pd.factorize(rows[name])[0] if name in rows else np.full(len(rows), -1)
        return pd.arrays.BooleanArray(values != values[before], (values < 0) | (values[before] < 0) | (before < 0))

    tools_changed, effort_changed = changed("tool_count"), changed("effort")
    time_s = rows.time_s.to_numpy()
    cause = np.full(len(rows), None)
    cause[time_s - time_s[before] > IDLE_S] = "idle"
    for name, happened in [("effort change", effort_changed), ("tool change", tools_changed)]:
        cause[happened.to_numpy(bool, na_value=False)] = name
    if "logged" in rows:
        cause = np.where(rows.logged.notna(), rows.logged, cause)
    cause[changed("model").to_numpy(bool, na_value=False)] = "model change"
    cause[outcome != "break"] = None

    programs = {client: program_name(client) for client in rows.client.dropna().unique()}
    return turns.turns_table(
        **{name: rows[name] for name in ("conversation", "account", "model", "wait_s", "joules") if name in rows},
        client=rows.client.map(programs),
        time_s=time_s,
        predecessor=pd.arrays.IntegerArray(before, before < 0),
        prompt_tokens=prompt,
        cached_tokens=cached,
        reread_tokens=np.where(lost <= allowance, 0, lost),
        outcome=outcome,
        cause=cause,
        tools_changed=tools_changed,
        effort_changed=effort_changed,
    )
