"""The HTTP that all clients share: streaming, timing the first token, and turning failures into our errors."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
import requests
import urllib3

from labutils.clients.address import Address
from labutils.clients.usage import Json, has_output, numeric_fields, read_reply, record_texts, reports_failure
from labutils.common.errors import Busy, LabError, Overflow, Refused, ServerGone, Spoiled
from labutils.runs.server_facts import Fields, Reply

CONNECT_TIMEOUT_S = 10
LOOKUP_TIMEOUT_S = 30
_OVERFLOW = re.compile(r"context (length|size|window)|exceed_context|maximum context", re.IGNORECASE)
OnToken = Callable[[], None] | None


class Http:
    def __init__(self, address: Address) -> None:
        self.address = address
        self.timeout_s: float | None = None  # for requests that name none
        self._session = requests.Session()
        self._session.headers.update({"Accept-Encoding": "identity", **address.headers})
        if address.url.startswith("http://"):
            # llama-server closes the connection after a stream, in a race with the next request on it.
            self._session.headers["Connection"] = "close"
        self._session.trust_env = not address.is_loopback  # a proxy has no place in a local timing
        self._session.auth = lambda request: request  # or requests would send a login from ~/.netrc

    @contextmanager
    def open(
        self, method: str, url: str, body: Json | bytes | None = None, timeout: float | None = None
    ) -> Iterator[requests.Response]:
        """Send a request and yield the response. By default it may take any time, as a long prefill is silent."""
        try:
            with self._session.request(
                method,
                url,
                data=msgspec.json.encode(body) if isinstance(body, dict) else body,
                headers={"Content-Type": "application/json"},
                timeout=(CONNECT_TIMEOUT_S, timeout or self.timeout_s),
                allow_redirects=False,  # a redirect would carry our headers to another host
                stream=True,
            ) as response:
                yield response
        except requests.exceptions.SSLError:
            raise LabError(f"No trusted HTTPS connection to {self.address.url}. Check the address.") from None
        except (requests.RequestException, urllib3.exceptions.HTTPError):
            raise ServerGone(
                f"The server at {self.address.url} stopped answering. Start it and run the command again; "
                "finished trials are kept."
            ) from None

    def find(self, url: str, body: Json | None = None, shape: Any = Json) -> Any:
        """Return JSON of that shape, by default an object, or None if the server has no such thing."""
        with self.open("POST" if body else "GET", url, body, LOOKUP_TIMEOUT_S) as response:
            if response.status_code in (429, 503):
                self.check(response)
            try:
                return msgspec.json.decode(response.content, type=shape) if response.ok else None
            except msgspec.DecodeError:
                return None

    def send(self, method: str, url: str, body: Json | bytes | None = None) -> bytes:
        with self.open(method, url, body) as response:
            self.check(response)
            return response.content

    def ask(self, url: str, body: Json) -> Json:
        return msgspec.json.decode(self.send("POST", url, body))

    def records(self, url: str, body: Json) -> Iterator[Json]:
        """Yield the JSON lines or server-sent events of a streamed reply, each as soon as it arrives."""
        with self.open("POST", url, body) as response:
            self.check(response)
            # Not iter_lines: on a reply that is not chunked it waits for a full buffer, hiding the first token.
            for text in record_texts(iter(lambda: response.raw.read1(65536, decode_content=True), b"")):
                try:
                    record = msgspec.json.decode(text, type=Json)
                except msgspec.DecodeError:
                    raise Spoiled("The server's reply was cut off or is not JSON. See its log.") from None
                if reports_failure(record):
                    raise self._failure(str(record.get("error") or record), "The server failed part-way")
                yield record

    def check(self, response: requests.Response) -> None:
        status = response.status_code
        if status in (429, 503):
            asked = response.headers.get("Retry-After", "")
            raise Busy(
                f"The server is busy (HTTP {status}). Run the command again later.",
                wait_s=float(asked) if asked.isdecimal() else None,
            )
        if status in (401, 403):
            raise LabError(
                f"The server refused access (HTTP {status}). Name a valid key with --api-key-env, "
                "or for a cloud model run `ollama signin`."
            )
        if status >= 300:
            raise self._failure(response.text, f"The server answered HTTP {status}")

    def _failure(self, said: str, what: str) -> LabError:
        said = " ".join(self.address.redact(said).split())[:300]
        if _OVERFLOW.search(said):
            return Overflow(
                "A prompt is longer than the server's context. Lower --tokens or --depth, or start the "
                f"server with a larger context. It said: {said}"
            )
        return Refused(f"{what}: {said}. See its log, then run the command again.")


def timed_chat(http: Http, url: str, body: Json, on_token: OnToken) -> Reply:
    """Stream one chat reply, in Ollama's or OpenAI's shape, timing its first token."""
    fields: Fields = {}
    finished = False
    wait_s = None
    started = time.perf_counter()
    for record in http.records(url, body):
        choice = (record.get("choices") or [{}])[0]
        said = has_output(record)
        finished = finished or bool(record.get("done") or choice.get("finish_reason"))
        # A single output token can be one that the server's parser swallows, such as <think>.
        if wait_s is None and (said or finished):
            wait_s = time.perf_counter() - started
        if said and on_token:
            on_token()
        fields |= numeric_fields(record)
    if not finished or wait_s is None:
        raise Spoiled("The server ended a reply without marking it done. See its log, then run the command again.")
    return read_reply(fields, wait_s, time.perf_counter() - started)
