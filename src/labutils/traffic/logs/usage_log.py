"""Reads a gateway's usage log, as CSV, TSV or JSON Lines, into the table of turns. docs/traces.md lists its columns."""

import csv
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from labutils.common import paths
from labutils.common.errors import LabError
from labutils.traffic.logs import spellings, turns
from labutils.traffic.logs.spellings import refuse

ROUNDING_TOKENS = 128  # providers cache whole blocks, so even a pure append re-reads up to one
HEADER_WITHIN = 30  # rows
# Headers are compared by their letters and digits alone. Where a log has two for one column, the earlier wins.
HEADERS = {
    "conversation": "conversation_id conversation x_nw_conversation_id session_id session thread_id thread chat_id",
    "time": "timestamp datetime start_time started_at created_at created request_time ts time_utc time time_s",
    "date": "date day",
    "prompt tokens": "prompt_tokens input_tokens tokens_prompt tokens_in prompt input",
    "cached tokens": "cached_tokens cached_prompt_tokens cached_input_tokens prompt_cache_hit_tokens "
    "cache_read_input_tokens cache_read_tokens cache_hit_tokens tokens_cached cached",
    "client": "client client_name agent harness app user_agent",
    "account": "account account_id customer customer_id user user_id team_id",
    "model": "model model_name model_id",
    "tool count": "tool_count tools_count num_tools n_tools tools",
    "effort": "effort reasoning_effort",
    "wait_s": "ttft_s ttft_seconds ttft_sec time_to_first_token_s wait_s ttft time_to_first_token",
    "wait_ms": "ttft_ms time_to_first_token_ms",
    "joules": "joules energy_joules energy_j",
}
REQUIRED = ("conversation", "time", "prompt tokens", "cached tokens")


@cache
def _bare(text: str) -> str:
    return re.sub(r"[\W_]", "", text).lower()


def _matched(headers: Iterable[Any]) -> dict[str, int]:
    """Return the place of each column that we know. Of usage.prompt_tokens, the last part is enough."""
    spelled = [(_bare(str(header)), _bare(str(header).rpartition(".")[2])) for header in headers]
    found = {}
    for column, synonyms in HEADERS.items():
        for synonym in reversed(synonyms.split()):
            if places := [place for place, forms in enumerate(spelled) if _bare(synonym) in forms]:
                found[column] = places[0]
    return found


def _head(path: Path) -> list[str]:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return [file.readline(1_000_000) for _ in range(HEADER_WITHIN)]


def _header(head: list[str]) -> tuple[int, str, dict[str, int]]:
    """Return the line and the separator that give most known columns, and those columns."""
    tried = [
        (number, separator, _matched(next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), [])))
        for number, line in enumerate(head)
        for separator in ",;\t|"
    ]
    return max(tried, key=lambda attempt: len(attempt[2]))


def _is_json(head: list[str]) -> bool:
    return "".join(head).lstrip().startswith("{")


def is_usage_log(path: str | Path) -> bool:
    path = paths.resolve(path)
    if not path.is_file():
        return False
    head = _head(path)
    if not _is_json(head):
        return path.suffix.lower() in (".csv", ".tsv") or len(_header(head)[2]) >= 3
    for line in head:
        with suppress(msgspec.DecodeError):
            first = msgspec.json.decode(line, type=dict[str, Any])
            return "request" not in first and len(_matched(_flat([first]))) >= 2
    return False


def _flat(records: list[Any]) -> pd.DataFrame:
    """Return records as a table, in which nested objects become dotted columns and a list becomes its length."""
    table = pd.DataFrame(records, dtype=object)
    for name in list(table):
        cells = table[name].tolist()
        kinds = set(map(type, cells))
        if dict in kinds:
            inner = _flat([cell if isinstance(cell, dict) else {} for cell in cells])
            table = pd.concat([table.drop(columns=name), inner.add_prefix(f"{name}.")], axis="columns")
        elif list in kinds:
            table[name] = np.array([len(cell) if isinstance(cell, list) else cell for cell in cells], object)
    return table


def _json_cells(path: Path) -> pd.DataFrame:
    decode, parts, done = msgspec.json.Decoder(dict[str, Any]).decode, [], 0
    with path.open(encoding="utf-8-sig") as file:
        while lines := list(islice(file, 20_000)):
            records: list[dict[str, Any]] = []
            try:
                records.extend({} if line.isspace() else decode(line) for line in lines)
            except msgspec.DecodeError as error:
                row = done + len(records) + 1
                raise LabError(f"row {row} is not a JSON object ({error}). Repair it, or delete it.") from None
            table, done = _flat(records), done + len(lines)
            parts.append(table[[name for name in table if _matched([name])]])
    table = pd.concat(parts).set_axis(range(1, done + 1))
    places = _matched(table)
    return table.iloc[:, list(places.values())].set_axis(list(places), axis="columns")


def _csv_cells(path: Path, head: list[str]) -> tuple[pd.DataFrame, str]:
    above, separator, places = _header(head)
    if not places:
        return pd.DataFrame(), separator
    with path.open(encoding="utf-8-sig") as file:
        for _ in range(above):
            file.readline()
        try:
            options = {"na_filter": False, "skip_blank_lines": False, "skipinitialspace": True}
            table = pd.read_csv(file, sep=separator, header=None, dtype=object, **options)
        except pd.errors.ParserError as error:
            if line := re.search(r"in line (\d+), saw", str(error)):
                fault = f"row {int(line[1]) + above} has more cells than the header. Put values with {separator!r} in"
                raise LabError(f"{fault} double quotes.") from None
            raise LabError("a quoted cell never ends. Export the log again.") from None
    table.index += above + 1
    cells = table.iloc[1:, list(places.values())].set_axis(list(places), axis="columns")
    return cells, separator


def _block(cached: np.ndarray, prompt: np.ndarray) -> int:
    """Return the step in which a model's cached counts move, if they are enough to tell and its prompts do not share
    it.
    """
    counts = pd.unique(cached[cached > 0]).astype(int)
    step = int(np.gcd.reduce(counts))
    return step if len(counts) >= 8 and np.mean(prompt % step > 0) > 0.5 else 1


def _predecessors(thread: np.ndarray, time_s: np.ndarray, prompt: np.ndarray, cached: np.ndarray) -> np.ndarray:
    """Return each request's predecessor, or -1. Within one tick of the log's clock, the shorter prompt came first."""
    order, before = np.lexsort((cached, prompt, time_s, thread)), np.full(len(thread), -1)
    earlier, later = order[:-1], order[1:]
    same_thread: np.ndarray = thread[earlier] == thread[later]
    before[later[same_thread]] = earlier[same_thread]
    return before


def _turns(cells: pd.DataFrame, point_is_usual: bool) -> pd.DataFrame:
    blank = cells
    for name in cells:
        blank = blank[pd.isna(spellings.read_words(blank[name]))]
    cells = cells.drop(blank.index)
    if "date" in cells and ("time" not in cells or ":" in "".join(map(str, cells.date[:1]))):
        cells["time"] = cells.date
    elif "date" in cells and re.match(r"\s*\d\d?:", "".join(map(str, cells.time[:1]))):
        cells["time"] = cells.date.map(str) + " " + cells.time.map(str)
    if missing := [name for name in REQUIRED if name not in cells]:
        known = ", ".join(HEADERS[missing[0]].split()[:3])
        raise LabError(f"no column gives the {missing[0]}. Name it one of: {known}.")
    if cells.empty:
        raise LabError("there is no request under the header.")

    def number(name: str, whole: bool) -> np.ndarray:
        return (
            spellings.read_numbers(cells[name], whole, point_is_usual) if name in cells else np.full(len(cells), np.nan)
        )

    text = {
        name: spellings.read_words(cells[name])
        for name in ("conversation", "client", "account", "model")
        if name in cells
    }
    prompt, cached = number("prompt tokens", True), number("cached tokens", True)
    for name, bad, fault in [
        ("conversation", pd.isna(text["conversation"]), "but every request needs one. Fill it in, or delete the row."),
        ("prompt tokens", ~(prompt <= 10**9), "but every request needs a count. Fill it in, or delete the row."),
        ("cached tokens", cached > prompt, "above the prompt tokens. Those must count the whole input, cached or not."),
    ]:
        if bad.any():
            refuse(cells[name], bad, fault)

    # Two accounts may use one id, and a cache belongs to one model: a title from a small model breaks nothing.
    keys = {name: pd.factorize(text[name])[0] + 1 for name in ("conversation", "account", "model") if name in text}
    thread = np.ravel_multi_index(list(keys.values()), [key.max() + 1 for key in keys.values()])
    time_s, *others = spellings.read_times(cells.time, point_is_usual)
    before = _predecessors(thread, time_s, prompt, cached)
    for other in others:
        if (other == time_s).all():
            continue
        moved = _predecessors(thread, other, prompt, cached) != before
        if moved.any():
            fault = "where day and month could be either way round, and that reorders a conversation."
            refuse(cells.time, moved & (other != time_s), f"{fault} Write dates as 2026-10-31.")

    allowance = np.full(len(cells), ROUNDING_TOKENS)
    for rows in cells.groupby(keys.get("model", np.zeros(len(cells)))).indices.values():
        allowance[rows] = max(ROUNDING_TOKENS, _block(cached[rows], prompt[rows]))
    lost = np.minimum(prompt[before], prompt) - cached
    kind = np.select([before < 0, np.isnan(cached), prompt[before] - cached <= allowance], [0, 1, 2], 3)

    def changed(values: np.ndarray) -> Any:
        return pd.arrays.BooleanArray(
            values != values[before], pd.isna(values) | pd.isna(values[before]) | (before < 0)
        )

    effort = spellings.read_words(cells.effort, fold=True) if "effort" in cells else np.full(len(cells), None)
    return turns.turns_table(
        **text,
        time_s=time_s,
        predecessor=pd.arrays.IntegerArray(before, before < 0),
        prompt_tokens=prompt.astype(int),
        cached_tokens=cached,
        reread_tokens=np.where(lost <= allowance, 0, lost),
        outcome=np.array(["start", "unknown", "append", "break"], object)[kind],
        tools_changed=changed(number("tool count", True)),
        effort_changed=changed(effort),
        wait_s=number("wait_s", False) if "wait_s" in cells else number("wait_ms", False) / 1000,
        joules=number("joules", False),
    )


def read_usage_log(path: str | Path) -> pd.DataFrame:
    """Return the table of turns, with the cached tokens that the provider reported."""
    try:
        head = _head(Path(path))
        if _is_json(head):
            return _turns(_json_cells(Path(path)), point_is_usual=True)
        cells, separator = _csv_cells(Path(path), head)
        return _turns(cells, point_is_usual=separator == ",")
    except UnicodeDecodeError:
        raise LabError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from None
    except OSError as error:
        raise LabError(f"{path} cannot be read: {error.strerror}.") from None
    except LabError as error:
        raise LabError(f"{path}: {error}") from None
