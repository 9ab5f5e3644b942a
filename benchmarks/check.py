"""`labutils check`, twenty times each on llama-server with its cache on and off, with SmolLM2-135M."""

import json
import tempfile
import time
from statistics import median

from support import servers
from support.commands import labutils


def repeat(name, url, times, expected, *options):
    right, seconds = 0, []
    for _ in range(times):
        started = time.perf_counter()
        done = labutils("check", "--host", url, "--json", *options, cwd=tempfile.gettempdir(), expect=None)
        seconds.append(time.perf_counter() - started)
        right += json.loads(done.stdout)["verdict"] == expected
    print(f"{name}: {right} of {times} right, median {median(seconds):.1f} s, slowest {max(seconds):.1f} s")


with servers.ollama() as url:
    gguf = servers.import_smollm(url)
    repeat("Ollama", url, 3, "working", "--model", servers.SMOLLM)
for flags, expected in [([], "working"), (["--no-cache-prompt"], "not_working")]:
    with servers.llama_server(gguf, "-c", "8192", *flags) as url:
        repeat(" ".join(["llama-server", *flags]), url, 20, expected)
