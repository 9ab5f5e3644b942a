"""The capacity notebook beside cache-pressure, on a llama-server that is limited by slots or by memory."""

import json
import re
import subprocess
import tempfile
from pathlib import Path

from timing import peer

from labutils import load_run, tables
from labutils.traffic.record.proxy import recording
from support import servers
from support.commands import labutils

TOKENS, SLOTS = 4_096, 8
BY_SLOTS = ["-c", str(SLOTS * 8_192), "-np", str(SLOTS), "--cache-ram", "0"]
BY_MEMORY = ["-c", "8192", "-np", "1", "--cache-ram", "9"]

for flags in (BY_SLOTS, BY_MEMORY):
    print(*flags)
    with tempfile.TemporaryDirectory() as scratch:
        with servers.llama_server(servers.builtin_gguf(), *flags) as url:
            labutils("study", "--host", url, "--only", "capacity", "--run", "run", cwd=scratch)
        samples = tables.one_experiment(load_run(Path(scratch, "run")).samples, column="conversations")
        read = samples.prompt_tokens - samples.cached_reported
        print(f"We find {tables.capacity(samples).text}, with {read.sum() / TOKENS:.1f} cold reads.")

        file = Path(scratch, "peer.jsonl")
        with servers.llama_server(servers.builtin_gguf(), *flags) as url, recording(url, file) as through:
            sizes = ["--kv-size", str(SLOTS * TOKENS), "--context-tokens", str(TOKENS)]
            said = subprocess.check_output(
                [peer("cache-pressure", "0.6.3"), "--base-url", f"{through}/v1", *sizes], text=True, cwd=scratch
            )
        replies = [json.loads(line)["reply"] for line in file.read_text().splitlines()]
        read_by_peer = sum(reply["fields"]["timings.prompt_n"] for reply in replies)
        print(
            *re.findall(r".*[Rr]etained.*", said),
            f"cache-pressure took {read_by_peer / TOKENS:.1f} cold reads.",
            sep="\n",
        )
