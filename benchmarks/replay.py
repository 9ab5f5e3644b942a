"""Predicted cached tokens against llama-server's own counts, on the real agents' recordings of the test data."""

import json
import tarfile
import tempfile
from pathlib import Path

from support import servers
from support.commands import labutils
from support.data import shared

# Those in which requests do more than append; the plain ones would flatter the result.
SCENARIOS = ["pi-*/mcp_add", "pi-*/plan_build", "pi-*/subagent", "pi-*/skill_add", "opencode-2*/compaction"]
SCENARIOS += ["opencode-2*/subagent", "opencode-1*/plan_build", "opencode-1*/mcp_add", "dsh-*/subagent_fork"]

with tempfile.TemporaryDirectory() as scratch:
    with tarfile.open(shared("recordings.tar.xz")) as archive:
        archive.extractall(scratch, filter="data")
    files = [file for name in SCENARIOS for file in Path(scratch).rglob(f"{name}.jsonl")]
    with servers.llama_server(servers.builtin_gguf(), "-c", "131072", "-np", "1") as url:
        result = json.loads(labutils("audit", *files, "--host", url, "--replay", "--json", cwd=scratch).stdout)
print(f"{len(files)} recordings.", result["notices"][-1])
for turn in result["requests"]:
    if abs(turn["cached_predicted"] - turn["cached_reported"]) > 0.02 * turn["prompt_tokens"]:
        print("  {file}, line {line}: predicted {cached_predicted}, reported {cached_reported}".format(**turn))
