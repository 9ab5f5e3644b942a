"""Watches what else happens on this machine during a trial: other programs, swapping, sleep and power."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path

import psutil

from labutils.common.processes import PSUTIL_ERRORS
from labutils.runs.conditions import Conditions, busy_limit
from labutils.servers import machine

TICK_ERROR_S = 0.03  # the system counts processor time in ticks, so a smaller amount may be rounding
CALM_S = 0.25
_SERVER = re.compile(r"ollama|llama[-_]server|vllm|sglang|mlx_lm|lm ?studio", re.IGNORECASE)


def cores_used(cpu_s: float, elapsed_s: float, readings: int = 1) -> float:
    """Return the cores that other programs used at the least, allowing for the error of each reading."""
    return max(0.0, cpu_s - TICK_ERROR_S * readings**0.5) / max(elapsed_s, TICK_ERROR_S)


class LoadWatch:
    """Measures the load of everything but the server and ourselves, from now until `stop`."""

    def __init__(self) -> None:
        self._unwatched: set[str] = set()
        self._ours: list[psutil.Process] = []
        self._our_cpu_s: dict[int, float] = {}  # by process, as last seen
        self._least_swap: int | None = None
        self.swap_growth_bytes = 0
        self.find_server()
        self.look_at_swap()
        self._others_at_start = self.others_cpu_s()
        self._wall, self._awake = time.time(), time.monotonic()  # the second stands still during sleep

    def find_server(self) -> None:
        """Call after a model has loaded, or the work of its new process would pass for another program's."""
        try:
            self._ours = [process for process in psutil.process_iter() if _is_ours(process)]
        except PSUTIL_ERRORS:
            self._unwatched.add("other programs")

    def others_cpu_s(self) -> float:
        """Return the processor time of all other programs. Only the difference of two readings has a meaning."""
        for process in self._ours:
            with suppress(*PSUTIL_ERRORS):  # one that has ended keeps its last reading
                used = process.cpu_times()
                self._our_cpu_s[process.pid] = used.user + used.system
        try:
            times = psutil.cpu_times()
        except PSUTIL_ERRORS:
            self._unwatched.add("other programs")
            return 0.0
        return times.user + times.nice + times.system + getattr(times, "steal", 0.0) - sum(self._our_cpu_s.values())

    @property
    def sees_others(self) -> bool:
        return "other programs" not in self._unwatched

    def look_at_swap(self) -> None:
        """Update the swap's growth. It counts from the lowest level seen, as unloading a model can shrink it first."""
        used = machine.swap_used()
        if used is None:
            self._unwatched.add("swapping")
            return
        self._least_swap = used if self._least_swap is None else min(used, self._least_swap)
        self.swap_growth_bytes = max(self.swap_growth_bytes, used - self._least_swap)

    def wait_for_calm(self, patience_s: float) -> bool:
        """Wait until other programs leave the processor alone for a moment. Return whether they did in time."""
        deadline = time.monotonic() + patience_s
        while True:
            before = self.others_cpu_s()
            time.sleep(CALM_S)
            if cores_used(self.others_cpu_s() - before, CALM_S) <= busy_limit(machine.cores()):
                return True
            if time.monotonic() >= deadline:
                return False

    def stop(self) -> Conditions:
        others = self.others_cpu_s() - self._others_at_start
        self.look_at_swap()
        elapsed = time.monotonic() - self._awake
        asleep = time.time() - self._wall - elapsed
        return Conditions(
            # Processor time comes in ticks, so a very short trial is judged over half a second.
            other_cores=round(max(0.0, others) / max(elapsed, 0.5), 2) if self.sees_others else 0.0,
            swap_growth_bytes=self.swap_growth_bytes,
            asleep_s=round(asleep) if asleep > 2 else 0.0,
            on_battery=machine.on_battery(),
            unwatched=sorted(self._unwatched),
        )


def _is_ours(process: psutil.Process) -> bool:
    if process.pid == os.getpid():
        return True
    try:
        name = process.name()
        if name.lower().startswith("python"):  # a server written in Python shows in its arguments
            name = " ".join(Path(part).name for part in process.cmdline()[1:3])
    except PSUTIL_ERRORS:
        return False
    return bool(_SERVER.search(name))
