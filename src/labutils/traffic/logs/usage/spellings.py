"""Columns of numbers and times as gateways and spreadsheets spell them. A column is read one way, or refused.

pandas does the parsing. We only make it choose one reading for a whole column, where it would guess for each cell.
"""

import re
import unicodedata
import warnings
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from labutils.common.epochs import units_per_second
from labutils.common.errors import LabError

UNKNOWN = {"", "-", "–", "—", "na", "n/a", "#n/a", "nan", "null", "(null)", "none", "nil", "undefined", "\\n"}
_GAPS = " '\u2019\u00a0\u202f\u2009"  # between thousands, wherever the decimal mark is
# Japanese; JavaScript's GMT+9, which pandas takes for nine hours behind; a zone's name after its offset; Apache; Kibana
_STRANGE_TO_PANDAS = r"[年日]|(?:GMT|UTC)(?=[+-])|\(.*\)|(?<=[+-]\d{4}) [A-Z]+$|(?<=/\d{4}):| @ "
_DAY_OR_MONTH_FIRST = r"(?<![\d./-])(\d\d?)([./-]) ?(\d\d?)\2 ?(\d{4}|\d\d)(?![\d:])"


def refuse(column: pd.Series, bad: Any, fault: str) -> NoReturn:
    """Stop at the first bad cell. It is not quoted, since it may hold a prompt. The index holds the row numbers."""
    raise LabError(f"row {column.index[np.argmax(bad)]}, {column.name}: {fault}")


def _distinct(column: pd.Series) -> tuple[np.ndarray, pd.Series]:
    """Return each cell's place among the distinct cells, and those as text. There are far fewer to parse."""
    codes, cells = pd.factorize(column.to_numpy(object))
    return codes, pd.Series([*(str(cell).strip() for cell in cells), ""], dtype=object)


def read_words(column: pd.Series, fold: bool = False) -> np.ndarray:
    """Return the cells as text, with None for an empty one. `fold` makes "High." the same as "high"."""
    codes, words = _distinct(column)
    if fold:
        words = words.map(lambda word: unicodedata.normalize("NFKC", word).casefold().rstrip("."))
    return np.array([word or None for word in words], object)[codes]


def _with_marks(cells: pd.Series, point: str, group: str, whole: bool) -> np.ndarray:
    """Return the numbers that these marks give. NaN is an unknown value, and -1 one that is spelled otherwise."""
    grouped = cells.str.fullmatch(rf"[1-9]\d{{0,2}}([{group}{_GAPS}]\d{{2,3}})*[{group}{_GAPS}]\d{{3}}([{point}]\d*)?")
    plain = cells.where(~grouped, cells[grouped].str.replace(f"[{group}{_GAPS}]", "", regex=True))
    values = pd.to_numeric(plain.str.replace(point, "."), errors="coerce").to_numpy(float)
    fits = np.isfinite(values) & (values >= 0) & ~plain.str.contains(group, regex=False)
    if whole:  # 1.23E+05 has lost digits
        fits &= (np.floor(values) == values) & ~plain.str.contains("[eE]")
    return np.where(fits, values, np.where(cells.str.lower().isin(UNKNOWN), np.nan, -1))


def read_numbers(column: pd.Series, whole: bool, point_is_usual: bool) -> np.ndarray:
    """Return the cells as numbers, with NaN for an unknown one.

    `point_is_usual` reads a measured 1.234 as a decimal, as in a comma-separated file.
    """
    codes, cells = _distinct(column)
    if re.fullmatch("[0-9]*", "".join(cells)):
        return pd.to_numeric(cells).to_numpy(float)[codes]
    by_point, by_comma = _with_marks(cells, ".", ",", whole), _with_marks(cells, ",", ".", whole)
    # A point parts thousands only where it does so throughout: a stray 1.234 is a slip.
    dotted = cells.str.contains(".", regex=False).to_numpy()
    if (point_is_usual and not whole) or (by_comma[~dotted] >= 10_000).any():
        by_comma[dotted & (whole | (by_point >= 0))] = -1
    readings = by_point[codes], by_comma[codes]
    fitting = [values for values in readings if not (values < 0).any()]
    if not fitting:
        wanted = "a whole number such as 1234" if whole else "a number from 0 up such as 1.5"
        bad = min((values < 0 for values in readings), key=np.sum)
        refuse(column, bad, f"it is not {wanted}, spelled like the rest. Retype it.")
    differ = np.abs(fitting[0] - fitting[-1]) > 0
    if differ.any():
        refuse(column, differ, "its mark may part thousands or decimals. Use no thousands mark, and four decimals.")
    return fitting[0]


def _seconds(cells: pd.Series, layout: str) -> pd.Series:
    times = pd.to_datetime(cells, format=layout, utc=True, errors="coerce")
    return (times - pd.Timestamp(0, tz="UTC")).dt.total_seconds()


def _year_first(cells: pd.Series, order: str) -> pd.Series:
    def rewritten(date: re.Match[str]) -> str:
        part = dict(zip(order, date.group(1, 3, 4), strict=True))
        year = part["y"] if len(part["y"]) == 4 else f"20{part['y']:0>2}"
        return f"{year}-{part['m']:0>2}-{part['d']:0>2}"

    return cells.str.replace(_DAY_OR_MONTH_FIRST, rewritten, regex=True)


def _parsed(cells: pd.Series) -> np.ndarray:
    """Return the seconds since 1970 of dates that have their year first, or their month as a word."""
    seconds = _seconds(cells, "ISO8601")
    rest = cells[seconds.isna()]
    # The general parser would take a missing date for today's, and swap a month over 12 with the day.
    rest = rest[
        rest.str.contains(r"\d{4}|\d-[A-Za-z]{3}-\d") & ~rest.str.contains(r"\d{4}[./-](?:1[3-9]|[2-9]\d)[./-]")
    ]
    with warnings.catch_warnings(action="ignore"):
        for layout in [guess_datetime_format(rest.iloc[0]), "mixed"] if len(rest) else []:  # the first is far quicker
            seconds = seconds.fillna(_seconds(rest[seconds.isna()], layout or "mixed"))
    return seconds.where(seconds >= 0).to_numpy()


def read_times(column: pd.Series, point_is_usual: bool) -> list[np.ndarray]:
    """Return the cells as seconds, once for each believable order of day, month and year.

    The reading that spans the least time comes first.
    """
    codes, cells = _distinct(column)
    if (empty := cells.str.lower().isin(UNKNOWN).to_numpy()[codes]).any():
        refuse(column, empty, "it is empty, but every request needs a time. Fill it in, or delete the row.")
    first = cells[0]
    if re.fullmatch(rf"[\d.,{_GAPS}]+", first) and not re.search(r"\.\s?\d\d?\.", first):
        values = read_numbers(column, whole=False, point_is_usual=point_is_usual)
        if values.min() > 36_526 and values.max() < 73_050:  # a spreadsheet's days, from 2000 to 2100
            return [(values - 25_569) * 86_400]
        return [values / units_per_second(values.max())]
    if re.search(_STRANGE_TO_PANDAS, first):
        cells = (
            cells.str.replace("[年月]", "-", regex=True).str.replace(_STRANGE_TO_PANDAS, " ", regex=True).str.strip()
        )
    if re.match(r"\d{4}", first) or not re.search(_DAY_OR_MONTH_FIRST, first):
        spellings = [cells]
    else:
        highest = cells.str.extract(_DAY_OR_MONTH_FIRST).drop(columns=1).astype(float).max().tolist()
        orders = [
            order
            for order in ("dmy", "mdy", "ymd")
            if highest[order.index("m")] <= 12 and highest[order.index("d")] <= 31
        ]
        spellings = [_year_first(cells, order) for order in orders or ["dmy", "mdy"]]
    readings = [_parsed(each)[codes] for each in spellings]
    fitting = sorted((seconds for seconds in readings if not np.isnan(seconds).any()), key=np.ptp)
    if not fitting:
        bad = min(np.isnan(readings), key=np.sum)
        refuse(column, bad, "it is not a date and time, spelled like the rest. Write times as 2026-10-31 14:05:00.")
    return [seconds for seconds in fitting if np.ptp(seconds) <= np.ptp(fitting[0]) + 366 * 86_400]
