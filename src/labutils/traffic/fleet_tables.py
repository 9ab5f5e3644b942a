"""Traces and usage logs as tables of text, for notebook 09 and `labutils audit`."""

import pandas as pd

from labutils.stats import written
from labutils.traffic import production, turns
from labutils.traffic.findings import Rows


def depths(by_depth: pd.DataFrame) -> pd.DataFrame:
    columns = {
        "Follow-ups": (by_depth.follow_ups, ""),
        "Pure appends": (by_depth.pure_appends / by_depth.follow_ups, "%"),
        "Big breaks": (by_depth.big_breaks, ""),
        "Their share of re-read": (by_depth.big_break_share, "%"),
        "Mean big re-read": (by_depth.mean_big_reread, ""),
        "Median new tokens": (by_depth.median_new_tokens, ""),
    }
    cells = {name: [written(value, unit) for value in values] for name, (values, unit) in columns.items()}
    return pd.DataFrame({"Prompt": by_depth.depth} | cells)


def of(table: pd.DataFrame) -> dict[str, Rows]:
    parts = {
        "By depth (a big break re-reads over half of its prompt)": depths(turns.by_depth(table)),
        "Overall (cached tokens: reported in a log, expected from hashes in traces)": production.printed(
            production.summary(table)
        ),
    }
    return {title: [list(part.columns), *part.to_numpy().tolist()] for title, part in parts.items()}
