"""Reads the exports of providers and gateways, and links their rows by conversation and time. See docs/traces.md."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from labutils.common.errors import LabError
from labutils.traffic.logs.usage import spellings
from labutils.traffic.logs.usage.cells import HEADERS, PROMPT_COLUMNS, Cells, csv_cells, json_cells
from labutils.traffic.logs.usage.follow_ups import CUT_OFF, NO_TOKENS, Notices, turns_of_usage
from labutils.traffic.logs.usage.spellings import refuse

_FAILED = r"^[45]\d\d\b|err|fail|timed?.?out|cancel|abort|limit|denied|reject"
_NO_NAME = {
    *spellings.UNKNOWN,
    "unknown",
    "empty",
    "blank",
    "not set",
    "missing",
    "0" * 8 + "-0000" * 3 + "-" + "0" * 12,
}
_THREAD = ["conversation", "account", "model"]  # two accounts may use one id, and a cache belongs to one model
_OTHER_TIMES = ["second_time_s", "third_time_s"]  # with day, month and year in another order
_IDENTITY = [*_THREAD, "time_s", "prompt_tokens", "cached_tokens"]


def read_exports(files: Sequence[tuple[Path, bool]], notices: Notices) -> pd.DataFrame:
    """Return the table of turns for these files together. Each comes with whether it is JSON."""
    parts = [_rows_of(path, is_json, notices).assign(file=index) for index, (path, is_json) in enumerate(files)]
    rows = pd.concat(parts).rename_axis("row").reset_index()
    if rows.empty:
        raise LabError(f"{files[0][0]}: there is no request with tokens under the header.")
    # Rows that differ only in their request ids are different requests.
    repeated = (
        rows.duplicated([*_IDENTITY, "request"] if rows.request.notna().all() else _IDENTITY) & rows.time_s.notna()
    )
    notices.left_out("repeated another row, as in exports that overlap", repeated.sum())
    rows = rows[~repeated].reset_index(drop=True)

    before = _predecessors(rows, rows.time_s)
    for name in _OTHER_TIMES:
        differs = (rows[name] - rows.time_s).abs() > 0
        if differs.any() and (moved := differs & (_predecessors(rows, rows[name]) != before)).any():
            first = rows[moved].iloc[0]
            raise LabError(
                f"{files[first.file][0]}: row {first.row}, time: day and month could be either way round, and that "
                "reorders a conversation. Write dates as 2026-10-31."
            )
    notices.count(
        "Requests that name no conversation, and so count only towards the totals", rows.conversation.isna().sum()
    )
    joined = rows.conversation[(before >= 0) & (rows.file.to_numpy()[before] != rows.file)]
    notices.count("Conversations with one id in several files, which were joined", joined.nunique())
    rows["cached_tokens"] = _with_blanks_explained(rows, before, notices)
    return turns_of_usage(rows, before)


def _rows_of(path: Path, is_json: bool, notices: Notices) -> pd.DataFrame:
    try:
        cells = json_cells(path) if is_json else csv_cells(path)
        notices.left_out(CUT_OFF, cells.cut_off)
        return _rows(cells, notices)
    except UnicodeDecodeError:
        raise LabError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from None
    except LabError as error:
        raise LabError(f"{path}: {str(error).removeprefix(f'{path} ')}") from None


def _rows(cells: Cells, notices: Notices) -> pd.DataFrame:
    table = cells.table = _with_one_time(_without_empty_rows(cells.table))
    needed = {"prompt tokens": PROMPT_COLUMNS, "cached tokens": ("cached tokens", "cache reads")}
    for name, sources in (needed | ({"time": ("time",)} if "conversation" in table else {})).items():
        if not any(source in table for source in sources):
            raise LabError(f"no column gives the {name}. Name it one of: {', '.join(HEADERS[name].split()[:3])}.")

    prompt, cached = _token_counts(cells)
    failed = _words(table, "status", fold=True).fillna("").str.contains(_FAILED).to_numpy()
    failed = failed & ~(cached > 0)  # one that got as far as a hit is evidence like any other
    empty = (prompt == 0) | (np.isnan(prompt) & ~(cached > 0))
    notices.left_out("had the status of a failed request", failed.sum())
    notices.left_out(NO_TOKENS, (empty & ~failed).sum())
    kept = ~(failed | empty)
    table = cells.table = table[kept]
    prompt, cached = prompt[kept], cached[kept]
    for name, bad, fault in [
        ("prompt tokens", ~(prompt <= 10**9), "every request needs a count. Fill it in, or delete the row."),
        ("cached tokens", cached > prompt, "it is above the prompt tokens, which must count cached ones too."),
    ]:
        if bad.any():
            refuse(pd.Series(index=table.index, name=name), bad, fault)

    rows = pd.DataFrame({"prompt_tokens": prompt.astype(int), "cached_tokens": cached}, table.index)
    for name in ("conversation", "client", "account", "model", "request"):
        rows[name] = _words(table, name)
    names = rows.conversation.dropna().unique()
    rows["conversation"] = rows.conversation.mask(
        rows.conversation.isin([name for name in names if name.lower().strip("<>[](){}'") in _NO_NAME])
    )
    rows["effort"], rows["tool_count"] = _words(table, "effort", fold=True), _numbers(cells, "tool count", whole=True)
    rows["wait_s"] = _numbers(cells, "wait (s)") if "wait (s)" in table else _numbers(cells, "wait (ms)") / 1000
    rows["joules"] = _numbers(cells, "joules")
    times = (
        spellings.read_times(table.time, cells.point_is_usual)
        if "time" in table and len(table)
        else [np.full(len(table), np.nan)]
    )
    for index, name in enumerate(["time_s", *_OTHER_TIMES]):
        rows[name] = times[min(index, len(times) - 1)]
    return rows


def _words(table: pd.DataFrame, name: str, fold: bool = False) -> pd.Series:
    return pd.Series(spellings.read_words(table[name], fold) if name in table else None, table.index, object)


def _numbers(cells: Cells, name: str, whole: bool = False) -> np.ndarray:
    if name not in cells.table:
        return np.full(len(cells.table), np.nan)
    return spellings.read_numbers(cells.table[name], whole, cells.point_is_usual)


def _without_empty_rows(table: pd.DataFrame) -> pd.DataFrame:
    blank = table
    for name in table:
        blank = blank[pd.isna(spellings.read_words(blank[name]))]
    return table.drop(blank.index)


def _with_one_time(table: pd.DataFrame) -> pd.DataFrame:
    if "date" in table and ("time" not in table or ":" in "".join(map(str, table.date[:1]))):
        return table.assign(time=table.date)
    if "date" in table and re.match(r"\s*\d\d?:", "".join(map(str, table.time[:1]))):
        return table.assign(time=table.date.map(str) + " " + table.time.map(str))
    return table


def _token_counts(cells: Cells) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's whole prompt and its cached part, whichever API's names the row has."""
    prompt, given, uncached, cached, reads, writes = (
        _numbers(cells, name, whole=True) for name in (*PROMPT_COLUMNS, "cached tokens", "cache reads", "cache writes")
    )
    cached = np.where(np.isnan(cached), reads, cached)
    beside = np.nan_to_num(cached) + np.nan_to_num(writes)
    anthropic = np.isnan(prompt) & ~np.isnan(given) & (np.nan_to_num(reads) + np.nan_to_num(writes) > 0)
    if anthropic.any() and _counts_cache_apart(given[anthropic], beside[anthropic], cells.is_reply_shaped):
        given = np.where(anthropic, given + beside, given)
    prompt = np.where(np.isnan(prompt), uncached + beside, prompt)
    return np.where(np.isnan(prompt), given, prompt), cached


def _counts_cache_apart(given: np.ndarray, in_cache: np.ndarray, is_reply_shaped: bool) -> bool:
    """Return whether `input_tokens` leaves out the cache's reads and writes, as Anthropic's API does."""
    if is_reply_shaped or (in_cache > given).any():
        return True
    if np.median(in_cache / given) > 0.8:  # always just under the input, and never over it
        return False
    raise LabError(
        "the input tokens may or may not include the cached ones. Name that column prompt_tokens if they do, and "
        "uncached_input_tokens if they do not."
    )


def _predecessors(rows: pd.DataFrame, time_s: pd.Series) -> np.ndarray:
    """Return each request's predecessor, or -1. Within one tick of the log's clock, the shorter prompt came first."""
    thread = rows.groupby(_THREAD, dropna=False, sort=False).ngroup().to_numpy()
    order, before = np.lexsort((rows.cached_tokens, rows.prompt_tokens, time_s, thread)), np.full(len(rows), -1)
    earlier, later = order[:-1], order[1:]
    linked = (thread[earlier] == thread[later]) & rows.conversation.notna().to_numpy()[later]
    before[later[linked]] = earlier[linked]
    return before


def _with_blanks_explained(rows: pd.DataFrame, before: np.ndarray, notices: Notices) -> pd.Series:
    """Return the cached tokens, with 0 where a blank means a miss, and NaN where a 0 means no count."""
    cached = rows.cached_tokens.copy()
    if not (cached > 0).any() and len(rows) > 1:
        notices.not_reported(len(rows))
        return cached * np.nan
    notices.count(
        "Models with 0 cached tokens in every row. Either they cache nothing, or their provider gives no count",
        (cached.groupby(rows.model).max() == 0).sum(),
    )
    is_start = (before < 0) & rows.conversation.notna()
    for members in rows.groupby(["file", "model"], dropna=False).indices.values():
        own, starts = cached.iloc[members], is_start.iloc[members]
        # A server that writes no 0 at all, and nothing for most first requests, leaves a miss blank.
        if (own > 0).any() and not (own == 0).any() and own[starts].isna().mean() > 0.5:
            notices.count(
                "Blank cached counts were read as misses, since their log has no 0 and leaves first requests blank",
                own.isna().sum(),
            )
            cached.iloc[members] = own.fillna(0)
    notices.count(
        "Requests with a blank cached count are in no rate. If your server leaves a miss blank, write 0 there, as the "
        "rates are then too good",
        cached.isna().sum(),
    )
    return cached
