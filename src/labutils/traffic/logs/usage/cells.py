"""Finds the columns that we know in a CSV, TSV or JSON export, and returns their cells as they are spelled."""

import csv
import io
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from labutils.common.errors import LabError
from labutils.traffic.record import json_files

HEADER_WITHIN = 30  # rows
# Headers are compared by their letters and digits alone. Where a log has two for one column, the earlier wins.
HEADERS = {
    "conversation": "conversation_id conversation x_nw_conversation_id session_id session thread_id thread chat_id",
    "time": "timestamp datetime start_time started_at created_at created request_time ts time_utc time time_s",
    "date": "date day",
    "prompt tokens": "prompt_tokens tokens_prompt prompt_token_count prompt",
    "input tokens": "input_tokens tokens_in input",  # with Anthropic's names, this leaves out the next two
    "cache reads": "cache_read_input_tokens cache_read_tokens cache_read",
    "cache writes": "cache_creation_input_tokens cache_creation_tokens cache_write_tokens cache_write",
    "uncached tokens": "uncached_input_tokens uncached_tokens",
    "cached tokens": "cached_tokens cached_prompt_tokens cached_input_tokens prompt_cache_hit_tokens "
    "cache_hit_tokens tokens_cached cached_content_token_count cached",
    "request": "request_id generation_id response_id",
    "status": "status_code http_status status",
    "client": "client client_name agent harness app app_name user_agent",
    "account": "account account_id customer customer_id user user_id team_id",
    "model": "model model_name model_id model_permaslug",
    "tool count": "tool_count tools_count num_tools n_tools tools",
    "effort": "effort reasoning_effort",
    "wait (s)": "ttft_s ttft_seconds ttft_sec time_to_first_token_s wait_s ttft time_to_first_token",
    "wait (ms)": "ttft_ms time_to_first_token_ms",
    "joules": "joules energy_joules energy_j",
}
PROMPT_COLUMNS = ("prompt tokens", "input tokens", "uncached tokens")
_COUNTS = (*PROMPT_COLUMNS, "cache reads", "cache writes", "cached tokens")
_TEXT_OR_COUNT = ("input", "prompt")  # a column with such a name may hold the prompt itself


@dataclass
class Cells:
    table: pd.DataFrame  # its index holds the row numbers that the user sees
    point_is_usual: bool = True
    is_reply_shaped: bool = False  # its counts stand in a `usage` object, as an API gave them
    cut_off: int = 0  # rows


@cache
def _bare(text: str) -> str:
    return re.sub(r"[\W_]", "", text).lower()


def matched(headers: Iterable[Any]) -> dict[str, list[int]]:
    """Return the places of each column that we know, the best first. The last part of a dotted name is enough."""
    spelled = [(_bare(str(header)), _bare(str(header).rpartition(".")[2])) for header in headers]
    found: dict[str, list[int]] = {}
    for column, synonyms in HEADERS.items():
        places = [place for name in synonyms.split() for place, forms in enumerate(spelled) if _bare(name) in forms]
        if places:
            found[column] = places
    return found


def find_header(head: bytes) -> tuple[int, str, list[str]]:
    """Return the line and the separator that give most known columns, and that line's cells."""
    lines = re.split(r"\r\n?|\n", head.decode("utf-8-sig", "replace").replace("\0", ""), maxsplit=HEADER_WITHIN)
    tried = [
        (number, separator, next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), []))
        for number, line in enumerate(lines[:HEADER_WITHIN])
        for separator in ",;\t|"
    ]
    return max(tried, key=lambda attempt: len(matched(attempt[2])))


def flat(records: list[Any]) -> pd.DataFrame:
    """Return records as a table, in which nested objects become dotted columns and a list of tools its length."""
    table = pd.DataFrame(records, dtype=object)
    for name in list(table):
        cells = table[name].tolist()
        kinds = set(map(type, cells))
        if dict in kinds:
            inner = flat([cell if isinstance(cell, dict) else {} for cell in cells])
            table = pd.concat([table.drop(columns=name), inner.add_prefix(f"{name}.")], axis="columns")
        elif list in kinds and "tool count" in matched([name]):
            table[name] = np.array([len(cell) if isinstance(cell, list) else cell for cell in cells], object)
        elif list in kinds:
            table = table.drop(columns=name)
    return table


def known_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Return the columns that we know, under our names. Rows of several APIs may each have a count in another."""
    columns: dict[str, pd.Series] = {}
    for name, places in matched(table).items():
        candidates = [table.iloc[:, place] for place in places]
        if name in _COUNTS:
            candidates = [column for column in candidates if not _holds_prompts(column)]
        for column in candidates if name in _COUNTS else candidates[:1]:
            known = columns.get(name)
            columns[name] = column if known is None else known.where(known.notna() & (known != ""), column)
    return pd.DataFrame(columns, index=table.index)


def _holds_prompts(column: pd.Series) -> bool:
    if _bare(str(column.name).rpartition(".")[2]) not in _TEXT_OR_COUNT:
        return False
    return column.dropna().head(100).map(lambda cell: bool(re.search(r"[^\W\d_]", str(cell)))).mean() > 0.5


def json_cells(path: Path) -> Cells:
    parts, cut_off, records = [], 0, json_files.records(path)
    while batch := list(islice(records, 20_000)):
        rows = {}
        for number, text in batch:
            try:
                rows[number] = json_files.decode(text, dict)
            except ValueError:
                if text.endswith(b"\n"):
                    raise LabError(f"row {number} is not a JSON object. Repair it, or delete it.") from None
                cut_off += 1
        table = flat(list(rows.values())).set_axis(list(rows))
        parts.append(table[[name for name in table if matched([name])]])
    table = pd.concat(parts)
    is_reply_shaped = any(name.endswith("usage.cache_read_input_tokens") for name in table)
    return Cells(known_columns(table), is_reply_shaped=is_reply_shaped, cut_off=cut_off)


def csv_cells(path: Path) -> Cells:
    with json_files.opened(path) as file:
        content = file.read()
    above, separator, header = find_header(content[:1_000_000])
    if not matched(header):
        return Cells(pd.DataFrame())
    text = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig")
    for _ in range(above):
        text.readline()
    try:
        options = {"na_filter": False, "skip_blank_lines": False, "skipinitialspace": True}
        table = pd.read_csv(text, sep=separator, header=None, dtype=object, **options)
    except pd.errors.ParserError as error:
        if line := re.search(r"in line (\d+), saw", str(error)):
            fault = f"row {int(line[1]) + above} has more cells than the header. Put values with {separator!r} in"
            raise LabError(f"{fault} double quotes.") from None
        raise LabError("a quoted cell never ends. Export the log again.") from None
    table.index += above + 1
    table = table.iloc[1:].set_axis(table.iloc[0].tolist(), axis="columns")
    known = max(places[0] for places in matched(header).values())
    table = table[table.iloc[:, known] != table.columns[known]]  # files that were joined each bring their header
    last_line = re.split(rb"[\r\n]", content[-100_000:])[-1].decode(errors="replace")
    is_cut = len(table) > 1 and _is_cut_off(last_line, separator, table)
    return Cells(known_columns(table.iloc[:-1] if is_cut else table), separator == ",", cut_off=int(is_cut))


def _is_cut_off(last_line: str, separator: str, table: pd.DataFrame) -> bool:
    """Return whether a last line with no line end seems to stop short. Many whole files have no line end either."""
    if not last_line.strip(f" {separator}"):
        return False
    if len(next(csv.reader([last_line], delimiter=separator))) < len(table.columns):
        return True
    *earlier, last = (str(cell).strip() for cell in table.iloc[-1_000:, -1])
    meaning = matched(table.columns[-1:])
    if meaning.keys() & {
        "cached tokens",
        "cache reads",
    }:  # no number begins with 0, and a hit is about as long as its prompt
        row = known_columns(table.iloc[-1:]).iloc[0]
        prompt = next((re.sub(r"\D", "", str(row[name])) for name in PROMPT_COLUMNS if name in row), "")
        return last != "0" and 5 * int(re.sub(r"\D", "", last) or 0) < int(prompt or 0)
    if meaning.keys() & {*_COUNTS, "time", "conversation", "model", "account", "effort", "tool count"}:
        return last != "0" and len(last) < len(earlier[-1]) and last not in earlier
    return False
