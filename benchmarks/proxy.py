"""What `labutils record` adds to a request, before a server that answers at once."""

import http.client
import json
import re
import tempfile
import time
from statistics import median, quantiles

from support import fakes, talks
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


with fakes.serving(lambda _: (200, REPLY)) as upstream, tempfile.TemporaryDirectory() as scratch:
    for turns in (1, 177, 1770):
        *_, request = talks.conversation(turns, words=460)
        body = json.dumps(request).encode()
        with start("record", "--upstream", upstream, "--port", "0", cwd=scratch) as recorder:
            proxy = re.search(r"http://([\d.:]+)", recorder.stdout.readline())[1]
            added = [1000 * (seconds(proxy, body) - seconds(upstream[7:], body)) for _ in range(100)]
            recorder.terminate()
        slow = quantiles(added, n=20)[-1]
        print(f"{len(body) / 1000:,.0f} kB: adds {median(added):.1f} ms, and {slow:.1f} ms at the 95th percentile")
