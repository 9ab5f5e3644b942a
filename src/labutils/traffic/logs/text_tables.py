"""Traces and usage logs as tables of text, for notebook 09 and `labutils audit`."""

import re
from datetime import UTC, datetime
from typing import Any

import pandas as pd

from labutils.analysis.claims import published
from labutils.stats import format_quantity, format_seconds
from labutils.traffic.audit.findings.explanations import Rows
from labutils.traffic.logs import breakdowns, measures, turns
from labutils.traffic.logs.usage.follow_ups import IDLE_S

CANNOT_TELL = "No follow-up has both a conversation and a cached count, so these data cannot show a break."
_IDLE = f"idle for over {IDLE_S // 60} minutes"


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


def totals_as_text(turns_table: pd.DataFrame) -> str:
    sums = breakdowns.totals(turns_table)
    text = f"Requests: {sums.requests:,}. Prompt tokens: {sums.prompt_tokens:,}. Cached tokens: {_cached(sums)}."
    if conversations := turns_table.conversation.nunique():
        text += f" Conversations: {conversations:,}."
    return text if sums.judged else f"{text} {CANNOT_TELL}"


def _cached(sums: Any) -> str:
    if pd.isna(sums.cached_tokens):
        return "not reported"
    share = format_quantity(sums.cached_tokens / sums.counted_tokens, "%")
    if sums.counted_tokens < sums.prompt_tokens:
        share += f" of the {sums.counted_tokens:,} with a count"
    return f"{sums.cached_tokens:,} ({share})"


def models_as_text(by_model: pd.DataFrame) -> pd.DataFrame:
    rows = [
        (
            row.model,
            f"{row.requests:,}",
            f"{row.prompt_tokens:,}",
            _cached(row),
            f"{row.breaks:,} of {row.judged:,}" if row.judged else "unknown",
        )
        for row in by_model.itertuples()
    ]
    return pd.DataFrame(rows, columns=["Model", "Requests", "Prompt tokens", "Cached tokens", "Follow-ups that break"])


def causes_as_text(by_cause: pd.DataFrame) -> pd.DataFrame:
    rows = [
        (_IDLE if row.cause == "idle" else row.cause.replace("_", " "), f"{row.breaks:,}", f"{row.reread_tokens:,}")
        for row in by_cause.itertuples()
    ]
    return pd.DataFrame(rows, columns=["What the log shows", "Breaks", "Tokens re-read"])


def _breaks_as_text(costliest: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for row in costliest.itertuples():
        shown = [row.cause] if pd.notna(row.cause) and row.cause != "idle" else []
        if row.pause_s > IDLE_S:
            shown.append(f"idle for {format_seconds(row.pause_s)}")
        # A trace counts its time from its own start.
        when = f"{datetime.fromtimestamp(row.time_s, UTC):%Y-%m-%d %H:%M:%S}" if 1e9 < row.time_s < 1e10 else "unknown"
        conversation = re.sub(r"([0-9a-f]{13}|[0-9a-f]{8}-[0-9a-f]{4})[0-9a-f-]+", r"\1", str(row.conversation))
        rows.append((conversation, when, f"{row.reread_tokens:,}", ", ".join(shown) or breakdowns.NO_CAUSE))
    return pd.DataFrame(rows, columns=["Conversation", "Time (UTC)", "Tokens re-read", "What the log shows"])


def titled_tables(table: pd.DataFrame, has_usage: bool) -> dict[str, Rows]:
    """Return the tables that the data can fill. Traces say nothing of causes."""
    parts = {"By model": models_as_text(breakdowns.by_model(table))}
    if has_usage:
        parts["The costliest breaks"] = _breaks_as_text(breakdowns.costliest_breaks(table))
        parts["All breaks, by what came before them"] = causes_as_text(breakdowns.by_cause(table))
    if table.reread_tokens.notna().any():
        parts["By depth (a big break re-reads over half of its prompt)"] = depths_as_text(turns.by_depth(table))
    overall = measures_as_text(measures.overall_measures(table))
    parts["Overall (cached tokens: reported in a log, expected from hashes in traces)"] = overall
    return {title: [list(part.columns), *part.to_numpy().tolist()] for title, part in parts.items() if len(part)}


def beside_the_article(own: pd.DataFrame, of_traces: pd.DataFrame) -> pd.DataFrame:
    """Return article 2's main figures beside those of two results of `measures_table`."""

    def cell(found: pd.DataFrame, key: str) -> str:
        estimate, unit = measures.estimate_of(found, key), measures.MEASURES[key][1]
        if estimate is None:
            return "unknown"
        value, low, high = (format_quantity(each, unit) for each in (estimate.value, estimate.low, estimate.high))
        return value if pd.isna(estimate.low) else f"{value} ({low} to {high})"

    rows = [
        (measures.MEASURES[key][0], theirs, cell(of_traces, key), cell(own, key))
        for key, theirs in published().traffic.items()
    ]
    return pd.DataFrame(rows, columns=["Measure", "Article 2, published", "Traces, expected", "Your logs"])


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
