"""The libraries through which the product sees its machine, as they answer on the simulated Mac."""

import os
import platform
import subprocess
import sys
import time
from collections import namedtuple
from functools import partial

import psutil

from support.mac import processes, programs

Memory = namedtuple("Memory", "total available percent used free active inactive wired")
Swap = namedtuple("Swap", "total used free percent sin sout")
Battery = namedtuple("Battery", "percent secsleft power_plugged")


class Proxy:
    """A library with some attributes replaced. The library itself stays as it is, for asyncio and the rest."""

    def __init__(self, library, **replaced):
        self._library = library
        vars(self).update(replaced)

    def __getattr__(self, name):
        return getattr(self._library, name)


def proxies(state):
    """Return a proxy for each library, keyed by the real module."""
    return {
        time: _time(state.clock),
        sys: Proxy(sys, platform="darwin"),
        platform: Proxy(
            platform,
            system=lambda: "Darwin",
            machine=lambda: "arm64",
            mac_ver=lambda: ("26.1", ("", "", ""), "arm64"),
        ),
        os: _os(state.machine),
        subprocess: _subprocess(state),
        psutil: _psutil(state),
    }


def _time(clock):
    return Proxy(
        time,
        time=partial(clock.read, time.time),
        monotonic=partial(clock.read, time.monotonic),
        perf_counter=partial(clock.read, time.perf_counter),
        sleep=clock.sleep,
    )


def _os(machine):
    values = {
        "SC_PHYS_PAGES": machine.memory // programs.PAGE_BYTES,
        "SC_PAGE_SIZE": programs.PAGE_BYTES,
        "SC_PAGESIZE": programs.PAGE_BYTES,
    }
    return Proxy(os, cpu_count=lambda: machine.cores, sysconf=lambda name: values.get(name) or os.sysconf(name))


def _subprocess(state):
    class Popen(subprocess.Popen):
        def __init__(self, args, *more, **options):
            super().__init__(programs.translate(state, args), *more, **options)

    def translating(function):
        return lambda args, *more, **options: function(programs.translate(state, args), *more, **options)

    functions = {name: translating(getattr(subprocess, name)) for name in ["run", "call", "check_call", "check_output"]}
    return Proxy(subprocess, Popen=Popen, **functions)


def _psutil(state):
    machine = state.machine

    def fail_if_flaky():
        if machine.flaky_psutil:  # as on betas of macOS 27 (giampaolo/psutil#2978)
            raise RuntimeError("host_statistics64(HOST_VM_INFO64) syscall failed")

    def virtual_memory():
        fail_if_flaky()
        available = state.available_bytes()
        used, free = machine.memory - available, available // 10
        wired = min(used, machine.floor // 2 + state.model_bytes())
        percent = round(100 * used / machine.memory, 1)
        return Memory(machine.memory, available, percent, used, free, used - wired, available - free, wired)

    def swap_memory():
        fail_if_flaky()
        used = state.swap_bytes()
        return Swap(total=used, used=used, free=0, percent=100.0 if used else 0.0, sin=0, sout=0)

    return Proxy(
        psutil,
        virtual_memory=virtual_memory,
        swap_memory=swap_memory,
        cpu_count=lambda logical=True: machine.cores,
        cpu_times=partial(processes.cpu_times, state),
        process_iter=partial(processes.process_iter, state),
        sensors_battery=lambda: Battery(80, psutil.POWER_TIME_UNKNOWN, not machine.on_battery),
    )
