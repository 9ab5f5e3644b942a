"""Times since 1970, which programs write in seconds, milliseconds, microseconds or nanoseconds."""

from bisect import bisect_left

_LATEST = (1e11, 1e14, 1e17)  # the year 5138, in each unit but the last


def units_per_second(time: float) -> int:
    """Return what to divide such a time by to get seconds, going by its size."""
    return 1000 ** bisect_left(_LATEST, time)
