"""A run folder: its record types, reading and writing it, and opening it as tables. It loads no client."""
