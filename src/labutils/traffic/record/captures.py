"""Whole requests as other tools capture them: a HAR file, claude-trace and claude-tap."""

import base64
from typing import Any
from urllib.parse import urlsplit

import msgspec
from msgspec import Raw, Struct

from labutils.runs.server_facts import Reply
from labutils.traffic.record.json_files import decode
from labutils.traffic.record.reply_streams import read_chunks

_NOTHING = Raw(b"null")


class _Content(Struct):
    text: str | None = None
    encoding: str | None = None


class _Header(Struct):
    name: str
    value: str


class _Request(Struct, rename={"post_data": "postData"}):
    method: str | None = None
    url: str | None = None
    path: str | None = None
    timestamp: float | None = None
    headers: dict[str, Any] | list[_Header] = {}
    body: Raw = _NOTHING
    post_data: _Content | None = None
    ws_events: list[Raw] = []


class _Response(Struct):
    status: int | None = None
    status_code: int | None = None
    content: _Content | None = None
    body_raw: str | None = None
    body: Raw = _NOTHING
    ws_events: list[Raw] = []


class Capture(Struct, rename={"started": "startedDateTime"}):
    request: _Request
    response: _Response | None = None
    started: str | None = None
    timestamp: str | float | None = None

    @property
    def ts(self) -> str | float | None:
        return self.started or self.request.timestamp or self.timestamp

    @property
    def path(self) -> str:
        return urlsplit(self.request.url or self.request.path or "").path

    @property
    def headers(self) -> dict[str, Any]:
        headers = self.request.headers
        return headers if isinstance(headers, dict) else {header.name: header.value for header in headers}

    @property
    def status(self) -> int | None:
        """None if no reply came, which a HAR file writes as 0."""
        return (self.response.status or self.response.status_code or None) if self.response else None

    @property
    def body(self) -> bytes:
        sent = self.request.post_data
        return sent.text.encode() if sent and sent.text else bytes(self.request.body)

    @property
    def reply_text(self) -> bytes:
        response = self.response
        if response is None:
            return b""
        if response.content and response.content.text:
            text = response.content.text.encode()
            return base64.b64decode(text) if response.content.encoding == "base64" else text
        if response.body_raw:
            return response.body_raw.encode()
        return b"\n".join(msgspec.json.format(each, indent=0) for each in response.ws_events or [response.body])

    @property
    def reply(self) -> Reply | None:
        """The reply's counts. A capture does not show when its first token came, so it has no times."""
        return read_chunks([(0.0, self.reply_text)]) if self.response else None

    def exchanges(self) -> list[tuple[bytes, Reply | None]]:
        """Return each request's body with its reply. One WebSocket can carry several."""
        sent = _of_type("response.create", self.request.ws_events)
        if not sent:
            return [(self.body, self.reply)]
        completed = _of_type("response.completed", self.response.ws_events if self.response else [])
        replies = [read_chunks([(0.0, event)]) for event in completed]
        # If one has no reply, we cannot tell which.
        return list(zip(sent, replies if len(replies) == len(sent) else [None] * len(sent), strict=True))


class _Event(Struct):
    type: Any = None


def _of_type(kind: str, events: list[Raw]) -> list[bytes]:
    return [bytes(event) for event in events if decode(bytes(event), _Event).type == kind]


def is_capture(record: bytes) -> bool:
    """Return whether the record wraps its request in an HTTP one. In our own recordings, it stands bare."""
    try:
        request = decode(record, Capture).request
    except ValueError:
        return False
    return bool(request.method and (request.url or request.path))
