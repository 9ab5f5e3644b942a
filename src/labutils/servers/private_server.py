"""Starts a private Ollama or llama-server on a free port, and always stops it again."""

import os
import shutil
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from labutils.clients.address import Address
from labutils.clients.detect import client_for
from labutils.common import paths
from labutils.common.errors import LabError, ServerGone
from labutils.common.processes import free_port, tied_process
from labutils.servers import conda

START_TIMEOUT_S = 90
MAC_APP = Path("/Applications/Ollama.app/Contents/Resources/ollama")


def _wait_until_up(process: subprocess.Popen[bytes], address: Address, log: Path) -> None:
    deadline = time.monotonic() + START_TIMEOUT_S
    while process.poll() is None and time.monotonic() < deadline:
        try:
            client_for(address)
        except LabError:
            time.sleep(0.05)
        else:
            return
    last_words = "".join(log.read_text(errors="replace").strip().splitlines()[-1:])
    raise ServerGone(f"The server did not start ({last_words}). Its log is {log}.")


def users_ollama() -> str | None:
    return shutil.which("ollama") or (str(MAC_APP) if MAC_APP.exists() else None)


@contextmanager
def private_ollama(settings: dict[str, str] | None = None) -> Iterator[Address]:
    """Run the user's Ollama with their models, or ours with its own: one version must not rewrite another's store."""
    home = paths.tools() / "ollama-home"
    home.mkdir(parents=True, exist_ok=True)
    program, env = users_ollama(), dict(settings or {})
    if program is None:
        program = str(conda.install("ollama", "ollama"))
        env |= {"HOME": str(home), "OLLAMA_MODELS": str(home / "models")}
    with running_ollama(program, env, home / "server.log") as address:
        yield address


def running_ollama(program: str, env: dict[str, str], log: Path) -> AbstractContextManager[Address]:
    port = free_port()
    return _serving([program, "serve"], port, env | {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NOPRUNE": "1"}, log)


def running_llama_server(model: Path, flags: Sequence[str], log: Path) -> AbstractContextManager[Address]:
    program, port = conda.install("llama.cpp", "llama-server"), free_port()
    return _serving([str(program), "-m", str(model), "--port", str(port), *flags], port, {}, log)


@contextmanager
def _serving(command: list[str], port: int, env: dict[str, str], log: Path) -> Iterator[Address]:
    address = Address(f"http://127.0.0.1:{port}")
    with tied_process(command, os.environ | env, log) as process:
        _wait_until_up(process, address, log)
        yield address
