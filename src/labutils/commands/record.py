"""`labutils record`: the proxy, with a line for each turn as it ends, or around one run of an agent."""

import argparse
import os
import queue
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from yarl import URL

from labutils.clients.address import Address
from labutils.common import paths
from labutils.common.errors import LabError
from labutils.traffic.audit.auditor import Auditor, audit
from labutils.traffic.audit.findings import explanations, summary
from labutils.traffic.record import launch, recordings
from labutils.traffic.record.proxy import recording
from labutils.traffic.record.request_formats import PromptReader

USUAL_PORT = 11435


def run(options: argparse.Namespace) -> int:
    command = options.agent[1:] if options.agent[:1] == ["--"] else options.agent
    upstream = options.upstream or (command and launch.usual_upstream(command)) or os.environ.get("OLLAMA_HOST", "")
    if command:
        return _record_agent(command, upstream, options.out, options.port or 0)
    return _record_until_stopped(upstream, options.out, USUAL_PORT if options.port is None else options.port)


def _new_recording() -> Path:
    """Return a name for it. The folder may lie in the user's own project, whose git must not take up their prompts."""
    folder = paths.recordings()
    if not folder.exists():
        folder.mkdir(parents=True)
        (folder / ".gitignore").write_text("*\n")
    return folder / f"{paths.timestamp()}.jsonl"


def _record_until_stopped(upstream: str, out: Path | None, port: int) -> int:
    """Record until Ctrl-C. The analysis runs apart from the proxy, so nothing in it can hold up a request."""
    out = out or _new_recording()
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    reader, auditor = PromptReader(), Auditor()
    with recording(upstream, out, port, lines.put) as url, suppress(KeyboardInterrupt):
        also = "" if url.count("/") > 2 else f" (to an OpenAI-style client: {url}/v1)"
        print(f"Give the agent this base URL: {url}{also}\nRecording to {out}. Stop with Ctrl-C.", flush=True)
        while True:
            line = lines.get()
            try:
                exchange = recordings.decode(line, recordings.Exchange)
                prompt = recordings.prompt_of(exchange, reader)
                if prompt is None:
                    continue
                said = explanations.live_line(auditor.add_and_weigh(exchange, prompt))
            except Exception as error:
                said = f"A request was recorded, but could not be analysed: {explanations.printable(str(error))}"
            with suppress(OSError):  # whoever read our output has gone; the agent has not
                print(said, flush=True)
    print(f"\nTo explain the breaks: labutils audit {shlex.quote(str(out))}")
    return 0


def _record_agent(command: list[str], upstream: str, out: Path | None, port: int) -> int:
    """Run the agent in our terminal, print the audit when it ends, and return the agent's exit status."""
    if not shutil.which(command[0]):
        raise LabError(f"There is no program {command[0]}. After `--`, give the command that starts your agent.")
    address = Address.parse(upstream)
    _require_local_server(address)
    out = out or _new_recording()
    recorded = threading.Event()
    with (
        recording(upstream, out, port, lambda line: recorded.set()) as url,
        tempfile.TemporaryDirectory() as scratch,
    ):
        print(f"Recording the requests for {address.url} to {paths.shown(out)}.", file=sys.stderr, flush=True)
        status = _run_in_terminal(*launch.pointed_at(launch.Target(address, url, Path(scratch)), command))
    if not recorded.is_set():
        print(
            f"Nothing was checked: {command[0]} sent no chat request through the recorder. If it did reach a model, "
            "name that model's server with --upstream, or run `labutils record` alone and give the agent its address.",
            file=sys.stderr,
        )
        return status or 1
    found = audit([out])
    print("", *summary.summary_lines(found), sep="\n")
    for notice in found.notices:
        print(f"Note: {explanations.printable(notice)}", file=sys.stderr)
    print(f"\nFor each request: labutils audit {shlex.quote(paths.shown(out))}")
    return status


def _require_local_server(address: Address) -> None:
    if not address.is_loopback:
        return
    try:
        socket.create_connection((address.hostname, URL(address.url).port), timeout=5).close()
    except OSError:
        raise LabError(
            f"No server answers at {address.url}. Start it, or name the one that the agent uses, as in "
            "--upstream https://api.anthropic.com."
        ) from None


def _run_in_terminal(command: list[str], env: dict[str, str]) -> int:
    with subprocess.Popen(command, env=env) as agent:
        # The terminal sends Ctrl-C to the agent too, where it may only cancel a reply. The recorder must go on.
        usual = {number: signal.signal(number, signal.SIG_IGN) for number in (signal.SIGINT, signal.SIGQUIT)}
        for number in (signal.SIGTERM, signal.SIGHUP):
            usual[number] = signal.signal(number, lambda received, frame: agent.send_signal(received))
        status = agent.wait()
    for number, handler in usual.items():
        signal.signal(number, handler)
    return status if status >= 0 else 128 - status
