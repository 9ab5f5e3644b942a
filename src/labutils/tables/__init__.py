"""From samples to the tables that notebooks, figures and the explorer share."""

from labutils.tables.basics import cached_tokens, cost_model, one_experiment, ratio, waiting_model
from labutils.tables.controls import metered_only_if_working, why_rates_were_missed
from labutils.tables.experiments import (
    beside_article,
    broken_against_fixed,
    by_length,
    conversation_totals,
    depth_steps,
    energy_per_request,
    longest_output,
)
from labutils.tables.limits import capacity, cost_of_rewrites, resume_points
from labutils.tables.visibility import fields_that_differ, repeated_requests, visibility_matrix, with_inferred_counts

__all__ = [
    "beside_article",
    "broken_against_fixed",
    "by_length",
    "cached_tokens",
    "capacity",
    "conversation_totals",
    "cost_model",
    "cost_of_rewrites",
    "depth_steps",
    "energy_per_request",
    "fields_that_differ",
    "longest_output",
    "metered_only_if_working",
    "one_experiment",
    "ratio",
    "repeated_requests",
    "resume_points",
    "visibility_matrix",
    "waiting_model",
    "why_rates_were_missed",
    "with_inferred_counts",
]
