"""The 16-step depth curve, beside llama-benchy, which reads every depth cold.

depth.py [DEPTH]
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import peer

from labutils import load_run, prompts, tables
from labutils.servers.server import ServerOptions, open_connection
from support import fakes, servers
from support.commands import labutils

benchy, depth = peer("llama-benchy", "0.4.0"), int(sys.argv[1]) if sys.argv[1:] else 56_000

with servers.ollama(OLLAMA_CONTEXT_LENGTH=str(depth + 2048)) as url, tempfile.TemporaryDirectory() as scratch:
    started = time.perf_counter()
    labutils(
        "study", "--host", url, "--model", "builtin", "--only", "depth", "--depth", depth, "--run", "run", cwd=scratch
    )
    command_s = time.perf_counter() - started
    run = load_run(Path(scratch, "run"))
    steps, curve_s = tables.depth_steps(run.samples), run.trials.duration_s.sum()
    deepest = steps.iloc[-1]
    print(f"Ours to {deepest.tokens:,.0f} tokens: curve {curve_s:.1f} s, whole command {command_s:.1f} s")
    print(f"  {curve_s / deepest.break_s:.2f}× one cold read; prediction off by {deepest.prediction_error:+.1%} there")
    print(f"  cold cost measured at {steps.break_s.notna().sum()} depths and predicted at {steps.break_s.isna().sum()}")

    # Its text is our filler, one token a word for its tokenizer and for the model, so the depths are the same.
    book = prompts.filler(4 * depth, random.Random(0)).encode()
    with open_connection(ServerOptions(url, "builtin")) as connection, fakes.serving(lambda _: (200, book)) as library:
        command = [
            *(benchy, "--base-url", f"{url}/v1", "--model", servers.SMOLLM_SOURCE, "--book-url", f"{library}/book"),
            *("--served-model-name", connection.name, "--pp", "370", "--tg", "1", "--runs", "1"),
            *("--no-warmup", "--skip-coherence", "--no-adapt-prompt", "--latency-mode", "none", "--exit-on-first-fail"),
            *("--format", "json", "--save-result", f"{scratch}/peer.json", "--depth"),
            *(str(int(tokens) - 370) for tokens in steps.tokens),
        ]
        started = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=os.environ | {"HOME": scratch})
        peer_s = time.perf_counter() - started
    waits = [
        point["e2e_ttft"]["mean"] / 1000 for point in json.loads(Path(scratch, "peer.json").read_text())["benchmarks"]
    ]
    print(f"llama-benchy: curve {sum(waits):.1f} s, whole command {peer_s:.1f} s, deepest read {waits[-1]:.1f} s")
    print(f"Ours is {sum(waits) / curve_s:.2f}× as fast on the curve, {peer_s / command_s:.2f}× as a command")
    errors = (steps.predicted_cold_s / waits - 1).abs()
    print(f"Our predictions against its cold reads: median error {errors.median():.1%}, worst {errors.max():.1%}")
