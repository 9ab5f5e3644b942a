"""Starts a private Ollama or llama-server on a free port, and always stops it again."""

import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from labutils.clients.address import Address
from labutils.clients.detect import client_for
from labutils.common import paths
from labutils.common.errors import LabError, ServerGone
from labutils.common.processes import free_port, tied_process
from labutils.common.shared_process import SharedProcess
from labutils.servers import conda

START_TIMEOUT_S = 90
MAC_APP = Path("/Applications/Ollama.app/Contents/Resources/ollama")


def _wait_until_up(is_running: Callable[[], bool], address: Address, log: Path) -> None:
    deadline = time.monotonic() + START_TIMEOUT_S
    while is_running() and time.monotonic() < deadline:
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
def private_ollama(
    settings: dict[str, str] | None = None, shared: bool = False, log: Path | None = None
) -> Iterator[Address]:
    """Run the user's Ollama with their models, or ours with its own: one version must not rewrite another's store.

    A `shared` one serves all of our programs that ask for the same settings, and ends with the last of them.
    """
    home = paths.tools() / "ollama-home"
    home.mkdir(parents=True, exist_ok=True)
    program, env = users_ollama(), dict(settings or {})
    if program is None:
        program = str(conda.install("ollama", "ollama"))
        env = {"HOME": str(home), "OLLAMA_MODELS": str(home / "models")} | env
    server = _shared_ollama(program, env, home) if shared else running_ollama(program, env, log or home / "server.log")
    with server as address:
        yield address


def _ollama_on(port: int) -> dict[str, str]:
    return {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NOPRUNE": "1"}


@contextmanager
def _shared_ollama(program: str, env: dict[str, str], home: Path) -> Iterator[Address]:
    whole_env = os.environ | env
    settings = sorted(item for item in whole_env.items() if item[0].startswith(("OLLAMA_", "LLAMA_", "GGML_")))
    identity = hashlib.sha256(repr([program, settings]).encode()).hexdigest()[:12]
    server = SharedProcess(home / "shared" / identity)
    with server.in_use(lambda port: ([program, "serve"], whole_env | _ollama_on(port))) as port:
        address = Address(f"http://127.0.0.1:{port}")
        _wait_until_up(server.is_running, address, server.log)
        yield address


def running_ollama(program: str, env: dict[str, str], log: Path) -> AbstractContextManager[Address]:
    port = free_port()
    return _serving([program, "serve"], port, env | _ollama_on(port), log)


def running_llama_server(model: Path, flags: Sequence[str], log: Path) -> AbstractContextManager[Address]:
    program, port = shutil.which("llama-server") or conda.install("llama.cpp", "llama-server"), free_port()
    return _serving([str(program), "-m", str(model), "--port", str(port), *flags], port, {}, log)


@contextmanager
def _serving(command: list[str], port: int, env: dict[str, str], log: Path) -> Iterator[Address]:
    address = Address(f"http://127.0.0.1:{port}")
    with tied_process(command, os.environ | env, log) as process:
        _wait_until_up(lambda: process.poll() is None, address, log)
        yield address
