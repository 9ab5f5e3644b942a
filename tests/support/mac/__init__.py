"""A simulated Mac with a stand-in Ollama, on which an hour of requests takes seconds.

    with simulated_mac(tmp_path, M5_16GB, counts=False) as mac:
        labutils("check", cwd=tmp_path, env=mac.env)

It shows how the product behaves. Its timings come from formulas and are no measurement of anything.
"""

import json
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from http.client import HTTPConnection
from pathlib import Path

from support.mac.machines import GB, GIB, M1_8GB, M5_16GB, M5_64GB, Bursts, Machine
from support.mac.state import FOLDER_VARIABLE, State

__all__ = ["GB", "GIB", "M1_8GB", "M5_16GB", "M5_64GB", "Bursts", "Mac", "Machine", "simulated_mac"]

HERE = Path(__file__).parent
TESTS = HERE.parents[1]
TIMEOUT_S = 30


class Mac:
    """What a test can see and do. The logs can still be read after the `with` block."""

    def __init__(self, state, scratch):
        self._state = state
        self.machine = state.machine
        self.url = f"http://{state.host}"
        python_path = [HERE / "pythonpath", TESTS, os.environ.get("PYTHONPATH")]
        self.env = {
            FOLDER_VARIABLE: str(state.folder),
            "PYTHONPATH": os.pathsep.join(str(folder) for folder in python_path if folder),
            "TMPDIR": scratch,
            "LABUTILS_HOME": str(state.folder / "labutils"),
        }

    def now(self):
        """Virtual seconds since 1970."""
        return self._state.clock.read()

    def sleep(self, seconds):
        self._state.clock.sleep(seconds)

    def requests(self):
        """Every request to any server: its time, server (a pid), method, path, model and status.

        A chat that reached a model adds runner, context and loaded. One that was answered adds tokens, cached
        and swapping.
        """
        return self._state.entries("requests")

    def pulls(self):
        """The names of the models that were downloaded."""
        return [entry["model"] for entry in self._state.entries("pulls")]

    def installs(self):
        """The packages that the product asked to install."""
        return [entry["package"] for entry in self._state.entries("installs")]

    def server_env(self):
        """The OLLAMA_ and LLAMA_ARG_ variables of the server that started last, or None if none did."""
        starts = self._state.entries("starts")
        return starts[-1]["env"] if starts else None

    def server_pids(self):
        """The servers that are running now."""
        return [server["pid"] for server in self._state.servers()]

    def peak_bytes(self):
        """The most that the models of all servers held at once."""
        return max((entry["bytes"] for entry in self._state.entries("peaks")), default=0)

    def preload(self, model, **options):
        """Load a model into the running Ollama, as another program of the user's would."""
        with closing(HTTPConnection(self._state.host, timeout=TIMEOUT_S)) as connection:
            connection.request("POST", "/api/chat", json.dumps({"model": model, "options": options}))
            response = connection.getresponse()
            text = response.read()
        assert response.status == 200, text


@contextmanager
def simulated_mac(tmp_path, machine, **overrides):
    folder = Path(tempfile.mkdtemp(prefix="mac-", dir=tmp_path))
    state = State.create(folder, replace(machine, **overrides), f"127.0.0.1:{_free_port()}")
    _write_ollama_program(state)
    with ExitStack() as stack:
        # Not under tmp_path: kernels put sockets here, and a socket's path is limited to about 100 bytes.
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="mac-", dir="/tmp"))
        stack.callback(_switch_off, state)
        if state.machine.ollama == "running":
            env = {"OLLAMA_HOST": state.host, **state.machine.settings}
            server = stack.enter_context(subprocess.Popen([state.ollama_program, "serve"], env=env))
            stack.callback(server.kill)
            _wait_until(lambda: state.servers() or server.poll() is not None)
            assert server.poll() is None, "The stand-in Ollama did not start."
        yield Mac(state, scratch)


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _write_ollama_program(state):
    command = shlex.join([sys.executable, "-m", "support.mac.ollama", str(state.folder)])
    state.ollama_program.write_text(f'#!/bin/sh\nexport PYTHONPATH={shlex.quote(str(TESTS))}\nexec {command} "$@"\n')
    state.ollama_program.chmod(0o755)


def _switch_off(state):
    state.switch_off()
    _wait_until(lambda: not state.servers())


def _wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline, "Gave up waiting for the stand-in Ollama."
        time.sleep(0.01)
