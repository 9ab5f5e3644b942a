"""Article 2's production analysis over a table of turns. Every measure is a ratio of sums over conversations."""

import math
import operator
from collections.abc import Iterator
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd

from labutils.analysis.cost_model import CostModel
from labutils.stats import Estimate
from labutils.traffic.depths import DEPTHS
from labutils.traffic.logs.resampling import Resampled, add_up
from labutils.traffic.logs.turns import depth_index, is_big_break, new_tokens

SMALL_BREAK = 5_000
MAX_CLIENTS = 8
DEEP = DEPTHS[-1]
_AGENTS = {"dsh": r"deepseek[-_ ]?harness|dsh(?![a-z])", "rivals": r"open[-_ ]?code|pi(?![a-z])"}

# By key, a claim's id where there is one: the wording, the unit, and the sums for Resampled.ratio.
MEASURES = {
    "uncached": ("Input not cached", "%", "uncached", "input"),
    "breaks": ("Follow-ups that break", "%", "breaks", "judged"),
    "breaks-small": (f"Breaks that re-read at most {SMALL_BREAK:,} tokens", "%", "small", "sized"),
    "depth-rate": ("Big breaks among follow-ups past 128k", "%", f"big {DEEP}", f"known {DEEP}"),
    "depth-share": ("Big breaks' share of tokens re-read past 128k", "%", "deep big re-read", "deep re-read"),
    "big-reread": ("Mean re-read of a big break past 128k", "tokens", "deep big re-read", f"big {DEEP}"),
    "wait": ("Mean wait past 128k, big break ÷ append", "×", "big wait", "big timed", "append wait", "append timed"),
    "changed": ("Follow-ups that break, with a change of tools or effort", "%", "changed breaks", "changed"),
    "steady": ("Follow-ups that break, with neither change", "%", "steady breaks", "steady"),
    "change-risk": ("Break rate, with a change ÷ without", "×", "changed breaks", "changed", "steady breaks", "steady"),
    "change-cost": ("Previous prompt re-read after a change", "%", "changed re-read", "changed previous"),
    "unexplained": ("Re-read tokens that follow neither change", "%", "steady re-read", "watched re-read"),
    "tool-turns": ("Tool changes' share of follow-ups", "%", "retooled", "seen"),
    "tool-tokens": ("Tool changes' share of re-read tokens", "%", "retooled re-read", "seen re-read"),
    "tool-change-share": (
        "Their token share ÷ their turn share",
        "×",
        "retooled re-read",
        "seen re-read",
        "retooled",
        "seen",
    ),
    "accounts": ("Tool changes' re-read in the top three accounts", "%", "top accounts", "all accounts"),
    "energy": ("Mean energy at 40k to 60k tokens, miss ÷ hit", "×", "miss joules", "miss", "hit joules", "hit"),
    "break-rate": ("Break rate, OpenCode and Pi ÷ deepseek-harness", "×", "rivals broke", "rivals", "dsh broke", "dsh"),
}


def _terms(turns: pd.DataFrame, conversation: np.ndarray) -> Iterator[dict[str, Any]]:
    """Yield what each request adds to each sum. A denominator counts only requests whose numerator is known."""
    prompt, cached, reread, new = turns.prompt_tokens, turns.cached_tokens, turns.reread_tokens, new_tokens(turns)
    counted, uncached, known, big = prompt.where(cached.notna()), prompt - cached, reread.notna(), is_big_break(turns)
    broke, appended, bucket = turns.outcome.isin(["break"]), new.notna(), depth_index(turns)
    judged, deep = broke | appended, bucket == DEPTHS.index(DEEP)
    yield {"requests": np.ones(len(turns)), "input": counted, "uncached": uncached, "judged": judged, "breaks": broke}
    yield {"sized": broke & known, "small": broke & (reread <= SMALL_BREAK)}
    yield {"forgiven": appended & (turns.previous_tokens - cached >= 64)}

    for index, label in enumerate(DEPTHS):
        yield {f"known {label}": known & (bucket == index), f"big {label}": big & (bucket == index)}
    yield {"deep re-read": reread * deep, "deep big re-read": reread * (big & deep)}
    yield {"deep new": new * deep, "deep appends": appended & deep}
    pause_s = turns.time_s - turns.time_s.to_numpy()[turns.predecessor.fillna(0).to_numpy(int)]
    for name, rows in {"soon": pause_s <= 300, "late": pause_s > 3600}.items():
        yield {name: rows & deep & known, f"{name} big": rows & deep & big}
    for name, rows in {"big": big & deep, "append": appended & deep}.items():
        yield {f"{name} wait": turns.wait_s * rows, f"{name} timed": turns.wait_s.notna() & rows}

    length = np.bincount(conversation, turns.conversation.notna())  # 0 for the requests that name none
    short, long = np.quantile(length[length > 0], [1 / 3, 2 / 3]) if length.any() else (0, 0)
    for name, third in {"short": (length <= short) & (length > 0), "long": (length >= long) & (length > short)}.items():
        yield {f"{name} cached": cached * third[conversation], f"{name} input": counted * third[conversation]}

    tools, effort = (turns[name].to_numpy(bool, na_value=False) for name in ("tools_changed", "effort_changed"))
    changed, watched = tools | effort, turns.tools_changed.notna() | turns.effort_changed.notna()
    for name, rows in {"changed": judged & changed, "steady": judged & watched & ~changed}.items():
        yield {name: rows, f"{name} breaks": rows & broke, f"{name} re-read": reread * rows}
    yield {"changed previous": turns.previous_tokens * (known & changed), "watched re-read": reread * watched}
    for name, rows in {"retooled": known & tools, "seen": known & turns.tools_changed.notna()}.items():
        yield {name: rows, f"{name} re-read": reread * rows}
    if turns.account.nunique() > 3:
        top = reread[tools].groupby(turns.account[tools]).sum().nlargest(3).index
        yield {"top accounts": reread * (tools & turns.account.isin(top))}
        yield {"all accounts": reread * (tools & turns.account.notna())}

    metered = turns.joules.notna() & prompt.between(40_000, 60_000)
    commonest = turns.model[metered].mode()
    if len(commonest):  # two models can differ more than a hit and a miss
        metered &= turns.model.isin(commonest[:1])
    for name, rows in {"miss": cached < 0.1 * prompt, "hit": cached > 0.9 * prompt}.items():
        yield {name: metered & rows, f"{name} joules": turns.joules * (metered & rows)}

    client, names = pd.factorize(turns.client, sort=True)
    for name, pattern in _AGENTS.items():
        rows = np.isin(client, np.flatnonzero(names.astype(str).str.match(pattern, case=False)))
        yield {name: rows & judged, f"{name} broke": rows & broke}
    for index in np.argsort(-np.bincount(client[client >= 0]), kind="stable")[:MAX_CLIENTS].tolist():
        parts = {"input": counted, "uncached": uncached, "judged": judged, "breaks": broke}
        yield {f"{name} of {names[index]}": values * (client == index) for name, values in parts.items()}


def conversation_sums(turns: pd.DataFrame) -> pd.DataFrame:
    """Return all the sums that the measures need, with a row for each conversation and none of their names."""
    conversation = pd.factorize(turns.conversation, sort=True, use_na_sentinel=False)[0]
    return add_up(conversation, _terms(turns, conversation))


def _client_range(shares: list[Estimate]) -> Estimate:
    """Return the highest share ÷ the lowest, with an interval that allows for every pair at once.

    A resampled highest ÷ lowest would exceed 1 even for equal clients.
    """
    sure = [share for share in shares if share.low > 0]
    values, lows, highs = np.log([(s.value, s.low or np.nan, s.high) for s in (sure if len(sure) > 1 else shares)]).T
    gaps, errors = np.subtract.outer(values, values), (highs - lows) / (2 * 1.96)
    # A client that happened to see few breaks also looks too steady, so a pair shares the larger of its errors.
    margins = NormalDist().inv_cdf(1 - 0.025 / math.comb(len(values), 2)) * 2**0.5 * np.maximum.outer(errors, errors)
    np.fill_diagonal(margins, 0)
    low, high = math.exp((gaps - margins).max()), math.exp((gaps + margins).max())
    return Estimate(math.exp(gaps.max()), low, high, shares[0].n, "95% interval")


def measures_table(fleet: Resampled) -> pd.DataFrame:
    """Return the measures that the data allows, by key. `low` and `high` are NaN where conversations are too few."""
    found = {key: (wording, unit, fleet.ratio(*names)) for key, (wording, unit, *names) in MEASURES.items()}
    gap = fleet.ratio("long cached", "long input", "short cached", "short input", compare=operator.sub)
    found["longer-is-higher"] = ("Hit rate, longest third of conversations − shortest", "%", gap)
    clients = [name.removeprefix("input of ") for name in fleet.sums if name.startswith("input of ")]
    if len(clients) > 1:
        shares = [fleet.ratio(f"uncached of {client}", f"input of {client}") for client in clients]
        for number, (client, share) in enumerate(zip(clients, shares, strict=True), 1):
            rate = fleet.ratio(f"breaks of {client}", f"judged of {client}")
            found[f"uncached-{number}"] = (f"Input not cached: {client}", "%", share)
            found[f"breaks-{number}"] = (f"Follow-ups that break: {client}", "%", rate)
        shares = [share for share in shares if share.value > 0]
        if len(shares) > 1:
            found["uncached-range"] = ("Input not cached, highest client ÷ lowest", "×", _client_range(shares))
    rows = [(key, wording, e.value, e.low, e.high, unit, e.n) for key, (wording, unit, e) in found.items()]
    table = pd.DataFrame(rows, columns=["key", "measure", "value", "low", "high", "unit", "conversations"])
    return table.dropna(subset="value").reset_index(drop=True)


def overall_measures(turns: pd.DataFrame) -> pd.DataFrame:
    """Return the columns `measure`, `value`, `low`, `high` and `unit`. A share runs from 0 to 1, with the unit "%"."""
    return measures_table(Resampled(conversation_sums(turns))).drop(columns=["key", "conversations"])


def estimate_of(found: pd.DataFrame | None, key: str) -> Estimate | None:
    """Return one row of `measures_table`, if the data gave it."""
    for row in [] if found is None else found[found.key == key].itertuples():
        return Estimate(float(row.value), float(row.low), float(row.high), int(row.conversations), "95% interval")
    return None


def workload(turns: pd.DataFrame) -> pd.DataFrame:
    """Return the sums that any cost model needs, by kind of request and narrow band of prompt length."""
    turns = turns[turns.cached_tokens.notna()]
    n, k = turns.prompt_tokens.astype(float), turns.cached_tokens
    kinds = [turns.outcome == "start", turns.outcome == "append", is_big_break(turns)]
    kind = np.select(kinds, ["first request", "pure append", "big break"], "other break")
    terms = pd.DataFrame({"kind": kind, "requests": 1, "read": n - k, "squares": n**2 - k**2, "sent": n})
    bands = terms.groupby(["kind", np.ceil(8 * np.log2(n + 1)).rename("band")])
    return bands.sum().assign(longest=bands.sent.max()).reset_index().drop(columns="band")


def predicted_waits(work: pd.DataFrame, cost: CostModel) -> pd.DataFrame:
    """Return the waits by kind of request. A band that reaches past the model's longest prompt is extrapolated."""
    seconds = cost.a * work.requests + cost.b * work.read + cost.c * work.squares + cost.d * work.sent
    waits = work.assign(predicted_s=seconds, extrapolated_s=seconds * (work.longest > cost.longest))
    return waits.groupby("kind")[["requests", "predicted_s", "extrapolated_s"]].sum()
