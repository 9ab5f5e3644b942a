"""What needs no server: --help and the reports."""

import os
import subprocess
import tempfile
import time

from support import servers
from support.commands import labutils
from support.timing import show

REFERENCE = servers.ROOT / "data/reference"


def timed(name, action, values):
    seconds = []
    for value in values:
        started = time.perf_counter()
        action(value)
        seconds.append(time.perf_counter() - started)
    show(name, seconds)


with tempfile.TemporaryDirectory() as scratch:
    os.chdir(scratch)
    timed("labutils --help", lambda _: labutils("--help", cwd=scratch), range(5))
    make = ["make", "-s", "report", f"RUN={REFERENCE}", f"OUT={scratch}/a.pdf"]
    timed("make report", lambda _: subprocess.run(make, cwd=servers.ROOT, check=True, capture_output=True), range(3))
    timed("labutils report, five runs", lambda _: labutils("report", *[REFERENCE] * 5, cwd=scratch), range(3))
