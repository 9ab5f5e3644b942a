"""`labutils audit` on made-up recordings from 10 requests to 2.7 GB, beside promptcachelint and bare parsing."""

import json
import sys
import tempfile
from pathlib import Path

from timing import LABUTILS, peer, report

from support import talks

PARSE = "import msgspec, sys\nfor line in open(sys.argv[1], 'rb'): msgspec.json.decode(line)"


def write(file, requests, conversations=1, line=None):
    """600 requests are 270 MB. The date changes in every hundredth."""
    with file.open("w") as lines:
        for seed in range(conversations):
            for number, request in enumerate(talks.conversation(requests // 2, seed, talks.SYSTEM * 20, words=460)):
                system = {
                    "role": "system",
                    "content": request["messages"][0]["content"].replace(" 6 Oct", f" {1 + number // 100} Oct"),
                }
                body = request | {"messages": [system, *request["messages"][1:]]}
                print(json.dumps(line(number, body) if line else {"ts": number, "request": body}), file=lines)
    return f"{conversations * requests:,} requests, {file.stat().st_size / 1e6:,.1f} MB"


with tempfile.TemporaryDirectory() as scratch:
    file, pdf = Path(scratch, "recording.jsonl"), Path(scratch, "audit.pdf")
    report(f"audit, {write(file, 10)}", *LABUTILS, "audit", file, "--json")
    report(f"audit, {write(file, 600)}", *LABUTILS, "audit", file, "--json")
    report("  with the PDF", *LABUTILS, "audit", file, "--report", pdf)
    report("  parsing alone", sys.executable, "-c", PARSE, file)
    small = Path(scratch, "small.jsonl")
    talks.write(small, (request for seed in range(20_000) for request in talks.conversation(1, seed)))
    report("audit, 20,000 conversations of two requests", *LABUTILS, "audit", small, "--json")
    others = (talks.conversation(1, seed, talks.text(2_000, seed)) for seed in range(3_000))
    talks.write(small, (request for requests in others for request in requests))
    report("audit, 3,000 with unrelated system prompts", *LABUTILS, "audit", small, "--json")
    states = [json.dumps([{"id": "x", "step": step}] * 4_500, separators=(",", ":")) for step in ("go", "on")]
    talks.write(small, [list(talks.conversation(1, system=state))[at] for at, state in enumerate(states)])
    report("audit, a change in 100 kB of minified JSON", *LABUTILS, "audit", small, "--json")
    write(file, 600, line=lambda number, body: {"provider": "openai", "at": number, "body": body})
    report("  promptcachelint 0.1.0", peer("promptcachelint", "0.1.0"), "report", file, "--json", repeats=1)
    report(f"audit, {write(file, 600, 10)}", *LABUTILS, "audit", file, "--json", repeats=1)
    report(f"audit, one conversation, {write(file, 1900)}", *LABUTILS, "audit", file, "--json", repeats=1)
