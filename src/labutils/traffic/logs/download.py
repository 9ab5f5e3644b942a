"""Fetches WEKA's traces from their publisher. One pinned git id vouches for the listing, and that for each file."""

import hashlib
from pathlib import Path

import msgspec
import requests

from labutils.common import paths
from labutils.common.errors import LabError
from labutils.common.files import write_whole
from labutils.common.privacy import scrub_paths
from labutils.common.progress import progress_bar
from labutils.runs import run_folder

REPOSITORY = "callanjfox/kv-cache-tester"
COMMIT = "94f6046dfd9c0c8bc0cdb24a5aa6579bac8669bf"
TREE = "c1c42d99e58a5a8d17f5ec77eaf605841ab9694e"  # git rev-parse COMMIT:traces
API, RAW = "https://api.github.com", "https://raw.githubusercontent.com"
_RESUME = "Run the command again; finished files are kept."


class _File(msgspec.Struct):
    path: str
    mode: str
    sha: str
    size: int


class _Listing(msgspec.Struct):
    tree: list[_File]


def _git_id(kind: str, content: bytes) -> str:
    return hashlib.sha1(f"{kind} {len(content)}\0".encode() + content).hexdigest()


def _verified(listing: bytes) -> list[_File]:
    """Return the listing's files, or none if it is not the pinned one."""
    try:
        files = sorted(msgspec.json.decode(listing, type=_Listing).tree, key=lambda file: file.path)
        tree = b"".join(f"{file.mode} {file.path}\0".encode() + bytes.fromhex(file.sha) for file in files)
    except (msgspec.DecodeError, ValueError):
        return []
    return files if _git_id("tree", tree) == TREE else []


def _folder() -> Path:
    return paths.tools() / f"traces-{COMMIT[:7]}"


def _listed() -> list[_File]:
    listing = _folder() / ".listing"
    return _verified(listing.read_bytes()) if listing.is_file() else []


def _is_whole(file: _File) -> bool:
    here = _folder() / file.path
    return here.is_file() and _git_id("blob", here.read_bytes()) == file.sha


def downloaded_traces() -> Path | None:
    """Return the folder of an earlier download, if it was finished and is still intact."""
    files = _listed()
    return _folder() if files and all(map(_is_whole, files)) else None


def _get(web: requests.Session, url: str) -> bytes:
    try:
        response = web.get(url, timeout=30)
    except requests.RequestException as error:
        raise LabError(f"{url} did not answer in full ({type(error).__name__}). Check the network. {_RESUME}") from None
    if not response.ok:
        wait = " GitHub limits requests, so wait up to an hour." if response.status_code in (403, 429) else ""
        raise LabError(f"{url} answered HTTP {response.status_code}.{wait} {_RESUME}")
    return response.content


def fetch_traces() -> Path:
    """Return the folder of traces, after fetching whichever files are missing or damaged."""
    try:
        with requests.Session() as web, run_folder.locked(_folder()):
            if not _listed():
                write_whole(_folder() / ".listing", _get(web, f"{API}/repos/{REPOSITORY}/git/trees/{TREE}"))
            if not _listed():
                raise LabError("GitHub's list of the traces is not the pinned one. Check for a proxy or a login page.")
            missing = [file for file in _listed() if not _is_whole(file)]
            if missing:
                _fetch(web, missing)
    except OSError as error:
        place = scrub_paths(str(_folder()))  # this message goes into the report
        raise LabError(f"The traces cannot be saved in {place}: {error.strerror}. {_RESUME}") from None
    return _folder()


def _fetch(web: requests.Session, files: list[_File]) -> None:
    size = sum(file.size for file in files)
    print(f"Downloading {len(files)} traces, {size / 1e6:,.0f} MB.")
    with progress_bar(total=size, unit="B", unit_scale=True, mininterval=2) as bar:
        for file in files:
            content = _get(web, f"{RAW}/{REPOSITORY}/{COMMIT}/traces/{file.path}")
            if _git_id("blob", content) != file.sha:
                raise LabError(f"{file.path} arrived cut off or altered. {_RESUME}")
            write_whole(_folder() / file.path, content)
            bar.update(file.size)
