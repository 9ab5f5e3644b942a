"""The figures. Each takes samples, of one experiment or a whole run, and an optional `ax`, which it returns."""

from labutils.plots.decisions import resume_curve
from labutils.plots.figures import (
    cases,
    conversation_cost,
    depth_curve,
    edit_position,
    hit_rate_range,
    inferred_counts,
    miss_against_hit,
    speedup_by_length,
)

__all__ = [
    "cases",
    "conversation_cost",
    "depth_curve",
    "edit_position",
    "hit_rate_range",
    "inferred_counts",
    "miss_against_hit",
    "resume_curve",
    "speedup_by_length",
]
