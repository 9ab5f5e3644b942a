"""Reads hash traces: one JSON file a conversation, each prompt a list of ids with one id for each whole block."""

import codecs
import lzma
import math
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import IO, Annotated, Any

import msgspec
import pandas as pd

from labutils.common import paths
from labutils.common.errors import LabError
from labutils.traffic.logs import turns

MAX_FILE_BYTES = 500_000_000
_ROW = ("model", "time_s", "wait_s", "predecessor", "prompt_tokens", "cached_tokens", "reread_tokens", "outcome")
_decode_ids = msgspec.json.Decoder(list[int]).decode


class _Entry(msgspec.Struct):
    """A request, or a sub-agent with requests of its own."""

    t: float = math.nan
    model: str | None = None
    ttft: float | None = None
    tokens: Annotated[int, msgspec.Meta(ge=0, le=10**9)] | None = msgspec.field(name="in", default=None)
    hash_ids: msgspec.Raw = msgspec.Raw()
    requests: list["_Entry"] | None = None


class _Trace(msgspec.Struct):
    block_size: Annotated[int, msgspec.Meta(gt=0)]
    requests: list[_Entry]


def _wanted(name: str) -> bool:
    return name.lower().endswith(".json") and not PurePosixPath(name).name.startswith(".")  # macOS adds ._ files


def _files(path: Path, limit: int) -> Iterator[tuple[str, bytes]]:
    """Yield the name and the first `limit` bytes of each JSON file at `path`."""

    def read(file: IO[bytes] | None) -> bytes:
        assert file is not None
        with file:
            return file.read(limit).removeprefix(codecs.BOM_UTF8)

    try:
        if path.is_dir() or _wanted(path.name):
            folder = path / "traces" if (path / "traces").is_dir() else path
            for file in sorted(folder.iterdir()) if path.is_dir() else [path]:
                if _wanted(file.name) and not file.is_dir():
                    yield file.name, read(file.open("rb"))
        elif tarfile.is_tarfile(path):
            with tarfile.open(path) as tar:
                yield from ((m.name, read(tar.extractfile(m))) for m in tar if m.isfile() and _wanted(m.name))
        elif zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                yield from ((name, read(archive.open(name))) for name in archive.namelist() if _wanted(name))
    except (OSError, EOFError, RuntimeError, tarfile.TarError, zipfile.BadZipFile, lzma.LZMAError, zlib.error) as error:
        raise LabError(f"{path} cannot be read ({error}). Check the path, or copy it again.") from None


def is_traces(path: str | Path) -> bool:
    starts = islice(_files(Path(path), 65_536), 20)
    return Path(path).exists() and any(re.search(rb'"hash_ids"\s*:\s*\[', start) for _, start in starts)


def _compare(before: bytes, blocks_before: int, ids: bytes) -> tuple[int, int]:
    """Return how many blocks `ids` has, and how many of them open `before` too. Both are JSON lists."""
    # Nearly every list repeats the text of the last one up to its final id, and only the rest needs decoding.
    cut = before.rfind(b",") + 1
    cut, shared = (cut, blocks_before - 1) if cut and ids.startswith(before[:cut]) else (1, 0)
    old, new = _decode_ids(b"[" + before[cut:]), _decode_ids(b"[" + ids[cut:])
    differing = (index for index, (a, b) in enumerate(zip(old, new, strict=False)) if a != b)
    return shared + len(new), shared + next(differing, min(len(old), len(new)))


def _add_rows(rows: list[tuple[Any, ...]], entries: list[_Entry], block: int, began_s: float = 0) -> None:
    back_to, before, blocks_before = None, b"[]", 0
    for entry in entries:
        if entry.requests is not None:
            _add_rows(rows, entry.requests, block, began_s + entry.t)
            continue
        ids = bytes(entry.hash_ids)
        if entry.tokens is None or not ids:
            raise ValueError("a request has no `in` or no `hash_ids`")
        blocks, shared = _compare(before, blocks_before, ids)
        if abs(blocks * block - entry.tokens) >= block:
            raise ValueError(f"a request of {entry.tokens:,} tokens has {blocks:,} blocks of {block}")
        lost = min(blocks, blocks_before) - shared
        reread = block * lost if lost > 1 else 0  # a last block that differs alone is an artefact of the hashing
        outcome = "append" if shared >= blocks_before - 1 else "break"
        if back_to is None:
            outcome = "start"
        cached = min(block * shared, entry.tokens)
        rows.append((entry.model, began_s + entry.t, entry.ttft, back_to, entry.tokens, cached, reread, outcome))
        back_to, before, blocks_before = len(rows) - 1, ids, blocks


def read_traces(path: str | Path) -> pd.DataFrame:
    """Return the table of turns for a folder, one file or an archive.

    Its cached tokens are expected: those of ideal reuse.
    """
    path = paths.resolve(path)
    found: dict[str, list[tuple[Any, ...]] | str] = {}
    for name, content in _files(path, MAX_FILE_BYTES + 1):
        if len(content) > MAX_FILE_BYTES:
            raise LabError(f"{name} is over {MAX_FILE_BYTES // 10**6} MB, the limit for one trace. Leave it out.")
        try:
            trace = msgspec.json.decode(content, type=_Trace)
            rows: list[tuple[Any, ...]] = []
            _add_rows(rows, trace.requests, trace.block_size)
            found[name] = rows
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            found[name] = str(error)  # harmless if it turns out to lie outside an archive's traces/
    in_traces = [name for name in found if PurePosixPath(name).parent.name == "traces"]
    names: list[str] = []
    rows, offsets = [], []
    for name in sorted(in_traces or found):
        part = found[name]
        if isinstance(part, str):
            raise LabError(f"{name} in {path} is damaged or is not a trace ({part}). Replace it or remove it.")
        names += [name] * len(part)
        offsets += [len(rows)] * len(part)
        rows += part
    if not rows:
        raise LabError(f"{path} holds no traces. Give a folder of their JSON files, one file, or a tar or zip of them.")
    columns: dict[str, Any] = dict(zip(_ROW, zip(*rows, strict=True), strict=True))
    columns["predecessor"] = pd.array(columns["predecessor"], "Int64") + offsets
    return turns.turns_table(conversation=names, **columns)
