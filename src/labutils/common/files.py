"""Reads JSON files that carry a format version, and writes files so that a crash leaves no half of one."""

import codecs
import errno
import os
import zipfile
import zlib
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgspec

from labutils.common.errors import LabError

T = TypeVar("T")


class Versioned(msgspec.Struct):
    format: int = 1

    def check(self, file: object, known: int) -> None:
        if self.format > known:
            raise LabError(f"{file} has format {self.format}; this labutils reads format {known}. Upgrade it.")


def read_bytes(file: Traversable) -> bytes:
    try:
        return file.read_bytes().removeprefix(codecs.BOM_UTF8)
    except (zipfile.BadZipFile, zlib.error, RuntimeError):  # the last: encrypted, or an unknown compression
        raise LabError(f"{file.name} cannot be read from the zip file, which is damaged or encrypted.") from None


def read_json(file: Traversable, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(read_bytes(file), type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise LabError(f"{file} is damaged ({error}). Restore it from a copy, or make it again.") from None


def read_versioned(file: Traversable, shape: type[T], known: int) -> T:
    read_json(file, Versioned).check(file, known)
    return read_json(file, shape)


def write_whole(path: Path, content: bytes) -> None:
    """Write the file whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_whole(path, msgspec.json.format(msgspec.json.encode(value), indent=1) + b"\n")


def append_line(file: BinaryIO, line: bytes) -> None:
    """Append to an unbuffered file. A crash or a full disk can leave half a line, which must not swallow this one."""
    size = os.fstat(file.fileno()).st_size
    if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
        line = b"\n" + line
    if file.write(line) != len(line):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
