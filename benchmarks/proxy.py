"""What `labutils record` adds to a request, before a server that answers at once, and before Ollama."""

import http.client
import json
import re
import tempfile
import time
from statistics import median, quantiles

from labutils.servers.server import ServerOptions, open_connection
from support import fakes, servers, talks
from support.commands import start

REPLY = fakes.openai_stream({"prompt_tokens": 100_000, "completion_tokens": 1})


def seconds(address, body):
    connection = http.client.HTTPConnection(address)
    connection.connect()
    time.sleep(0.02)  # an agent does not send its next request in the same instant
    began = time.perf_counter()
    connection.request("POST", "/v1/chat/completions", body)
    connection.getresponse().read()
    return time.perf_counter() - began


def compare(upstream, request, pairs):
    body = json.dumps(request).encode()
    with (
        tempfile.TemporaryDirectory() as scratch,
        start("record", "--upstream", upstream, "--port", "0", cwd=scratch) as recorder,
    ):
        proxy = re.search(r"http://([\d.:]+)", recorder.stdout.readline())[1]
        seconds(proxy, body)  # this fills the cache
        added = [1000 * (seconds(proxy, body) - seconds(upstream[7:], body)) for _ in range(pairs)]
        recorder.terminate()
    slow = quantiles(added, n=20)[-1]
    print(f"{len(body) / 1000:,.0f} kB: adds {median(added):.1f} ms, and {slow:.1f} ms at the 95th percentile")


with fakes.serving(lambda _: (200, REPLY)) as upstream:
    for turns in (1, 177, 1770):
        compare(upstream, list(talks.conversation(turns, words=460))[-1], 100)

print("Ollama, which also renders each prompt, with a reply of one token and of 100:")
with (
    servers.ollama(OLLAMA_CONTEXT_LENGTH="65536") as upstream,
    open_connection(ServerOptions(upstream, "builtin")) as connection,
):
    for turns in (1, 35):
        for output in (1, 100):
            request = list(talks.conversation(turns, words=460))[-1]
            compare(upstream, request | {"model": connection.name, "max_tokens": output, "stream": True}, 30)
