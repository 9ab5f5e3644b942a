"""The four headlines on Ollama, while another program is busy for 1.5 s in every 9.

noise.py [RUNS]
"""

import random
import sys
import tempfile
import time
from pathlib import Path

from labutils import load_run
from labutils.reporting.claim_rows import claim_row
from support import servers
from support.commands import labutils
from support.neighbours import bursts

runs, decided = int(sys.argv[1]) if sys.argv[1:] else 10, 0
with servers.ollama() as url:
    for seed in range(runs):
        with tempfile.TemporaryDirectory() as scratch, bursts(1.5, 9, delay_s=random.Random(seed).uniform(0, 9)):
            began = time.perf_counter()
            sizes = ["--model", "builtin", "--only", "1,2,3,4", "--depth", 56_000]
            labutils("study", "--host", url, *sizes, "--run", "run", cwd=scratch)
            run = load_run(Path(scratch, "run"))
        rows = map(claim_row, run.headlines)
        decided += all(row["verdict"] in ("reproduced", "same effect") for row in rows)
        print(f"Run {seed + 1}: {time.perf_counter() - began:.0f} s, {len(run.left_out)} attempts left out")
        print(*("  {id:<14}{verdict:<16}{measured}".format(**row) for row in rows), sep="\n", flush=True)
print(f"All four headlines were confirmed in {decided} of {runs} runs.")
