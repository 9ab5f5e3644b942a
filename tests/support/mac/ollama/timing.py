"""Ollama's formats for time, and the virtual time that one request takes."""

import re
from datetime import UTC, datetime, timedelta, timezone

LOCAL_ZONE = timezone(timedelta(hours=9))  # not UTC, so that a client which drops the offset goes wrong
FOREVER_S = 2**63 / 1e9
SWAP_SLOWDOWN = 3
NOISE = 0.01
_UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "": 1}


def timestamp(seconds, zone=UTC):
    """RFC 3339 with nanoseconds, which Go writes without trailing zeros."""
    whole = datetime.fromtimestamp(int(seconds), zone).isoformat()
    fraction = f".{int(seconds % 1 * 1e9):09d}".rstrip(".0")
    return whole[:19] + fraction + whole[19:].replace("+00:00", "Z")


def keep_alive_seconds(value):
    """Read a number of seconds, or a duration such as 1h30m. A negative one never ends."""
    if str(value).startswith("-"):
        return FOREVER_S
    return sum(float(number) * _UNIT_SECONDS[unit] for number, unit in re.findall(r"([\d.]+)(ms|s|m|h|)", str(value)))


class Timeline:
    """Moves the clock through a request's steps. The stand-in's real work counts towards them."""

    def __init__(self, state, random):
        self._state = state
        self._random = random
        self._reached = state.clock.now()

    def spend(self, seconds, swapping=False):
        """Take the time that this machine needs for a base M5's `seconds`, and return it."""
        machine, clock = self._state.machine, self._state.clock
        seconds *= machine.slowness * self._random.gauss(1, NOISE)
        if swapping:
            seconds *= SWAP_SLOWDOWN
        if machine.bursts:
            seconds = machine.bursts.stretch(self._state.uptime(), seconds)
        self._reached += seconds
        clock.advance_to(self._reached, gpu_seconds=seconds)
        return seconds
