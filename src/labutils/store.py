"""Reads and writes a run folder. Trials are appended whole and never edited; other files are replaced whole."""

import codecs
import os
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from filelock import FileLock, Timeout

from labutils.errors import LabError
from labutils.schema import FORMAT, Findings, Manifest, TrialRecord

MANIFEST = "run.json"
TRIALS = "trials.jsonl"
DRAFT = ".draft"
MAX_ZIP_BYTES = 500_000_000

T = TypeVar("T")


class _Line(msgspec.Struct):
    crc32: int
    trial: msgspec.Raw


class Versioned(msgspec.Struct):
    format: int = 1

    def check(self, file: object, known: int) -> None:
        if self.format > known:
            raise LabError(f"{file} has format {self.format}; this labutils reads format {known}. Upgrade it.")


def locate(path: Path) -> Traversable:
    """The run at `path`: a folder, or a zip of one, which is read in place and never unpacked."""
    if (path / MANIFEST).is_file():
        return path
    if not path.is_file():
        cause = f"it has no {MANIFEST}" if path.exists() else "there is no such folder"
        raise LabError(f"{path} is not a run: {cause}.")
    try:
        archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile:
        raise LabError(f"{path} is neither a run folder nor a whole zip file.") from None
    if sum(member.file_size for member in archive.infolist()) > MAX_ZIP_BYTES:
        raise LabError(f"{path} unpacks to over {MAX_ZIP_BYTES // 10**6} MB, far more than a run.")
    manifests = [name for name in archive.namelist() if name.rpartition("/")[2] == MANIFEST]
    if len(manifests) != 1:
        raise LabError(f"{path} holds {len(manifests)} runs. Zip exactly one run folder.")
    return zipfile.Path(archive, manifests[0].removesuffix(MANIFEST))


def read_bytes(file: Traversable) -> bytes:
    try:
        return file.read_bytes().removeprefix(codecs.BOM_UTF8)
    except (zipfile.BadZipFile, zlib.error, RuntimeError):  # the last: encrypted, or an unknown compression
        raise LabError(f"{file.name} cannot be read from the zip file, which is damaged or encrypted.") from None


def _decode(file: Traversable, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(read_bytes(file), type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise LabError(f"{file} is damaged ({error}). Restore it from a copy, or make it again.") from None


def read_versioned(file: Traversable, shape: type[T], known: int) -> T:
    _decode(file, Versioned).check(file, known)
    return _decode(file, shape)


def read_manifest(folder: Traversable) -> Manifest:
    return read_versioned(folder / MANIFEST, Manifest, FORMAT)


def read_trials(folder: Traversable) -> tuple[dict[str, TrialRecord], list[str]]:
    """The intact trials by key, and a notice for each line that is not one."""
    trials: dict[str, TrialRecord] = {}
    notices = []
    lines = read_bytes(folder / TRIALS).splitlines() if (folder / TRIALS).is_file() else []
    for number, text in enumerate(lines, 1):
        if not text.strip():
            continue
        try:
            line = msgspec.json.decode(text, type=_Line)
            if zlib.crc32(line.trial) != line.crc32:
                raise ValueError
            trial = msgspec.json.decode(line.trial, type=TrialRecord)
        except (msgspec.DecodeError, ValueError):
            notices.append(f"Line {number} of {TRIALS} is cut off or altered, and was left out.")
        else:
            trials.setdefault(trial.key, trial)
    return trials, notices


def _checksum(content: dict[str, Any]) -> int:
    """Of the values and not the text, so that other line endings or indentation do no harm."""
    return zlib.crc32(msgspec.json.encode(content))


def _checked_findings(file: Traversable) -> Findings:
    content = _decode(file, dict[str, Any])
    if content.pop("crc32", None) != _checksum(content):
        raise LabError(f"{file} was altered.")
    return _decode(file, Findings)


def read_findings(folder: Traversable) -> dict[str, Findings | LabError]:
    """By notebook. One damaged file costs only its own notebook."""
    found: dict[str, Findings | LabError] = {}
    for file in (folder / "findings").iterdir() if (folder / "findings").is_dir() else []:
        if file.name.endswith(".json") and not file.name.startswith("."):
            try:
                found[file.name.removesuffix(".json")] = _checked_findings(file)
            except LabError:
                found[file.name.removesuffix(".json")] = LabError(f"findings/{file.name} is damaged.")
    return found


def write(path: Path, content: bytes) -> None:
    """Whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write(path, msgspec.json.format(msgspec.json.encode(value), indent=1) + b"\n")


def write_findings(folder: Path, notebook: str, findings: Findings) -> None:
    content = msgspec.json.decode(msgspec.json.encode(findings))
    write_json(folder / "findings" / f"{notebook}.json", {"crc32": _checksum(content), **content})


def new_draft(folder: Path) -> Path:
    """Return an empty folder in which a notebook can leave findings without replacing those that it has."""
    remove_draft(folder)
    return folder / DRAFT


def publish_draft(folder: Path, notebook: str, with_findings: bool = True) -> None:
    """Move the draft into the run. The findings go last, so that they never name a figure that is not there yet."""
    earlier = read_findings(folder).get(notebook)
    drafted = {file.name for file in (folder / DRAFT).glob("figures/*")}
    for part in ["notebooks", "figures", "tables", "findings"] if with_findings else ["notebooks"]:
        for file in list((folder / DRAFT).glob(f"{part}/*")):
            (folder / part).mkdir(exist_ok=True)
            file.replace(folder / part / file.name)
    if with_findings and isinstance(earlier, Findings):
        for file in list(folder.glob("figures/*.svg")):
            if file.name not in drafted and file.stem.removeprefix(f"{notebook}-") in earlier.blocks:
                file.unlink()


def remove_draft(folder: Path) -> None:
    shutil.rmtree(folder / DRAFT, ignore_errors=True)


def append_trial(folder: Path, trial: TrialRecord) -> None:
    encoded = msgspec.json.encode(trial)
    line = msgspec.json.encode(_Line(zlib.crc32(encoded), msgspec.Raw(encoded))) + b"\n"
    with (folder / TRIALS).open("a+b") as file:
        file.seek(max(0, file.tell() - 1))
        # A crash or a full disk can leave half a line, which must not swallow this one.
        file.write(line if file.read(1) in (b"", b"\n") else b"\n" + line)
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system drops the lock when its holder dies, so a killed study never blocks the next."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise LabError(f"Another study is running in {folder}. Wait for it, or give another --run.") from None
    try:
        yield
    finally:
        lock.release()
