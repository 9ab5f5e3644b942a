"""Runs all notebooks as one study: the plan, the passes, and the report at the end."""
