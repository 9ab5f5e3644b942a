"""Explains a recording: which request continues which, where the cache broke, and why."""
