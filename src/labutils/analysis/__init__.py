"""Arithmetic and rules: the published claims, their verdicts, the cost model and what-ifs."""
