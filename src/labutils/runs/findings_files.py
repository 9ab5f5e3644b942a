"""Reads and writes what each notebook leaves in a run folder: its findings, with their figures and tables."""

import shutil
import zlib
from collections.abc import Collection, Mapping
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

import msgspec

from labutils.common.errors import LabError
from labutils.common.files import read_json, write_json, write_whole
from labutils.runs.records import Findings

DRAFT = ".draft"  # where a study's pass writes until it has finished, so that earlier findings stand meanwhile

Files = Mapping[str, bytes]  # by path within the run folder


def item_file(notebook: str, name: str, suffix: str) -> str:
    """Return the path, within the run folder, of a figure or table in one of its forms."""
    return f"{'tables' if suffix == 'csv' else 'figures'}/{Path(f'{notebook}-{name}').name}.{suffix}"


def read_one(folder: Traversable, notebook: str) -> Findings | None:
    """Return one notebook's findings, or None if they are missing, damaged or a copy of another's."""
    file = folder / "findings" / f"{notebook}.json"
    try:
        findings = _checked_findings(file) if file.is_file() else None
    except LabError:
        return None
    return findings if findings and findings.notebook in ("", notebook) else None


def read_all(folder: Traversable, known: Collection[str]) -> tuple[dict[str, Findings | None], list[str]]:
    """Return the findings by notebook, with None for a damaged file, and a notice for each file that is ignored.

    `known` names the notebooks that the plan or the trials show to be part of the run.
    """
    files = (folder / "findings").iterdir() if (folder / "findings").is_dir() else []
    found: dict[str, Findings | None] = {}
    for file in sorted(files, key=lambda file: file.name):
        if file.name.endswith(".json") and not file.name.startswith("."):
            try:
                found[file.name.removesuffix(".json")] = _checked_findings(file)
            except LabError:
                found[file.name.removesuffix(".json")] = None
    notices = []
    for name in list(found):
        if original := _copied_from(name, found, known):
            notices.append(f"findings/{name}.json is a copy of findings/{original}.json, and is ignored.")
            del found[name]
    return found, notices


def _copied_from(name: str, found: Mapping[str, Findings | None], known: Collection[str]) -> str | None:
    """Return the notebook whose file this one is a copy of, as Finder or a syncing program makes them."""
    findings = found[name]
    if findings and findings.notebook:
        return findings.notebook if findings.notebook != name else None
    if name in known:
        return None
    # Format 1 does not name the notebook inside the file, and a damaged file cannot.
    for other in {*found, *known} - {name}:
        original = found.get(other)
        if other in name and not (findings and original and findings.title != original.title):
            return other
    return None


def write(folder: Path, findings: Findings, files: Files) -> None:
    """Replace a notebook's findings. They are written after the files that they name, and before old ones go."""
    notebook = findings.notebook
    replaced = read_one(folder, notebook)
    for path, content in files.items():
        write_whole(folder / path, content)
    fields = msgspec.json.decode(msgspec.json.encode(findings))
    write_json(folder / "findings" / f"{notebook}.json", {"crc32": _checksum(fields), **fields})
    if replaced:
        for path in _item_files(notebook, replaced) - _item_files(notebook, findings):
            (folder / path).unlink(missing_ok=True)


def is_unchanged(folder: Path, findings: Findings, files: Files) -> bool:
    """Return whether the run holds these very findings and files already, as after a replay."""
    stored = read_one(folder, findings.notebook)
    if stored is None or not stored.reportable:
        return False
    if msgspec.json.encode(stored) != msgspec.json.encode(msgspec.structs.replace(findings, state=stored.state)):
        return False
    return all((folder / path).is_file() and (folder / path).read_bytes() == files[path] for path in files)


def publish_draft(folder: Path, findings: Findings) -> None:
    drafted = [file for file in (folder / DRAFT).glob("*/*") if file.parent.name != "findings"]
    write(folder, findings, {f"{file.parent.name}/{file.name}": file.read_bytes() for file in drafted})


def keep_failed_notebook(folder: Path) -> None:
    """Take the executed notebook out of the draft of a pass that failed, since it holds the traceback."""
    for executed in (folder / DRAFT).glob("notebooks/*"):
        write_whole(folder / "notebooks" / executed.name, executed.read_bytes())


def remove_draft(folder: Path) -> None:
    shutil.rmtree(folder / DRAFT, ignore_errors=True)


def _item_files(notebook: str, findings: Findings) -> set[str]:
    suffixes = {"figure": ["svg", "png"], "table": ["csv"]}
    items = findings.items.items()
    return {item_file(notebook, name, suffix) for name, item in items for suffix in suffixes.get(item.kind, [])}


def _checksum(content: dict[str, Any]) -> int:
    """Return a checksum of the values and not the text, so that other line endings or indentation do no harm."""
    return zlib.crc32(msgspec.json.encode(content))


def _checked_findings(file: Traversable) -> Findings:
    content = read_json(file, dict[str, Any])
    if content.pop("crc32", None) != _checksum(content):
        raise LabError(f"{file} was altered.")
    return read_json(file, Findings)
