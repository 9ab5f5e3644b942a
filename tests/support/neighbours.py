"""Other programs on the user's machine: one that takes the processor in bursts, and a second client of the server."""

import os
import random
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

import requests

from labutils import prompts
from labutils.clients.address import Address
from labutils.clients.detect import client_for
from labutils.servers import builtin_model
from support import servers

_BURSTS = """
import sys, time
busy_s, period_s, delay_s = map(float, sys.argv[1:])
time.sleep(delay_s)
while True:
    began = time.monotonic()
    while time.monotonic() - began < busy_s:
        pass
    time.sleep(period_s - busy_s)
"""


@contextmanager
def bursts(busy_s, period_s, delay_s=0):
    """Half of the cores are busy for `busy_s` in every `period_s`."""
    command = [sys.executable, "-c", _BURSTS, str(busy_s), str(period_s), str(delay_s)]
    programs = [subprocess.Popen(command) for _ in range(-(-os.cpu_count() // 2))]
    try:
        yield
    finally:
        for program in programs:
            program.kill()
            program.wait()


@contextmanager
def shared_model(url):
    """The built-in model under a name that two clients can use."""
    client = client_for(Address(url))
    name = client.create("shared", {"template": builtin_model.GO_TEMPLATE}, servers.builtin_gguf().read_bytes())
    try:
        yield name
    finally:
        client.remove_created()


@contextmanager
def second_client(url, model, words=1_500, pause_s=0.0, options=None, most=100_000):
    """Sends a new prompt after each pause, to Ollama if `model` is named and else to llama-server."""
    stop, source = threading.Event(), random.Random(0)

    def keep_asking():
        for _ in range(most):
            body = {"messages": prompts.messages([prompts.filler(words, source), prompts.QUESTION]), "stream": False}
            with suppress(requests.RequestException):
                if model:
                    body |= {"model": model, "options": {"num_predict": 1, **(options or {})}}
                    requests.post(f"{url}/api/chat", json=body)
                else:
                    requests.post(f"{url}/v1/chat/completions", json=body | {"max_tokens": 1})
            if stop.wait(pause_s):
                return

    thread = threading.Thread(target=keep_asking)
    thread.start()
    try:
        yield stop
    finally:
        stop.set()
        thread.join()
