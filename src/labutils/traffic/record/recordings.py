"""Recordings on disk: our own, plain lines of requests, and the folder of OLLAMA_DEBUG_LOG_REQUESTS."""

import codecs
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from labutils.common.errors import LabError
from labutils.common.files import Versioned, append_line
from labutils.runs.server_facts import Reply
from labutils.traffic.record.request_formats import TOO_DEEP, Body, Prompt, PromptReader

FORMAT = 1
MAX_REQUEST_BYTES = 64_000_000
TOO_LARGE = f"it is over the limit of {MAX_REQUEST_BYTES // 10**6} MB"
CHAT_ROUTE = re.compile(r"(/api/(chat|generate)|(/v1)?/(chat/completions|completions|responses|messages))/?$")

T = TypeVar("T")


class Exchange(Versioned, kw_only=True):
    """One line. Only `request` is needed; docs/formats.md explains the rest."""

    format: int = FORMAT
    ts: float | str | None = None
    path: str | None = None
    headers: dict[str, Any] | None = None
    status: int | None = None
    complete: bool = True
    reply: Reply | None = None
    request: Body | None = None

    @property
    def time_s(self) -> float | None:
        if isinstance(self.ts, str):
            with suppress(ValueError):
                return datetime.fromisoformat(self.ts).timestamp()
            return None
        return self.ts


def decode(text: bytes, shape: type[T]) -> T:
    if len(text) > MAX_REQUEST_BYTES:
        raise ValueError(TOO_LARGE)
    try:
        return msgspec.json.decode(text, type=shape)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    except msgspec.DecodeError as error:
        if not re.search("surrogate|hex escape|utf-16", str(error)):
            raise
    # Agents in JavaScript cut tool output in the middle of an emoji, and servers accept that.
    return decode(json.dumps(json.loads(text), ensure_ascii=False).encode(errors="replace"), shape)


class Recording:
    """The chat requests of one file or log folder, read one at a time."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.notices: list[str] = []
        self.damaged = False  # a whole line could not be read

    def __iter__(self) -> Iterator[tuple[int, Exchange, Prompt]]:
        """Yield each chat request after its line number or, in a log folder, its place among the files."""
        reader, others = PromptReader(), 0
        for number, text, body_file in self._bodies() if self.path.is_dir() else self._lines():
            try:
                exchange = _logged(body_file, text) if body_file else self._exchange(text)
                if exchange.request is None and exchange.path is None:
                    raise ValueError("it has no `request`")
                is_chat = exchange.path is None or CHAT_ROUTE.search(exchange.path.partition("?")[0])
                prompt = reader.read(exchange.request) if is_chat and exchange.request else None
            except ValueError as error:  # msgspec's errors too
                place = f"{self.path.name}, {body_file.name if body_file else f'line {number}'}"
                cut_off = "truncated" in str(error) and not text.endswith(b"\n")
                self.damaged |= not cut_off
                self.notices.append(f"{place} is left out: {'it is cut off' if cut_off else error}.")
                continue
            if prompt:
                yield number, exchange, prompt
            else:
                others += 1
        if others:
            self.notices.append(f"{self.path.name}: {others} requests hold no prompt, and are left out.")

    def _exchange(self, text: bytes) -> Exchange:
        try:
            exchange = decode(text, Exchange)
        except msgspec.ValidationError:
            decode(text, Versioned).check(self.path, FORMAT)
            raise
        exchange.check(self.path, FORMAT)
        return exchange

    def _lines(self) -> Iterator[tuple[int, bytes, None]]:
        with self.path.open("rb", buffering=2**20) as file:
            for number, text in enumerate(iter(lambda: file.readline(MAX_REQUEST_BYTES + 1), b""), 1):
                rest = text
                while len(rest) > MAX_REQUEST_BYTES and not rest.endswith(b"\n"):
                    rest = file.readline(MAX_REQUEST_BYTES + 1)
                text = text.removeprefix(codecs.BOM_UTF8)
                if text and not text.isspace():
                    yield number, text, None

    def _bodies(self) -> Iterator[tuple[int, bytes, Path]]:
        for number, file in enumerate(sorted(self.path.glob("*_body.json")), 1):
            with file.open("rb") as body:
                yield number, body.read(MAX_REQUEST_BYTES + 1).removeprefix(codecs.BOM_UTF8), file


def _logged(file: Path, text: bytes) -> Exchange:
    return Exchange(ts=file.name.partition("-")[0], request=decode(text, Body))


def find(path: Path) -> list[Path]:
    """Return the recordings at `path`: itself, or the .jsonl files and log folders under it."""
    if not path.is_dir():
        return [path]
    found = {*path.rglob("*.jsonl"), *(file.parent for file in path.rglob("*_body.json"))}
    return sorted(file for file in found if not file.name.startswith("."))


class Writer:
    """Appends whole lines to a file that only its owner can read."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = open(path, "a+b", 0, opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
        if path.is_file():
            if not b'{"format":'.startswith(os.pread(self._file.fileno(), 10, 0)):
                self.close()
                raise LabError(f"{path} exists and is not one of our recordings. Give --out another name.")
            path.chmod(0o600)

    def append(self, exchange: Exchange, request: bytes) -> bytes:
        """Append the exchange and return its line.

        The request is kept as sent, but for line breaks between its values.
        """
        decode(request, msgspec.Raw)
        envelope = msgspec.json.encode(exchange).removesuffix(b"null}")
        line = b"".join([envelope, request.replace(b"\n", b" ").replace(b"\r", b" "), b"}\n"])
        append_line(self._file, line)
        return line

    def close(self) -> None:
        self._file.close()


CONVERSATION_HEADER = re.compile(r"session|conversation|thread")
SUMMARY_HEADER = re.compile(r"compact")


def is_recording(path: Path) -> bool:
    return (path.suffix == ".jsonl" and path.is_file()) or any(path.glob("*_body.json"))
