"""The machine: what it is, how much memory it has, and keeping it awake and to ourselves while we measure."""

import os
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from labutils.common.errors import LabError
from labutils.common.processes import PSUTIL_ERRORS
from labutils.runs.conditions import Machine


def is_mac() -> bool:
    return sys.platform == "darwin"


def describe() -> Machine:
    if is_mac():
        system = f"macOS {platform.mac_ver()[0]}"
        processor = _output("/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string").strip()
        saving = bool(re.search(r"^\s*(low)?powermode\s+1", _output("/usr/bin/pmset", "-g"), re.MULTILINE))
    else:
        system = platform.system()
        named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        processor, saving = named[1] if named else "", False
    return Machine(
        system=f"{system} ({platform.machine()})",
        processor=processor or platform.machine(),
        cores=cores(),
        memory_bytes=physical_memory(),
        power=("battery" if on_battery() else "mains") + (", Low Power Mode" if saving else ""),
    )


def _output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True).stdout


def cores() -> int:
    return os.cpu_count() or 1


def physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def available_memory() -> int | None:
    """Return the bytes that are free or can be freed at once, or None if the system does not say."""
    with suppress(*PSUTIL_ERRORS):
        return psutil.virtual_memory().available
    return None


def swap_used() -> int | None:
    """Return the bytes in swap, or None if the system does not say."""
    with suppress(*PSUTIL_ERRORS):
        return psutil.swap_memory().used
    return None


def on_battery() -> bool:
    with suppress(*PSUTIL_ERRORS):  # some containers have no power supply folder
        battery = psutil.sensors_battery()
        return battery is not None and battery.power_plugged is False
    return False


@contextmanager
def awake() -> Iterator[None]:
    if not is_mac():
        yield
        return
    with subprocess.Popen(["/usr/bin/caffeinate", "-i", "-w", str(os.getpid())]) as caffeinate:
        try:
            yield
        finally:
            caffeinate.terminate()


@contextmanager
def only_measurement(wait: bool) -> Iterator[None]:
    """Let one of this user's measurements run at a time. Two would slow each other, even on two servers."""
    lock = FileLock(Path(tempfile.gettempdir(), f"labutils-{os.getuid()}.lock"))
    try:
        lock.acquire(timeout=0)
    except Timeout:
        other = "Another labutils study or check is measuring on this machine"
        if not wait:
            raise LabError(f"{other}, and the two would disturb each other. Try again when it has finished.") from None
        print(f"{other}. Waiting for it to finish ...", flush=True)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
