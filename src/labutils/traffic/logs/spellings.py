"""Columns of numbers and times as gateways and spreadsheets spell them. A column is read one way, or refused."""

import math
import re
import unicodedata
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from labutils.common.errors import LabError

MAX_DATES = 20_000
_UNKNOWN = {"", "-", "–", "—", "na", "n/a", "#n/a", "nan", "null", "none", "\\n"}
_GAPS = " '\u2019\u00a0\u202f\u2009"  # between thousands, wherever the decimal mark is
_CLOCK = re.compile(r"(\d\d?):(\d\d)(?::(\d\d)(?:[.,](\d+))?)?(\s*[ap]\.?m\b)?", re.IGNORECASE | re.ASCII)
_NUMERIC_DATE = re.compile(r"(?<![\d./-])(\d\d?)([./-]) ?(\d\d?)\2 ?(\d{4}|\d\d)(?![\d:])")
_ONE_O_CLOCK = "01:00:00"  # stands in for a clock, so that the general parser still reads the PM and the zone
_WRITE_TIMES = "Write times as 2026-10-31 14:05:00."


def refuse(column: pd.Series, bad: Any, fault: str) -> NoReturn:
    """Stop at the first bad cell. A column's index holds the row numbers that the user sees."""
    row = column.index[np.argmax(bad)]
    cell = "empty" if pd.isna(column[row]) or column[row] == "" else repr(str(column[row])[:60])
    raise LabError(f"row {row}: {column.name} is {cell}, {fault}")


def _each(cells: Any, *readers: Callable[[Any], Any], kind: type = float) -> np.ndarray:
    """Return a row of results for each reader, which sees each distinct cell once, and a missing one as ""."""
    codes, distinct = pd.factorize(np.asarray(cells, object))
    return np.array([[*map(read, distinct), read("")] for read in readers], kind)[:, codes]


def read_words(column: pd.Series, fold: bool = False) -> np.ndarray:
    """Return the cells as text, with None for an empty one. `fold` makes "High." the same as "high"."""

    def read(cell: Any) -> str | None:
        text = str(cell).strip()
        return (unicodedata.normalize("NFKC", text).casefold().rstrip(".") if fold else text) or None

    return _each(column, read, kind=object)[0]


def _number_reader(point: str, group: str, whole: bool) -> Callable[[Any], float]:
    """Return a reader of one spelling. It gives NaN for an unknown value, and -1 for one spelled otherwise."""
    groups = rf"[1-9]\d{{0,2}}(?:[{group}{_GAPS}]\d{{2,3}})*[{group}{_GAPS}]\d{{3}}"
    rest = rf"(?:[{point}]0*)?" if whole else rf"(?:[{point}]\d*)?(?:[eE][-+]?\d\d?)?"  # 1.23E+05 has lost digits
    spelled = re.compile(rf"\+?(?=[{point}]?\d)(?:\d*|{groups}){rest}").fullmatch
    plain = str.maketrans(point, ".", group + _GAPS)

    def read(cell: Any) -> float:
        if not isinstance(cell, str):  # a JSON number has one spelling
            return cell if type(cell) in (int, float) and not (whole and cell % 1) else -1
        cell = cell.strip()
        if spelled(cell):
            return float(cell.translate(plain))
        return math.nan if cell.lower() in _UNKNOWN else -1

    return read


def _plain_numbers(cells: np.ndarray, whole: bool, point_is_usual: bool) -> np.ndarray | None:
    """Read JSON's numbers, bare digits and unmistakable decimals quickly. Return None for any other column."""
    kind = pd.api.types.infer_dtype(cells)
    if kind in ("integer", "floating", "mixed-integer-float"):
        values = cells.astype(float)
        return None if (values < 0).any() or (whole and (values % 1 > 0).any()) else values
    with suppress(TypeError, ValueError):
        text = "\n".join(cells)
        mark = "," if "," in text else "."
        decimal = not whole and ((point_is_usual and mark == ".") or re.search(rf"[{mark}](?!\d{{3}}\b)", text))
        if re.fullmatch(rf"[0-9\n{mark if decimal else ''}]*", text) and text.count("\n") < len(cells):
            cells = np.array(text.replace(",", ".").split("\n"), object) if "," in text else cells
            return np.where(cells == "", math.nan, cells).astype(float)
    return None


def read_numbers(column: pd.Series, whole: bool, point_is_usual: bool) -> np.ndarray:
    """Return the cells as numbers, with NaN for an unknown one.

    `point_is_usual` reads a measured 1.234 as a decimal, as in a comma-separated file.
    """
    if (plain := _plain_numbers(column.to_numpy(object), whole, point_is_usual)) is not None:
        return plain
    readers = _number_reader(".", ",", whole), _number_reader(",", ".", whole)
    by_point, by_comma, dotted = _each(column, *readers, lambda cell: "." in str(cell))
    # A point parts thousands only where it does so throughout: a stray 1.234 is a slip.
    if (point_is_usual and not whole) or (by_comma[dotted == 0] >= 10_000).any():
        by_comma[(dotted == 1) & (by_point >= 0 if not whole else True)] = -1
    fitting = [values for values in (by_point, by_comma) if not (values < 0).any()]
    if not fitting:
        wanted = "a whole number such as 1234" if whole else "a number from 0 up such as 1.5"
        refuse(column, min(by_point < 0, by_comma < 0, key=np.sum), f"not {wanted}, spelled like the rest. Retype it.")
    differ = np.abs(fitting[0] - fitting[-1]) > 0
    if differ.any():
        refuse(column, differ, "whose mark may part thousands or decimals. Use no thousands mark, and four decimals.")
    return fitting[0]


def _day_s(text: str, order: str) -> float:
    """Return the seconds since 1970 at which a date's day begins or, if the date says PM, its afternoon."""

    def as_iso(date: re.Match[str]) -> str:
        part = dict(zip(order, date.group(1, 3, 4), strict=True))
        year = f"20{part['y']}" if len(part["y"]) == 2 else part["y"]
        return f"{year:0>2}-{part['m']:0>2}-{part['d']:0>2}"

    text = re.sub(r"(GMT|UTC)(?=[+-])|\(.*\)", "", re.sub("[年月]", "-", text).replace("日", " "))
    text = _NUMERIC_DATE.sub(as_iso, text)
    month = re.search(r"\d{4}[./-](\d+)[./-]\d", text)  # the general parser would swap it with the day
    if month and int(month[1]) > 12:
        return math.nan
    with suppress(ValueError, OverflowError, Warning), warnings.catch_warnings(action="error"):
        if re.search(r"\d", text.partition(_ONE_O_CLOCK)[0]):
            day = pd.Timestamp(text)
            if day.year >= 1970:
                return day.timestamp() - (3600 if _ONE_O_CLOCK in text else 0)
    return math.nan


def _days_and_clocks(column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Split times into their days, as text with the clock set to one, and their clocks in seconds.

    Cells of one layout are cut up together, which is far quicker than parsing each.
    """
    days, clock_s = column.fillna("").astype(str).to_numpy(object, copy=True), np.zeros(len(column))
    layouts = np.array("\0".join(days).translate(str.maketrans("123456789", "0" * 9)).split("\0"), object)
    groups = column.groupby(layouts, sort=False).indices if len(layouts) == len(days) else None
    if groups is None or len(groups) > MAX_DATES:
        refuse(column, [True], f"but the column does not hold times. {_WRITE_TIMES}")
    for layout, rows in groups.items():
        if len(layout) < 100 and (clock := _CLOCK.search(layout)):
            letters = days[rows].astype(f"U{len(layout)}").view(np.int32).reshape(len(rows), -1)
            digits = [letters[:, slice(*clock.span(part))] - ord("0") for part in (1, 2, 3, 4)]
            hour, minute, second, fraction = (part @ 10.0 ** np.arange(part.shape[1])[::-1] for part in digits)
            seconds = 3600 * (hour % 12 if clock[5] else hour) + 60 * minute + second
            seconds += fraction / 10.0 ** digits[3].shape[1]
            clock_s[rows] = np.where((hour < 24) & (minute < 60) & (second <= 60), seconds, math.nan)
            start, end = clock.start(), clock.start(5) if clock[5] else clock.end()
            days[rows] = [cell[:start] + _ONE_O_CLOCK + cell[end:] for cell in days[rows]]
    return days, clock_s


def read_times(column: pd.Series, point_is_usual: bool) -> list[np.ndarray]:
    """Return the cells as seconds, once for each believable order of day, month and year.

    The reading that spans the least time comes first.
    """
    first = str(column.iloc[0]).strip()
    if re.fullmatch(rf"[\d.,{_GAPS}]+", first) and not re.search(r"\.\s?\d\d?\.", first):
        values = read_numbers(column, whole=False, point_is_usual=point_is_usual)
        if np.isnan(values).any():
            refuse(column, np.isnan(values), "but every request needs a time. Fill it in, or delete the row.")
        if values.min() > 36_526 and values.max() < 73_050:  # a spreadsheet's days, from 2000 to 2100
            return [(values - 25_569) * 86_400]
        return [values / 1000 ** int(np.searchsorted([1e11, 1e14, 1e17], values.max()))]  # also ms, µs or ns
    days, clock_s = _days_and_clocks(column)
    codes, distinct = pd.factorize(days)  # few, so they can go to the slow parser that knows every spelling
    if len(distinct) > MAX_DATES:
        refuse(column, [True], f"one of over {MAX_DATES:,} different dates. {_WRITE_TIMES}")
    readings = _each(distinct, *(partial(_day_s, order=order) for order in ("dmy", "mdy", "ymd")))[:, codes] + clock_s
    fitting = sorted((seconds for seconds in readings if not np.isnan(seconds).any()), key=np.ptp)
    if not fitting:
        bad = min(np.isnan(readings), key=np.sum)
        refuse(column, bad, f"not a date and time, spelled like the rest. {_WRITE_TIMES}")
    return [seconds for seconds in fitting if np.ptp(seconds) <= np.ptp(fitting[0]) + 366 * 86_400]
