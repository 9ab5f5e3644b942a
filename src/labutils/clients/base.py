"""What every client offers, and the HTTP that they share."""

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec
import requests
import urllib3

from labutils.clients.endpoint import Endpoint
from labutils.clients.usage import Fields, Reply, has_output, numeric_fields, read_reply, record_texts
from labutils.errors import Busy, LabError, Overflow, Refused, ServerGone, Spoiled

Json = dict[str, Any]
OnToken = Callable[[], None] | None

CONNECT_TIMEOUT_S = 10
LOOKUP_TIMEOUT_S = 30
_OVERFLOW = re.compile(r"context (length|size|window)|exceed_context|maximum context", re.IGNORECASE)


class ServerInfo(msgspec.Struct, kw_only=True, frozen=True):
    kind: str  # ollama, ollama-v1, llama-server, vllm, sglang, mlx-lm, lm-studio, deepseek or openai
    version: str = "unknown"


class ModelInfo(msgspec.Struct, kw_only=True):
    name: str
    digest: str = ""
    engine: str = ""
    details: str = ""
    context: int | None = None
    weights_bytes: int | None = None
    kv_bytes_per_token: int | None = None
    stores_prompts: bool = False  # its engine keeps displaced prompts in memory
    stepped: bool = False  # sliding-window or recurrent: it resumes only at checkpoints
    refuses_overflow: bool = False  # Ollama answers an overlong prompt with an error, and does not cut it
    builtin: bool = False
    cloud: bool = False
    instead_of: str | None = None  # the default model that was missing


class Activity(msgspec.Struct):
    """What a server shows of all its clients' requests."""

    marks: dict[str, object]  # for each model or slot, a value that every request to it changes
    working: bool = False  # a request is known to be running

    def changed_since(self, earlier: "Activity") -> set[str]:
        return {name for name, mark in self.marks.items() if earlier.marks.get(name) != mark}


class Rendered(msgspec.Struct):
    text: str
    tokens: Sequence[int] | None = None

    @property
    def units(self) -> Sequence[int]:
        """Tokens or, with no tokenizer to ask, bytes."""
        return self.tokens or self.text.encode()


class Http:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._session = requests.Session()
        self._session.headers.update({"Accept-Encoding": "identity", **endpoint.headers})
        if endpoint.url.startswith("http://"):
            # llama-server closes the connection after a stream, in a race with the next request on it.
            self._session.headers["Connection"] = "close"
        self._session.trust_env = not endpoint.is_loopback  # a proxy has no place in a local timing
        self._session.auth = lambda request: request  # or requests would send a login from ~/.netrc

    @contextmanager
    def open(
        self, method: str, url: str, body: Json | bytes | None = None, timeout: float | None = None
    ) -> Iterator[requests.Response]:
        """No read timeout by default: a server is silent for the whole of a long prefill."""
        try:
            with self._session.request(
                method,
                url,
                data=msgspec.json.encode(body) if isinstance(body, dict) else body,
                headers={"Content-Type": "application/json"},
                timeout=(CONNECT_TIMEOUT_S, timeout),
                allow_redirects=False,  # a redirect would carry our headers to another host
                stream=True,
            ) as response:
                yield response
        except requests.exceptions.SSLError:
            raise LabError(f"No trusted HTTPS connection to {self.endpoint.url}. Check the address.") from None
        except (requests.RequestException, urllib3.exceptions.HTTPError):
            raise ServerGone(
                f"The server at {self.endpoint.url} stopped answering. Start it and run the command again; "
                "finished trials are kept."
            ) from None

    def find(self, url: str, body: Json | None = None, shape: Any = Json) -> Any:
        """JSON of that shape, by default an object, or None where the server has no such thing."""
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
        """The JSON lines or server-sent events of a streamed reply, each as soon as it arrives."""
        with self.open("POST", url, body) as response:
            self.check(response)
            # Not iter_lines: on a reply that is not chunked it waits for a full buffer, hiding the first token.
            for text in record_texts(iter(lambda: response.raw.read1(65536, decode_content=True), b"")):
                try:
                    record = msgspec.json.decode(text, type=Json)
                except msgspec.DecodeError:
                    raise Spoiled("The server's reply was cut off or is not JSON. See its log.") from None
                if record.get("error"):
                    raise self._failure(str(record["error"]), "The server failed part-way")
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
        said = " ".join(self.endpoint.redact(said).split())[:300]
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


class Client(ABC):
    """A request in, a Reply out. Methods that only some servers support do nothing on the others."""

    def __init__(self, http: Http, url: str, server: ServerInfo) -> None:
        self.http = http
        self.url = url
        self.server = server

    @abstractmethod
    def model_info(self, name: str) -> ModelInfo | None:
        """None where the server does not have the model."""

    @abstractmethod
    def chat(self, model: str, chat: Json, context: int | None, limit: int = 1, on_token: OnToken = None) -> Reply:
        """`chat` holds messages, tools and effort in OpenAI's shape, and `limit` is the most tokens of output.

        With `context` None, the request is an ordinary client's: the server's defaults apply.
        """

    def render(self, model: str, chat: Json, context: int | None) -> Rendered | None:
        """The prompt that the server would make of it, where it tells. Nothing is read or cached."""
        return None

    def loaded_context(self, model: str) -> int | None:
        """The context that the server really gave the model, where it tells."""
        return None

    def activity(self) -> Activity | None:
        """None where the server shows nothing of other clients."""
        return None

    def unload(self, model: str) -> None:  # noqa: B027
        """Free the model and its stored prompts, where the server can."""
