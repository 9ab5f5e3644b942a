"""Asks the user before anything large is downloaded or anything paid is sent."""

import sys


def answer(question: str) -> str | None:
    """Return what the user typed, in lower case, or None where there is nobody to ask."""
    if not (sys.stdin and sys.stdin.isatty()):
        return None
    try:
        return input(question).strip().lower()
    except EOFError:
        return None


def agreed(question: str) -> bool:
    return answer(f"{question} [y/N] ") in ("y", "yes")
