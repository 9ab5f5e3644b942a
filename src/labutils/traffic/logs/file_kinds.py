"""Tells from its first records what a file is: a recording, an agent's log, an export, traces, or something else."""

import codecs
import re
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple

from labutils.traffic.logs import traces
from labutils.traffic.logs.usage import cells
from labutils.traffic.logs.usage.agent_formats import agent_of
from labutils.traffic.record import json_files

FIRST_RECORDS = 50
# Rotation adds a number or a date.
_SUFFIXES = re.compile(r"\.(jsonl|ndjson|json|har|csv|tsv)([._-][\d_T-]+)?(\.gz)?$", re.IGNORECASE)
WHAT_WE_READ = (
    "We read our recordings; HAR, claude-trace and claude-tap captures; the logs of Claude Code, Codex, Pi, omp "
    "and Qwen Code; tables of token counts as CSV, TSV or JSON; and hash traces. All but traces may be gzipped."
)
_OPENINGS = {
    rb"\s*\Z": "empty",
    rb"SQLite format": "an SQLite database. Export its requests as CSV",
    rb"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save the sheet as CSV UTF-8",
    rb"\xd0\xcf\x11\xe0": "a spreadsheet. Save the sheet as CSV UTF-8",
    rb"PAR1": "a Parquet table. Export it as CSV",
    rb"\x1f\x8b": "gzipped. Give it a name that ends in .gz",
    rb"\x28\xb5\x2f\xfd|\xfd7zXZ|BZh|(?s:.{257})ustar": "an archive. Unpack it first",
    rb"\xff\xfe|\xfe\xff": "UTF-16 text. Save it as UTF-8",
    rb"%PDF": "a PDF",
    rb"\s*<": "a web page or XML",
    rb"\s*[{\[]": "JSON in a layout that we do not know",
    rb"(?s:.*)\0": "a binary file",
    rb"": "text with no header that names token counts",
}


class Kind(NamedTuple):
    name: Literal["recording", "agent", "csv", "json", "traces", "other"]
    detail: str = ""  # the agent's name, or what another file seems to be


_WORK = Kind("other", "a file from an agent's work. If it is a log, name it by itself")


def kind_of(path: Path) -> Kind:
    if not path.is_file():  # a pipe can be read only once, and a folder here is Ollama's log of requests
        return Kind("recording")
    with json_files.opened(path) as file:
        head = file.read(65_536).removeprefix(codecs.BOM_UTF8)
    seems = next(what for opening, what in _OPENINGS.items() if re.match(opening, head))
    if re.search(rb"^\s*[{\[]", head, re.MULTILINE) and b"\0" not in head[:300] and (kind := _kind_of_json(path)):
        return kind
    if traces.is_traces(path):
        return Kind("traces")
    if seems.startswith("text") and len(cells.matched(cells.find_header(head)[2])) >= 2:
        return Kind("csv")
    return Kind("other", seems)


def _kind_of_json(path: Path) -> Kind | None:
    for _, text in islice(json_files.records(path), FIRST_RECORDS):
        try:
            record = json_files.decode(text, dict)
        except ValueError:
            if re.match(rb'\s*\{.{0,1000}"request"\s*:', text):  # its reader says what is wrong with this line
                return Kind("recording")
            continue
        if isinstance(record.get("request"), dict) or {"format", "path"} <= record.keys():
            return Kind("recording")
        if agent := agent_of(record, path):
            return Kind("agent", agent)
        if any(name in cells.known_columns(cells.flat([record])) for name in cells.PROMPT_COLUMNS):
            return Kind("json")
    return None


def kinds_in_folder(folder: Path) -> dict[Path, Kind]:
    """Return the kind of everything under a folder that is, or by its name should be, something that we read."""
    files = [file for file in sorted(folder.rglob("*")) if _SUFFIXES.search(file.name) and file.is_file()]
    files = [file for file in files if not file.name.startswith(".") and file.stat().st_size]
    kinds = {file: kind_of(file) for file in files if ".jsonl" in file.suffixes}
    if any(kind.name == "agent" for kind in kinds.values()):
        # Beside its logs, an agent keeps files from its work. They may look like anything.
        for file in files:
            if file.parent != folder and file.suffix != ".json" and kinds.get(file, _WORK).name != "agent":
                kinds[file] = _WORK
        files = [file for file in files if file.parent == folder]
    elif any(kind.name == "recording" for kind in kinds.values()):  # so the others are damaged ones
        kinds |= {file: Kind("recording") for file, kind in kinds.items() if kind.name == "other"}

    has_traces = traces.is_traces(folder)
    if has_traces:
        kinds[folder] = Kind("traces")
    for file in files:
        if file.name.endswith("_body.json"):
            kinds[file.parent] = Kind("recording")
        elif file.suffix == ".json":  # settings and labels are JSON too, so one that we cannot use is no loss
            if not has_traces and (kind := kind_of(file)).name in ("recording", "json"):
                kinds[file] = kind
        elif file not in kinds:
            kinds[file] = kind_of(file)
    return dict(sorted(kinds.items()))
