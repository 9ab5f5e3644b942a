"""Each notebook through `labutils study` at two sizes, against the limit: the time that its requests took."""

import re
import tempfile
import time
from pathlib import Path

from labutils import load_run
from support import servers
from support.commands import start

with servers.ollama() as url:
    for tokens, depth in [(1_300, 4_000), (13_000, 40_000)]:
        with tempfile.TemporaryDirectory() as scratch:
            sizes = ["--model", "builtin", "--tokens", tokens, "--depth", depth, "--repeats", 1]
            began, marks = time.perf_counter(), {}
            with start("study", "--host", url, *sizes, "--run", "run", cwd=scratch) as study:
                for line in study.stdout:
                    if mark := re.match(r"Plan|\w+(?= finished)|Report", line):
                        marks[mark[0]] = marks.get(mark[0], 0) + time.perf_counter() - began
                        began = time.perf_counter()
            waited = load_run(Path(scratch, "run")).requests.groupby("notebook").total_s.sum()
        print(f"--tokens {tokens} --depth {depth}: {sum(marks.values()):.1f} s, {waited.sum():.1f} s of it in requests")
        for name, seconds in marks.items():
            print(f"  {name.replace('Plan', 'calibration'):<22}{seconds:6.1f} s, requests {waited.get(name, 0):6.1f} s")
