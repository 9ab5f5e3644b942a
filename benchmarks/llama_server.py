"""The depth prediction and `prefill-2.7x`, with the built-in model on llama-server with its default flags."""

import tempfile
from pathlib import Path

from labutils import load_run, tables
from support import servers
from support.commands import labutils

with servers.llama_server(servers.builtin_gguf()) as url, tempfile.TemporaryDirectory() as scratch:
    for depth in (24_000, 32_000, 64_000):
        labutils("study", "--host", url, "--only", "depth", "--depth", depth, "--run", depth, cwd=scratch)
        breaks = tables.depth_steps(load_run(Path(scratch, str(depth))).samples).dropna(subset="break_s")
        errors = ", ".join(f"{row.prediction_error:+.1%} at {row.tokens:,.0f}" for row in breaks.itertuples())
        print(f"The prediction is off by {errors}", flush=True)
    labutils("study", "--host", url, "--only", "prefill_cost", "--run", "run", cwd=scratch)
    outcome = load_run(Path(scratch, "run")).outcomes["prefill-2.7x"]
    print(f"prefill-2.7x: {outcome.verdict}, {outcome.estimate.text('×')}")
