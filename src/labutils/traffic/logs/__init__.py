"""Hash traces and usage logs: reading them into one table of turns, and the statistics over that table."""

from labutils.traffic.logs.download import downloaded_traces, fetch_traces
from labutils.traffic.logs.inputs import read_turns
from labutils.traffic.logs.measures import (
    DEEP,
    SMALL_BREAK,
    conversation_sums,
    estimate_of,
    measures_table,
    predicted_waits,
    workload,
)
from labutils.traffic.logs.resampling import Resampled, format_estimate, is_unsure, pack_sums, unpack_sums
from labutils.traffic.logs.text_tables import depths_as_text, measures_as_text
from labutils.traffic.logs.traces import read_traces
from labutils.traffic.logs.turns import by_depth
from labutils.traffic.logs.usage_log import is_usage_log

__all__ = [
    "DEEP",
    "SMALL_BREAK",
    "Resampled",
    "by_depth",
    "conversation_sums",
    "depths_as_text",
    "downloaded_traces",
    "estimate_of",
    "fetch_traces",
    "format_estimate",
    "is_unsure",
    "is_usage_log",
    "measures_as_text",
    "measures_table",
    "pack_sums",
    "predicted_waits",
    "read_traces",
    "read_turns",
    "unpack_sums",
    "workload",
]
