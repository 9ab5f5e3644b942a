"""From samples to the tables that notebooks, figures and the explorer share."""

from labutils.tables.basics import cached_tokens, cost_model, one_experiment, ratio, waiting_model
from labutils.tables.experiments import (
    beside_article,
    broken_against_fixed,
    by_length,
    conversation_totals,
    depth_steps,
    energy_per_request,
    longest_output,
)
from labutils.tables.visibility import repeated_requests, visibility_matrix, with_inferred_counts

__all__ = [
    "beside_article",
    "broken_against_fixed",
    "by_length",
    "cached_tokens",
    "conversation_totals",
    "cost_model",
    "depth_steps",
    "energy_per_request",
    "longest_output",
    "one_experiment",
    "ratio",
    "repeated_requests",
    "visibility_matrix",
    "waiting_model",
    "with_inferred_counts",
]
