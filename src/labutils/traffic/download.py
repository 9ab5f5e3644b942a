"""Fetches WEKA's traces from their publisher. One pinned git id vouches for the listing, and that for each file."""

import hashlib
from pathlib import Path

import msgspec
import requests

from labutils import paths, store
from labutils.errors import LabError
from labutils.progress import ticking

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
    """The listing's files, or none if it is not the pinned one."""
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
    return (here := _folder() / file.path).is_file() and _git_id("blob", here.read_bytes()) == file.sha


def downloaded_traces() -> Path | None:
    """The folder of an earlier download, if it was finished and is still intact."""
    return _folder() if (files := _listed()) and all(map(_is_whole, files)) else None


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
    """The folder of traces, after fetching whichever files are missing or damaged."""
    try:
        with requests.Session() as web, store.locked(_folder()):
            if not _listed():
                store.write(_folder() / ".listing", _get(web, f"{API}/repos/{REPOSITORY}/git/trees/{TREE}"))
            if not (files := _listed()):
                raise LabError("GitHub's list of the traces is not the pinned one. Check for a proxy or a login page.")
            missing = [file for file in files if not _is_whole(file)]
            if missing:
                print(f"Downloading {len(missing)} traces, {sum(file.size for file in missing) / 1e6:,.0f} MB.")
            with ticking(lambda: f"Traces: {len(files) - len(missing)} of {len(files)}", in_place=False):
                while missing:
                    content = _get(web, f"{RAW}/{REPOSITORY}/{COMMIT}/traces/{missing[0].path}")
                    if _git_id("blob", content) != missing[0].sha:
                        raise LabError(f"{missing[0].path} arrived cut off or altered. {_RESUME}")
                    store.write(_folder() / missing.pop(0).path, content)
    except OSError as error:
        raise LabError(f"The traces cannot be saved in {_folder()}: {error.strerror}. {_RESUME}") from None
    return _folder()
