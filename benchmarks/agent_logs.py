"""Seconds and peak memory of `labutils audit` on generated logs of Claude Code, beside cachemiss and a bare parse."""

import shutil
import sys
import tempfile
from pathlib import Path

from timing import LABUTILS, peer, report

from support import talks
from support.agent_logs import claude_code, write

BARE_PARSE = """
import json, pathlib, sys
for file in pathlib.Path(sys.argv[1]).rglob("*.jsonl"):
    for line in file.open("rb"):
        json.loads(line)
"""
STORY = [(20 * turn, 20_000 + 500 * turn, (19_500 + 500 * turn) * bool(turn % 40), "") for turn in range(200)]


def generate(folder, megabytes, words):
    """Conversations of 200 replies, each on two lines, whose texts have that many words."""
    text = "\n".join(talks.text(10, seed) for seed in range(words // 10))
    template = write(folder / "template", claude_code(STORY, "NAME", text, cwd="/work", gitBranch="main")).read_bytes()
    for number in range(megabytes * 10**6 // len(template) + 1):
        project = folder / f"project-{number % 20}"
        project.mkdir(exist_ok=True)
        (project / f"{number}.jsonl").write_bytes(template.replace(b"NAME", b"%036d" % number))
    return f"{megabytes:,} MB, {200 * (number + 1):,} requests"


with tempfile.TemporaryDirectory() as scratch:
    logs = Path(scratch, "projects")
    for megabytes, words in [(500, 500), (500, 60), (5_000, 500)]:
        size, repeats = generate(logs, megabytes, words), 3 if megabytes < 1_000 else 1
        report(f"{size}: labutils audit", *LABUTILS, "audit", logs, repeats=repeats)
        if megabytes < 1_000:
            report(f"{size}: cachemiss", peer("cachemiss", "0.2.0"), "--root", logs, "ledger", "--since", "all")
            report(f"{size}: bare parse", sys.executable, "-c", BARE_PARSE, logs)
        shutil.rmtree(logs)
