"""Columns of numbers and times as gateways and spreadsheets spell them. A column is read one way, or refused."""

import math
import re
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from labutils.errors import LabError

MAX_DATES = 20_000
_UNKNOWN = {"", "-", "–", "—", "na", "n/a", "#n/a", "nan", "null", "none", "\\n"}
_GAP = r"[ '\u2019\u00a0\u202f\u2009]"
_CLOCK = re.compile(r"(\d\d?):(\d\d)(?::(\d\d(?:[.,]\d+)?))?")
_NUMERIC_DATE = re.compile(r"(?<![\d./-])(\d\d?)([./-]) ?(\d\d?)\2 ?(\d{4}|\d\d)(?![\d:])")
_YEAR_S = 366 * 86_400


def refuse(column: pd.Series, bad: Any, fault: str) -> NoReturn:
    """Stop at the first bad cell. A column's index holds the row numbers that the user sees."""
    row = column.index[np.argmax(bad)]
    raise LabError(f"row {row}: {column.name} is {str(column[row])[:60]!r}, {fault}")


def _each(cells: Any, read: Callable[[str], Any], kind: type = float) -> np.ndarray:
    codes, distinct = pd.factorize(np.asarray(cells, object))
    return np.array([read(cell) for cell in distinct], kind)[codes]


def words(column: pd.Series) -> np.ndarray:
    return _each(column, lambda cell: str(cell).strip() or None, object)


def _number_reader(point: str, group: str, whole: bool) -> Callable[[Any], float]:
    """Reads NaN for an unknown value, and -1 for one that is not spelled this way."""
    groups = rf"[1-9]\d{{0,2}}(?:(?:[{group}]|{_GAP})\d{{2,3}})*(?:[{group}]|{_GAP})\d{{3}}"
    rest = rf"(?:[{point}]0*)?" if whole else rf"(?:[{point}]\d*)?(?:[eE][-+]?\d+)?"  # 1.23E+05 has lost digits
    spelled = re.compile(rf"\+?(?=[{point}]?\d)(?:\d*|{groups}){rest}").fullmatch
    plain = str.maketrans(point, ".", group + " '\u2019\u00a0\u202f\u2009")

    def read(cell: Any) -> float:
        if not isinstance(cell, str):  # a JSON number has one spelling
            return cell if type(cell) in (int, float) and not (whole and cell % 1) else -1
        cell = cell.strip()
        return float(cell.translate(plain)) if spelled(cell) else math.nan if cell.lower() in _UNKNOWN else -1

    return read


def numbers(column: pd.Series, whole: bool, point_is_usual: bool) -> np.ndarray:
    """NaN where unknown. `point_is_usual` reads a measured 1.234 as a decimal, as in a comma-separated file."""
    try:
        values = np.where(column.to_numpy() == "", math.nan, column.to_numpy()).astype(np.float64)
        as_written = not whole or "." not in "".join(map(str, pd.unique(column))).replace("E", ".")
        if as_written and (whole or point_is_usual) and not (np.isinf(values) | (values < 0)).any():
            return values
    except (ValueError, TypeError):
        pass
    by_point, by_comma = (_each(column, _number_reader(*marks, whole)) for marks in (".,", ",."))
    dotted = _each(column, lambda cell: "." in str(cell), bool)
    if (by_comma[~dotted] >= 10_000).any():  # others have no thousands mark, so a stray 1.234 may not either
        by_comma[dotted & (by_comma != by_point)] = -1
    fitting = [values for values in (by_point, by_comma) if not (values < 0).any()]
    if not fitting:
        wanted = "a whole number, such as 1234" if whole else "a number from 0 up, such as 1.5"
        refuse(
            column, min(by_point < 0, by_comma < 0, key=np.sum), f"not {wanted}, spelled like the others. Retype it."
        )
    if (differ := np.abs(fitting[0] - fitting[-1]) > 0).any():
        refuse(column, differ, "where the mark may part thousands or decimals. Export it with no thousands separator.")
    return fitting[0]


def _day_s(text: str, order: str) -> float:
    """When a date's day, or its half of the day, begins. Its clock reads 01:00, or it has none."""

    def as_iso(date: re.Match[str]) -> str:
        part = dict(zip(order, date.group(1, 3, 4), strict=True))
        return f"{part['y'] if len(part['y']) == 4 else '20' + part['y']}-{part['m']:0>2}-{part['d']:0>2}"

    text = re.sub(r"(GMT|UTC)(?=[+-])|\(.*\)", "", re.sub("[年月]", "-", text).replace("日", " "))
    text = _NUMERIC_DATE.sub(as_iso, text)
    month = re.search(r"\d{4}[./-](\d+)[./-]\d", text)
    if len(re.findall(r"\d+", text.partition("01:00:00")[0] or "")) < 1 or (month and int(month[1]) > 12):
        return math.nan
    with warnings.catch_warnings(action="error"):  # as for a time zone that pandas would drop
        try:
            return pd.Timestamp(text).timestamp() - 3600 * ("01:00:00" in text)
        except (ValueError, OverflowError, Warning):
            return math.nan


def times(column: pd.Series, point_is_usual: bool) -> list[np.ndarray]:
    """Seconds, under each believable order of day, month and year, the one that spans least time first."""
    if re.fullmatch(rf"([\d,]|{_GAP})*(\.\d+)*", str(column.iloc[0]).strip()) and not _NUMERIC_DATE.match(
        str(column.iloc[0])
    ):
        values = numbers(column, whole=False, point_is_usual=point_is_usual)
        if np.isnan(values).any():
            refuse(column, np.isnan(values), "but every request needs a time. Fill it in, or delete the row.")
        if values.min() > 36_526 and values.max() < 73_050:  # a spreadsheet's days, from 2000 to 2100
            return [(values - 25_569) * 86_400]
        return [values / 1000 ** int(np.searchsorted([1e11, 1e14, 1e17], values.max()))]  # also ms, µs or ns
    codes, cells = pd.factorize(column)
    # Dates repeat and clocks are simple, so only the few distinct dates go to the slow, general parser.
    days, clock_s = [], []
    for cell in map(str, cells):
        before, hour, minute, second, after = (
            parts if len(parts := _CLOCK.split(cell, 1)) > 1 else (cell, "", "", "", "")
        )
        days.append(f"{before}01:00:00{after}" if hour else cell)
        clock_s.append(_clock_s(hour, minute, second, after) if hour else 0)
    if len(set(days)) > MAX_DATES:
        refuse(column, [True], f"one of over {MAX_DATES:,} different dates. Write times as 2026-10-31 14:05:00.")
    readings = [(_each(days, partial(_day_s, order=order)) + clock_s)[codes] for order in ("dmy", "mdy", "ymd")]
    fitting = sorted((seconds for seconds in readings if not np.isnan(seconds).any()), key=np.ptp)
    if not fitting:
        bad = min(map(np.isnan, readings), key=np.sum)
        refuse(column, bad, "not a date and time spelled like the others. Write it as 2026-10-31 14:05:00.")
    return [seconds for seconds in fitting if np.ptp(seconds) <= np.ptp(fitting[0]) + _YEAR_S]


def _clock_s(hour: str, minute: str, second: str | None, after: str) -> float:
    hours = int(hour) % 12 if after.lstrip()[:2].lower() in ("am", "pm", "a.", "p.") else int(hour)
    seconds = float(second.replace(",", ".")) if second else 0
    return 3600 * hours + 60 * int(minute) + seconds if hours < 24 and minute < "60" and seconds < 61 else math.nan
