"""Energy meters that need no sudo, and windows of requests long enough for them."""

import platform
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from labutils.common.errors import LabError
from labutils.measure.trial import Trial
from labutils.runs.records import Sample

PARTS = ("gpu", "cpu", "dram", "ane")


@dataclass(frozen=True)
class Meter:
    name: str
    read: Callable[[], dict[str, float]]  # joules so far, by part


def _apple() -> Meter | None:
    try:
        from zeus_apple_silicon import AppleEnergyMonitor

        monitor = AppleEnergyMonitor()
    except (ImportError, RuntimeError):  # no wheel for this Python, or a virtual machine
        return None

    def read() -> dict[str, float]:
        now = monitor.get_cumulative_energy()
        millijoules = zip(PARTS, (now.gpu_mj, now.cpu_total_mj, now.dram_mj, now.ane_mj), strict=True)
        return {part: value / 1000 for part, value in millijoules if value is not None}

    return Meter("Apple's energy model of the chip", read)


def _nvidia() -> Meter | None:
    try:
        import pynvml
    except ImportError:
        return None

    def read() -> dict[str, float]:
        cards = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return {"gpu": sum(map(pynvml.nvmlDeviceGetTotalEnergyConsumption, cards)) / 1000}

    try:
        pynvml.nvmlInit()
        counting = read()["gpu"] > 0
    except pynvml.NVMLError:  # no driver, or a card older than Volta
        return None
    return Meter("NVIDIA's counter, GPU only", read) if counting else None


def find_meter(server_is_local: bool) -> Meter | None:
    if not server_is_local:
        return None  # it would measure the client
    return _apple() if (sys.platform, platform.machine()) == ("darwin", "arm64") else _nvidia()


class EnergyWindows:
    """Repeats a request for `seconds`, since one hit is far shorter than a meter's tick.

    The last sample of a window is tagged with the window's totals. With no meter, a window is one request.
    """

    def __init__(self, trial: Trial, seconds: float) -> None:
        self._trial = trial
        self._meter = find_meter(server_is_local=True) if seconds else None
        self._seconds = seconds
        self._idle_watts: dict[str, float] = {}
        if seconds and not self._meter:
            raise LabError("This run began with an energy meter, which no longer answers. Start a new run.")
        if self._meter:
            trial.get_ready()
            time.sleep(seconds / 5)  # let the chip settle
            before, started = self._meter.read(), time.perf_counter()
            time.sleep(seconds)
            after, elapsed = self._meter.read(), time.perf_counter() - started
            self._idle_watts = {part: (after[part] - before[part]) / elapsed for part in before}

    def repeat(self, request: Callable[[], Sample], cold: bool) -> None:
        read = self._meter.read if self._meter else dict
        joules: Counter[str] = Counter()
        elapsed, waited, requests, output = 0.0, 0.0, 0, 0
        while not requests or waited < self._seconds:
            self._trial.get_ready(cold)  # a reload to free memory is no part of a request
            before, started = read(), time.perf_counter()
            sample = request()
            joules.update({part: value - before[part] for part, value in read().items()})
            elapsed += time.perf_counter() - started
            waited += sample.reply.total_s
            requests, output = requests + 1, output + (sample.reply.output_tokens or 0)
        sample.tags |= {"window_s": elapsed, "window_requests": requests, "window_output": output}
        for part, watts in self._idle_watts.items():
            sample.tags |= {f"{part}_joules": joules[part], f"{part}_idle_watts": watts}
