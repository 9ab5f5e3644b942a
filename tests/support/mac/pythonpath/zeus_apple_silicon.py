"""Stands in for the package that reads an Apple chip's energy counters. The watts are invented."""

import os
from types import SimpleNamespace

from support.mac.state import FOLDER_VARIABLE, State

# For each counter: its watts when idle, and the extra watts while a server works.
WATTS = {"gpu_mj": (0.05, 15.0), "cpu_total_mj": (0.4, 1.0), "dram_mj": (0.2, 2.0), "ane_mj": (0.0, 0.0)}


class AppleEnergyMonitor:
    def __init__(self):
        self._state = State(os.environ[FOLDER_VARIABLE])

    def get_cumulative_energy(self):
        uptime, working = self._state.uptime(), self._state.clock.gpu_seconds
        return SimpleNamespace(
            **{name: round(1000 * (idle * uptime + extra * working)) for name, (idle, extra) in WATTS.items()}
        )
