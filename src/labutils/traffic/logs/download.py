"""Fetches WEKA's traces from their publisher, as one archive. A pinned git id vouches for every file in it."""

import hashlib
import shutil
import tarfile
import zlib
from pathlib import Path, PurePosixPath
from typing import IO, cast

import requests
import urllib3
from tqdm.utils import CallbackIOWrapper

from labutils.common import paths
from labutils.common.errors import LabError
from labutils.common.privacy import scrub_paths
from labutils.common.progress import progress_bar
from labutils.runs import run_folder

COMMIT = "94f6046dfd9c0c8bc0cdb24a5aa6579bac8669bf"
TREE = "c1c42d99e58a5a8d17f5ec77eaf605841ab9694e"  # git rev-parse COMMIT:traces
ARCHIVE = f"https://codeload.github.com/callanjfox/kv-cache-tester/tar.gz/{COMMIT}"
MOST_BYTES = 2_000_000_000  # far more than the traces
RETRIES = urllib3.Retry(3, backoff_factor=2, status_forcelist=[429, 500, 502, 503, 504], raise_on_status=False)
_AGAIN = "Run the command again."


def _git_id(kind: str, content: bytes) -> bytes:
    return hashlib.sha1(f"{kind} {len(content)}\0".encode() + content).digest()


def _folder() -> Path:
    return paths.tools() / f"traces-{COMMIT[:7]}"


def _traces() -> list[Path]:
    return sorted(file for file in _folder().glob("*.json") if not file.name.startswith("."))


def downloaded_traces() -> Path | None:
    """Return the folder of an earlier download, if it was finished and is still intact."""
    tree = b"".join(f"100644 {file.name}\0".encode() + _git_id("blob", file.read_bytes()) for file in _traces())
    return _folder() if _git_id("tree", tree).hex() == TREE else None


def fetch_traces() -> Path:
    """Return the folder of traces, after fetching them if they are missing or damaged."""
    if downloaded_traces():
        return _folder()
    try:
        with run_folder.locked(_folder()):
            _fetch()
    except (requests.RequestException, urllib3.exceptions.HTTPError, tarfile.TarError, EOFError, zlib.error) as error:
        raise LabError(f"GitHub's archive did not arrive whole ({type(error).__name__}). {_AGAIN}") from None
    except OSError as error:
        place = scrub_paths(str(_folder()))  # this message goes into the report
        raise LabError(f"The traces cannot be saved in {place}: {error.strerror}. {_AGAIN}") from None
    if not downloaded_traces():
        raise LabError("The traces that arrived are not the pinned ones, and are not used. Check for a proxy.")
    return _folder()


def _fetch() -> None:
    with requests.Session() as web:
        web.mount(ARCHIVE, requests.adapters.HTTPAdapter(max_retries=RETRIES))
        with web.get(ARCHIVE, timeout=120, stream=True) as response:
            if not response.ok:
                wait = " GitHub limits requests, so wait a while." if response.status_code in (403, 429) else ""
                raise LabError(f"GitHub answered HTTP {response.status_code}.{wait} {_AGAIN}")
            for file in _traces():
                file.unlink()
            with progress_bar(desc="Downloading the traces", unit="B", unit_scale=True, mininterval=2) as bar:
                _unpack(cast(IO[bytes], CallbackIOWrapper(bar.update, response.raw, "read")))


def _unpack(stream: IO[bytes]) -> None:
    size = 0
    with tarfile.open(fileobj=stream, mode="r|*") as archive:
        for member in archive:
            name, size = PurePosixPath(member.name), size + member.size
            if size > MOST_BYTES:
                return
            content = archive.extractfile(member) if member.isfile() else None
            if content and name.parts[1:-1] == ("traces",) and name.suffix == ".json":
                with (_folder() / name.name).open("wb") as file:
                    shutil.copyfileobj(content, file)
