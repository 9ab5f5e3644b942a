"""Traces and usage logs as tables of text, for notebook 09 and `labutils audit`."""

import pandas as pd

from labutils.stats import format_quantity
from labutils.traffic.audit.explanations import Rows
from labutils.traffic.logs import measures, turns


def depths_as_text(by_depth: pd.DataFrame) -> pd.DataFrame:
    columns = {
        "Follow-ups": (by_depth.follow_ups, ""),
        "Appends": (by_depth.pure_appends / by_depth.follow_ups, "%"),
        "Big breaks": (by_depth.big_breaks, ""),
        "Their share of all re-read": (by_depth.big_break_share, "%"),
        "Mean tokens that one re-reads": (by_depth.mean_big_reread, ""),
        "Median tokens that an append adds": (by_depth.median_new_tokens, ""),
    }
    cells = {name: [format_quantity(value, unit) for value in values] for name, (values, unit) in columns.items()}
    return pd.DataFrame({"Prompt's tokens": by_depth.depth.str.replace("k", ",000")} | cells)


def titled_tables(table: pd.DataFrame) -> dict[str, Rows]:
    parts = {
        "By depth (a big break re-reads over half of its prompt)": depths_as_text(turns.by_depth(table)),
        "Overall (cached tokens: reported in a log, expected from hashes in traces)": measures_as_text(
            measures.overall_measures(table)
        ),
    }
    return {title: [list(part.columns), *part.to_numpy().tolist()] for title, part in parts.items()}


def measures_as_text(found: pd.DataFrame) -> pd.DataFrame:
    """Return `overall_measures` or `measures_table` as text."""
    rows = [
        (
            row.measure,
            format_quantity(row.value, row.unit),
            f"{format_quantity(row.low, row.unit)} to {format_quantity(row.high, row.unit)}",
        )
        for row in found.itertuples()
    ]
    table = pd.DataFrame(rows, columns=["Measure", "Value", "95% interval"])
    return table.replace({"95% interval": {"unknown to unknown": "too few cases"}})
