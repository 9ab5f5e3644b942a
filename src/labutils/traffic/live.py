"""`labutils record`: the proxy, and a line for each turn as it ends."""

import queue
import shlex
from contextlib import suppress
from pathlib import Path

from labutils.traffic import findings, recordings
from labutils.traffic.audit import Auditor
from labutils.traffic.formats import PromptReader
from labutils.traffic.recorder import recording


def record(upstream: str, port: int, out: Path) -> None:
    """Until Ctrl-C. The analysis runs apart from the proxy, so nothing in it can hold up a request."""
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    reader, auditor = PromptReader(), Auditor()
    with recording(upstream, out, port, lines.put) as url, suppress(KeyboardInterrupt):
        also = "" if url.count("/") > 2 else f" (to an OpenAI-style client: {url}/v1)"
        print(f"Give the agent this base URL: {url}{also}\nRecording to {out}. Stop with Ctrl-C.", flush=True)
        while True:
            line = lines.get()
            try:
                exchange = recordings.decode(line, recordings.Exchange)
                if not (exchange.request and (prompt := reader.read(exchange.request))):
                    continue
                said = findings.live_line(auditor.add(len(auditor.turns), exchange, prompt))
            except Exception as error:
                said = f"A request was recorded, but could not be analysed: {findings.quoted(str(error))}"
            with suppress(OSError):  # whoever read our output has gone; the agent has not
                print(said, flush=True)
    print(f"\nTo explain the breaks: labutils audit {shlex.quote(str(out))}")
