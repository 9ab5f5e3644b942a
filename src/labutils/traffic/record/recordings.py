"""Recordings on disk: our own, plain lines of requests, other tools' captures, and Ollama's log of requests."""

import codecs
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec

from labutils.common.epochs import units_per_second
from labutils.common.errors import LabError
from labutils.common.files import Versioned, append_line
from labutils.runs.server_facts import Reply
from labutils.traffic.record.captures import Capture, is_capture
from labutils.traffic.record.json_files import MAX_RECORD_BYTES, decode, records
from labutils.traffic.record.reply_streams import ends_in_failure
from labutils.traffic.record.request_formats import Prompt, PromptReader
from labutils.traffic.record.request_settings import Body, as_ollama_reads
from labutils.traffic.record.upstream import Rendering, Upstream, hosted_upstream

FORMAT = 1
_OPENING = b'{"format":'  # of every line that we write
CHAT_ROUTE = re.compile(r"(/api/(chat|generate)|(/v1)?/(chat/completions|completions|responses|messages))/?$")


class Exchange(Versioned, kw_only=True):
    """One line. Only `request` is needed; docs/formats.md explains the rest."""

    format: int = FORMAT
    ts: float | str | None = None
    path: str | None = None
    headers: dict[str, Any] | None = None
    status: int | None = None
    complete: bool = True
    server: Upstream | None = None
    rendering: Rendering | None = None
    reply: Reply | None = None
    request: Body | None = None

    @property
    def time_s(self) -> float | None:
        if isinstance(self.ts, str):
            with suppress(ValueError):
                return datetime.fromisoformat(self.ts).timestamp()
            return None
        return None if self.ts is None else self.ts / units_per_second(self.ts)


class Recording:
    """The chat requests of one file or log folder, read one at a time."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.notices: list[str] = []
        self.damaged = False  # a whole line could not be read
        self._is_capture: bool | None = None  # unknown until a record has been read

    def __iter__(self) -> Iterator[tuple[int, Exchange, Prompt]]:
        """Yield each chat request after its line number or, in a log folder, its place among the files."""
        reader, others = PromptReader(), 0
        for number, text, body_file in self._bodies() if self.path.is_dir() else self._records():
            try:
                exchanges = [_logged(body_file, text)] if body_file else self._exchanges(text)
                prompts = [prompt_of(exchange, reader) for exchange in exchanges]
            except ValueError as error:  # msgspec's errors too
                place = f"{self.path.name}, {body_file.name if body_file else f'line {number}'}"
                cut_off = _is_torn(text)
                self.damaged |= not cut_off
                self.notices.append(f"{place} is left out: {'it is cut off' if cut_off else error}.")
                continue
            for exchange, prompt in zip(exchanges, prompts, strict=True):
                if prompt:
                    yield number, exchange, prompt
                else:
                    others += 1
        if others:
            self.notices.append(f"{self.path.name}: {others} requests hold no prompt, and are left out.")

    def _exchanges(self, text: bytes) -> list[Exchange]:
        if self._is_capture or (self._is_capture is None and is_capture(text)):
            self._is_capture = True
            return _captured(decode(text, Capture))
        try:
            exchange = decode(text, Exchange)
        except msgspec.ValidationError:
            decode(text, Versioned).check(self.path, FORMAT)
            raise
        exchange.check(self.path, FORMAT)
        self._is_capture = False
        return [exchange]

    def _records(self) -> Iterator[tuple[int, bytes, None]]:
        return ((number, text, None) for number, text in records(self.path))

    def _bodies(self) -> Iterator[tuple[int, bytes, Path]]:
        for number, file in enumerate(sorted(self.path.glob("*_body.json")), 1):
            with file.open("rb") as body:
                yield number, body.read(MAX_RECORD_BYTES + 1).removeprefix(codecs.BOM_UTF8), file


def _is_torn(line: bytes) -> bool:
    """Return whether a crash cut the line short. The recorder may since have added further lines after it."""
    is_ours = _OPENING.startswith(line.rstrip()[: len(_OPENING)])
    if line.endswith(b"\n") and not is_ours:
        return False
    try:
        decode(re.sub(rb"(?<=\d[.e])\Z|(?<=-)\Z", b"0", line.rstrip(b"\r\n")), msgspec.Raw)  # half a number is no error
    except ValueError as error:
        return "truncated" in str(error)
    return False


def _logged(file: Path, text: bytes) -> Exchange:
    return Exchange(ts=file.name.partition("-")[0], request=decode(text, Body))


def _captured(capture: Capture) -> list[Exchange]:
    bare = Exchange(ts=capture.ts, path=capture.path, headers=capture.headers, status=capture.status)
    bare.complete = capture.status is not None and not ends_in_failure(capture.reply_text)
    bare.server = hosted_upstream(capture.request.url or "")
    if not CHAT_ROUTE.search(capture.path):
        return [bare]
    return [
        bare if body == b"null" else msgspec.structs.replace(bare, request=decode(body, Body), reply=reply)
        for body, reply in capture.exchanges()
    ]


def prompt_of(exchange: Exchange, reader: PromptReader) -> Prompt | None:
    if exchange.request is None and exchange.path is None:
        raise ValueError("it has no `request`")
    is_chat = exchange.path is None or CHAT_ROUTE.search(exchange.path.partition("?")[0])
    if not (is_chat and exchange.request):
        return None
    is_ollama = exchange.server is not None and exchange.server.kind == "ollama"
    return reader.read(as_ollama_reads(exchange.request, exchange.path) if is_ollama else exchange.request)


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
            if not _OPENING.startswith(os.pread(self._file.fileno(), len(_OPENING), 0).partition(b"\n")[0]):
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
SUMMARY_MARK = re.compile(r'"request_kind": ?"compaction"')  # in a header's value


def opens_as_recording(path: Path) -> bool:
    """Return whether this is plainly a file of recorded requests. It may still be one if not."""
    if not (path.suffix == ".jsonl" and path.is_file()):
        return False
    with suppress(ValueError, StopIteration):
        return decode(next(records(path))[1], Exchange).request is not None
    return False


def is_recording(path: Path) -> bool:
    return (path.suffix in (".jsonl", ".har") and path.is_file()) or any(path.glob("*_body.json"))
