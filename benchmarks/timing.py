"""Seconds and peak memory of a whole command, and the peers that some benchmarks stand beside."""

import os
import subprocess
import sys
import time
from statistics import median

from support.servers import TOOLS

LABUTILS = [sys.executable, "-m", "labutils"]


def report(label, *command, cwd=None, repeats=3):
    seconds, peaks = [], []
    for _ in range(repeats):
        began = time.perf_counter()
        child = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, cwd=cwd)
        _, child.returncode, usage = os.wait4(child.pid, 0)
        if child.returncode:
            sys.exit(f"{label} failed.")
        seconds.append(time.perf_counter() - began)
        peaks.append(usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
    spread = f"{min(seconds):.2f} to {max(seconds):.2f}, n = {repeats}"
    print(f"{label:<52}{median(seconds):7.2f} s ({spread}), {max(peaks) / 1e6:,.0f} MB", flush=True)


def peer(name, version):
    """Its command, in an environment of its own."""
    home = TOOLS / "peers" / f"{name}-{version}"
    if not (home / "bin" / name).exists():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        subprocess.run([home / "bin/pip", "install", "--quiet", f"{name}=={version}"], check=True)
    return home / "bin" / name
