"""The records of a JSON file, one at a time: its lines, its array, or a HAR file's entries. It may be gzipped."""

import codecs
import gzip
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeVar, cast

import msgspec

from labutils.common.errors import LabError
from labutils.traffic.record.request_settings import TOO_DEEP

MAX_RECORD_BYTES = 64_000_000
MAX_DOCUMENT_BYTES = 500_000_000  # a file that is one JSON value must be held whole
BUFFER_BYTES = 2**22  # a line that fits in it is copied once, and not joined from pieces
TOO_LARGE = f"it is over the limit of {MAX_RECORD_BYTES // 10**6} MB"
_ONE_DOCUMENT = re.compile(rb'\s*(\[\s*[{\]]|\{\s*("log"\s*:\s*\{|("object"\s*:\s*"list",\s*)?"data"\s*:\s*\[))')

T = TypeVar("T")


class _Har(msgspec.Struct):
    entries: list[msgspec.Raw]


class _Wrapped(msgspec.Struct):
    log: _Har | None = None
    data: list[msgspec.Raw] = []


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb", buffering=BUFFER_BYTES) as file:
            yield cast(IO[bytes], file)
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise LabError(f"{path} is not a whole gzip file. Copy it again.") from None


def decode(text: bytes, shape: type[T]) -> T:
    if len(text) > MAX_RECORD_BYTES:
        raise ValueError(TOO_LARGE)
    return _decode_any_size(text, shape)


def _decode_any_size(text: bytes, shape: Any) -> Any:
    try:
        return msgspec.json.decode(text, type=shape)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    except msgspec.DecodeError as error:
        if not re.search("surrogate|hex escape|utf-16", str(error)):
            raise
    # Agents in JavaScript cut tool output in the middle of an emoji, and servers accept that.
    return _decode_any_size(json.dumps(json.loads(text), ensure_ascii=False).encode(errors="replace"), shape)


def records(path: Path) -> Iterator[tuple[int, bytes]]:
    """Yield each record after its line number or its place in the list. Only a line that was cut has no line end."""
    with opened(path) as file:
        if _ONE_DOCUMENT.match(file.peek(256).removeprefix(codecs.BOM_UTF8)):  # type: ignore[attr-defined]
            for number, record in enumerate(_listed(path, file.read(MAX_DOCUMENT_BYTES + 1)), 1):
                yield number, bytes(record) + b"\n"
            return
        for number, text in enumerate(iter(lambda: file.readline(MAX_RECORD_BYTES + 1), b""), 1):
            rest = text
            while len(rest) > MAX_RECORD_BYTES and not rest.endswith(b"\n"):
                rest = file.readline(MAX_RECORD_BYTES + 1)
            text = text.removeprefix(codecs.BOM_UTF8)
            if text and not text.isspace():
                yield number, text


def _listed(path: Path, text: bytes) -> list[msgspec.Raw]:
    if len(text) > MAX_DOCUMENT_BYTES:
        raise LabError(f"{path} is one JSON value of over {MAX_DOCUMENT_BYTES // 10**6} MB. Export it in parts.")
    try:
        found = _decode_any_size(text.removeprefix(codecs.BOM_UTF8), list[msgspec.Raw] | _Wrapped)
    except (ValueError, RecursionError):
        raise LabError(
            f"{path} begins as a JSON array or a HAR file, but is cut off or damaged. Export it again."
        ) from None
    if isinstance(found, list):
        return found
    return found.log.entries if found.log else found.data
