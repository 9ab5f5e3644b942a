"""The machine: what it is, how much memory a model may take, and what else is running on it."""

import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
import psutil

from labutils.clients import ModelInfo

GIB = 2**30
STORED_PROMPTS_LIMIT = 8 * GIB  # of llama-server and of Ollama's MLX runner
STORED_COPIES = 1.35  # the most that a trial displaces between two unloads, in contexts
WORKING_BYTES = GIB  # compute buffers, the notebook's kernel, and room to spare
_SERVER = re.compile(r"ollama|llama[-_]server|vllm|sglang|mlx_lm|lm ?studio", re.IGNORECASE)


class Machine(msgspec.Struct, kw_only=True):
    system: str
    processor: str
    cores: int
    memory_bytes: int
    power: str


class Conditions(msgspec.Struct, kw_only=True, omit_defaults=True):
    """What else happened on this machine during a trial."""

    other_cores: float = 0.0
    swap_growth_bytes: int = 0
    asleep_s: float = 0.0
    on_battery: bool = False


def describe() -> Machine:
    if sys.platform == "darwin":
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
        cores=psutil.cpu_count() or 1,
        memory_bytes=psutil.virtual_memory().total,
        power=("battery" if on_battery() else "mains") + (", Low Power Mode" if saving else ""),
    )


def _output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True).stdout


def on_battery() -> bool:
    with suppress(OSError):  # some containers have no power supply folder
        battery = psutil.sensors_battery()
        return battery is not None and battery.power_plugged is False
    return False


@contextmanager
def awake() -> Iterator[None]:
    if sys.platform != "darwin":
        yield
        return
    with subprocess.Popen(["/usr/bin/caffeinate", "-i", "-w", str(os.getpid())]) as caffeinate:
        try:
            yield
        finally:
            caffeinate.terminate()


def kv_bytes_per_token(model: ModelInfo) -> int:
    """With no head sizes published, assume qwen3:4b's, which is large for its class."""
    return model.kv_bytes_per_token or 147_456


def memory_needed(model: ModelInfo, context: int) -> int:
    """Weights, the KV cache of every slot, and the prompts that the engine stores during one trial."""
    slots = os.environ.get("OLLAMA_NUM_PARALLEL", "")
    cache = kv_bytes_per_token(model) * context
    stored = min(STORED_PROMPTS_LIMIT, int(cache * STORED_COPIES)) if model.stores_prompts else 0
    slot_count = max(1, int(slots)) if slots.isdecimal() else 1
    return (model.weights_bytes or 0) + cache * slot_count + stored + WORKING_BYTES


class Watch:
    """Measures the load of everything but the server and ourselves, from now until `stop`."""

    def __init__(self) -> None:
        self._ours = _our_cpu_seconds()
        self._ours_latest: dict[int, float] = {}
        self._busy = _busy_seconds()
        self._swap = psutil.swap_memory().used
        self._wall, self._awake = time.time(), time.monotonic()  # the second stands still during sleep

    def look(self) -> None:
        """Call before a server process ends, or its work would pass for someone else's."""
        self._ours_latest |= _our_cpu_seconds()

    def stop(self) -> Conditions:
        self.look()
        elapsed = time.monotonic() - self._awake
        asleep = time.time() - self._wall - elapsed
        ours = sum(seconds - self._ours.get(pid, 0.0) for pid, seconds in self._ours_latest.items())
        others = _busy_seconds() - self._busy - ours
        return Conditions(
            # CPU time comes in ticks, so a very short trial is judged over half a second.
            other_cores=round(max(0.0, others) / max(elapsed, 0.5), 2),
            swap_growth_bytes=max(0, psutil.swap_memory().used - self._swap),
            asleep_s=round(asleep) if asleep > 2 else 0.0,
            on_battery=on_battery(),
        )


def _busy_seconds() -> float:
    times = psutil.cpu_times()
    return times.user + times.nice + times.system + getattr(times, "steal", 0.0)


def _our_cpu_seconds() -> dict[int, float]:
    seconds = {}
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            name = process.name()
            if name.lower().startswith("python"):  # a server written in Python shows in its arguments
                name = " ".join(Path(part).name for part in process.cmdline()[1:3])
            if process.pid == os.getpid() or _SERVER.search(name):
                times = process.cpu_times()
                seconds[process.pid] = times.user + times.system
    return seconds
