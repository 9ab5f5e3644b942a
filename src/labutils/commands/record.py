"""`labutils record`: the proxy, and a line for each turn as it ends."""

import argparse
import os
import queue
import shlex
from contextlib import suppress

from labutils.common import paths
from labutils.traffic.audit import explanations
from labutils.traffic.audit.auditor import Auditor
from labutils.traffic.record import recordings
from labutils.traffic.record.proxy import recording
from labutils.traffic.record.request_formats import PromptReader


def run(options: argparse.Namespace) -> int:
    """Record until Ctrl-C. The analysis runs apart from the proxy, so nothing in it can hold up a request."""
    upstream = options.upstream or os.environ.get("OLLAMA_HOST", "")
    out = options.out or paths.recordings() / f"{paths.timestamp()}.jsonl"
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    reader, auditor = PromptReader(), Auditor()
    with recording(upstream, out, options.port, lines.put) as url, suppress(KeyboardInterrupt):
        also = "" if url.count("/") > 2 else f" (to an OpenAI-style client: {url}/v1)"
        print(f"Give the agent this base URL: {url}{also}\nRecording to {out}. Stop with Ctrl-C.", flush=True)
        while True:
            line = lines.get()
            try:
                exchange = recordings.decode(line, recordings.Exchange)
                prompt = reader.read(exchange.request) if exchange.request else None
                if prompt is None:
                    continue
                said = explanations.live_line(auditor.add(len(auditor.turns), exchange, prompt))
            except Exception as error:
                said = f"A request was recorded, but could not be analysed: {explanations.printable(str(error))}"
            with suppress(OSError):  # whoever read our output has gone; the agent has not
                print(said, flush=True)
    print(f"\nTo explain the breaks: labutils audit {shlex.quote(str(out))}")
    return 0
