"""Hash traces and usage logs: reading them into one table of turns, and the statistics over that table."""

from labutils.traffic.logs.inputs import read_turns
from labutils.traffic.logs.kept_tables import load_log_measures, load_log_tables, load_trace_tables
from labutils.traffic.logs.measures import conversation_sums, estimate_of, measures_table, predicted_waits
from labutils.traffic.logs.resampling import Resampled, format_estimate
from labutils.traffic.logs.text_tables import beside_the_article, depths_as_text, measures_as_text
from labutils.traffic.logs.turns import by_depth

__all__ = [
    "Resampled",
    "beside_the_article",
    "by_depth",
    "conversation_sums",
    "depths_as_text",
    "estimate_of",
    "format_estimate",
    "load_log_measures",
    "load_log_tables",
    "load_trace_tables",
    "measures_as_text",
    "measures_table",
    "predicted_waits",
    "read_turns",
]
