"""Reads and writes a run folder. Trials are appended whole and never edited; other files are replaced whole."""

import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources.abc import Traversable
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout

from labutils.common import paths
from labutils.common.errors import LabError
from labutils.common.files import append_line, read_bytes, read_versioned
from labutils.common.privacy import scrub_paths
from labutils.runs.records import FORMAT, Manifest, TrialRecord

MANIFEST = "run.json"
TRIALS = "trials.jsonl"
MAX_ZIP_BYTES = 500_000_000


class _Line(msgspec.Struct):
    crc32: int
    trial: msgspec.Raw


def locate(path: Path) -> Traversable:
    """Return the run at `path`: a folder, or a zip of one, which is read in place and never unpacked."""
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


def read_manifest(folder: Traversable) -> Manifest:
    return read_versioned(folder / MANIFEST, Manifest, FORMAT)


def read_trials(folder: Traversable) -> tuple[dict[str, TrialRecord], list[str]]:
    """Return the intact trials by key, and a notice for each line that is not one."""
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


def append_trial(folder: Path, trial: TrialRecord) -> None:
    encoded = msgspec.json.encode(trial)
    line = msgspec.json.encode(_Line(zlib.crc32(encoded), msgspec.Raw(encoded))) + b"\n"
    with (folder / TRIALS).open("a+b", buffering=0) as file:
        append_line(file, line)
        os.fsync(file.fileno())


def is_run(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def refuse_if_occupied(folder: Path) -> None:
    """Keep a new run out of a folder that holds something else."""
    if folder.is_file():
        advice = "Unpack it first" if zipfile.is_zipfile(folder) else "Name a folder"
        raise LabError(f"{folder} is a file, and only a run's folder can be continued or replayed. {advice}.")
    if folder.exists() and not is_run(folder) and any(not file.name.startswith(".") for file in folder.iterdir()):
        raise LabError(f"{folder} holds other files and is not a run. Name a new or empty folder.")


def refuse_to_measure_into(folder: Path) -> None:
    """Keep a study or a tuning out of a folder that holds something else, or the reference run."""
    refuse_if_occupied(folder)
    if is_reference(folder):
        raise LabError("The reference run is never changed. Give --run another folder, or none.")


def is_reference(folder: Path) -> bool:
    return folder.exists() and folder.samefile(paths.reference_run())


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other processes from writing to the folder. The lock ends with its holder, so a kill blocks nobody."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise LabError(
            f"Another study is running in {scrub_paths(str(folder))}. Wait for it, or give another --run."
        ) from None
    try:
        yield
    finally:
        lock.release()
