"""Seconds and peak memory of `labutils audit` on the unpacked traces, beside a plain script, and on generated logs.

traces.py [TRACES]      a folder of traces (default: the archive in LABUTILS_TEST_DATA, unpacked)
"""

import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from timing import LABUTILS, report

from support.data import shared
from support.servers import ROOT

# The least that any analysis does: parse every file, and find where each prompt leaves the one before.
PLAIN_SCRIPT = """
import json, os.path, pathlib, sys
def shared_blocks(entries):
    prompts = [entry["hash_ids"] for entry in entries if "hash_ids" in entry]
    own = sum(len(os.path.commonprefix(pair)) for pair in zip(prompts, prompts[1:]))
    return own + sum(shared_blocks(entry["requests"]) for entry in entries if "requests" in entry)
print(sum(shared_blocks(json.loads(f.read_bytes())["requests"]) for f in pathlib.Path(sys.argv[1]).rglob("*.json")))
"""
# In a process of its own, because a child's peak memory starts from its parent's.
WRITE_LOGS = """
import sys
from support import logs
log, _ = logs.planted(int(sys.argv[1]) // 50, 50)
log.to_csv("iso.csv", index=False)
log.to_csv("german.csv", index=False, sep=";", decimal=",", date_format="%d.%m.%Y %H:%M:%S")
log.to_json("log.jsonl", orient="records", lines=True, date_format="iso")
"""


with tempfile.TemporaryDirectory() as name:
    scratch = Path(name)
    folder = Path(sys.argv[1]).absolute() if sys.argv[1:] else scratch / "traces"
    if not sys.argv[1:]:
        with tarfile.open(shared("claude-code-traces.tar.xz")) as archive:
            archive.extractall(scratch, filter="data")
    report("Traces, plain script", sys.executable, "-c", PLAIN_SCRIPT, folder)
    report("Traces, labutils audit", *LABUTILS, "audit", folder, "--json")
    for rows in (100_000, 1_000_000):
        environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
        subprocess.run([sys.executable, "-c", WRITE_LOGS, str(rows)], cwd=scratch, env=environment, check=True)
        for log in ("iso.csv", "german.csv", "log.jsonl"):
            report(f"{rows:,} rows, {log}", *LABUTILS, "audit", scratch / log, "--json")
