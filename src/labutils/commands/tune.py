"""`labutils tune`: runs the tuning notebook, and says which settings to use."""

import argparse
import os
import shutil
import sys
import tempfile
import time
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from labutils.analysis.claims import TUNE
from labutils.clients.address import Address
from labutils.clients.detect import client_for
from labutils.clients.ollama import Ollama
from labutils.common import paths
from labutils.common.errors import LabError, ServerGone
from labutils.common.files import write_json
from labutils.common.privacy import scrub
from labutils.common.progress import format_duration, status_line
from labutils.measure.manifest import add_endpoint, connect_for_run, manifest_for
from labutils.measure.notebook.context import InStudy
from labutils.runs import findings_files, run_folder
from labutils.runs.description import model_notices
from labutils.runs.records import Findings, Role
from labutils.servers import machine
from labutils.servers.server import DEFAULT_HOST
from labutils.servers.settings import shown
from labutils.servers.settings.candidates import as_text, asked_candidates, from_text
from labutils.servers.settings.trial_server import server_with
from labutils.study.kernel import Kernel
from labutils.traffic.sender import read_workload

REPORT_S = 5  # kept back for the figure and the PDF


@dataclass
class _Present:
    """What the user runs now."""

    kind: str
    model: str | None
    settings: shown.Settings


def run(options: argparse.Namespace) -> int:
    deadline = time.time() + 60 * options.minutes - REPORT_S
    folder = options.run or paths.runs() / f"{paths.timestamp()}-tune"
    report = folder / "report.pdf" if options.run else paths.reports() / f"{folder.name}.pdf"
    with redirect_stdout(sys.stderr):
        present = _present(options)
        if not asked_candidates(options.tried, present.kind) and options.only_tried:
            raise LabError("--only-tried needs --try.")
        if options.workload:
            read_workload(options.workload)
        findings = _tune(folder, present, options, deadline)
        from labutils.study.outputs import write_results  # it imports pandas and matplotlib

        write_results(folder, report, with_headlines=False)
    rows = msgspec.json.decode((folder / "derived" / "tuning.json").read_bytes())["data"]
    if options.json:
        print(msgspec.json.encode(_as_json(rows, findings)).decode())
    else:
        _print(findings)
    return 0 if any(row["waiting_s"] is not None for row in rows) else 1


def _present(options: argparse.Namespace) -> _Present:
    """Read the user's running server, if there is one. It gets no request that loads or changes anything."""
    is_file = (options.model or "").lower().endswith(".gguf")
    kind = options.server or ("llama-server" if is_file else None)
    model = str(paths.resolve(options.model).absolute()) if is_file else options.model
    settings = None
    try:
        usual = os.environ.get("OLLAMA_HOST") or DEFAULT_HOST
        client = client_for(Address.parse(options.host or usual)) if options.host or kind != "llama-server" else None
    except ServerGone:
        if options.host:
            raise
        client = None
    if client:
        running = client.server.kind.removesuffix("-v1")
        if (
            running not in ("ollama", "llama-server")
            or not client.http.address.is_loopback
            or kind not in (None, running)
        ):
            raise LabError("We can tune only Ollama or llama-server on this machine, and --host must be of that kind.")
        kind, settings = running, shown.process_settings(client)
        if settings is None:
            print("We cannot see your running server's settings, so the baseline has the defaults and your shell's.")
        if isinstance(client, Ollama) and client.running_models():
            print("Your Ollama has a model loaded. It competes for memory; `ollama stop NAME` frees that.")
        if kind == "llama-server" and not model:
            model = (client.http.find(f"{client.url.removesuffix('/v1')}/props") or {}).get("model_path")
    kind = kind or "ollama"
    if settings is None:
        settings = shown.settings_in(os.environ)
    own = {name: value for name, value in settings.items() if kind == "ollama" or not name.startswith("OLLAMA_")}
    return _Present(kind, model, own)


def _tune(folder: Path, present: _Present, options: argparse.Namespace, deadline: float) -> Findings:
    run_folder.refuse_to_measure_into(folder)
    existed = folder.exists()
    with run_folder.locked(folder), machine.awake(), machine.only_measurement(wait=True):
        try:
            role = _calibrate(folder, present, options)
        except BaseException:
            if not existed:
                shutil.rmtree(folder, ignore_errors=True)
            raise
        parameters = {
            "run_dir": str(folder.absolute()),
            "server": present.kind,
            "model": present.model,
            "role": role,
            "minutes": options.minutes,
            "present": as_text(present.settings),
            "tried": options.tried,
            "only_tried": options.only_tried,
            "tokens": options.tokens,
            "workload": options.workload and str(options.workload.absolute()),
        }
        return _run_notebook(folder, parameters, deadline)


def _calibrate(folder: Path, present: _Present, options: argparse.Namespace) -> Role:
    """Choose the model and learn its speed. Return its role in the run, which may be a study's."""
    with server_with(present.kind, present.model, {}) as server:
        manifest = manifest_for(folder, server)
        depth = manifest.models.get("depth")
        is_depth = depth and present.model == depth.name != manifest.models.get("main", depth).name
        role = "depth" if is_depth else "main"
        named = present.model if present.kind == "ollama" else None
        connection = connect_for_run(folder, manifest, server, role, named, options.download)
        if connection.model.cloud:
            raise LabError("A cloud model runs on another machine, whose settings are not yours to tune.")
        print(f"Calibrating {connection.model.name} ...", flush=True)
        add_endpoint(manifest, role, connection, 10_000, enough_s=min(2, options.minutes / 2))
        write_json(folder / run_folder.MANIFEST, manifest)
    print(*model_notices(manifest), sep="\n")
    return role


def _run_notebook(folder: Path, parameters: dict[str, Any], deadline: float) -> Findings:
    own = paths.workspace() / "notebooks" / f"{TUNE}.ipynb"
    notebook = own if own.is_file() else paths.bundled(f"notebooks/{TUNE}.ipynb")
    os.environ["LABUTILS_HOME"] = str(paths.tools())  # the kernel runs in the notebook's folder
    with Kernel() as kernel, tempfile.NamedTemporaryFile() as activity:

        def status() -> str:
            doing = Path(activity.name).read_text().partition(" ")[2]
            return f"[at most {format_duration(deadline - time.time())} left] {doing or 'starting'}"

        tuning = InStudy(
            notebook=TUNE,
            file=str(notebook),
            connections={},
            spare_until=deadline,
            run_dir=parameters["run_dir"],
            activity_file=activity.name,
            drafts=True,
        )
        try:
            with status_line(status, in_place=sys.stdout.isatty()):
                kernel.execute(notebook, parameters, tuning, scrub)
            findings = findings_files.read_one(tuning.out, TUNE)
            assert findings is not None
            findings_files.publish_draft(folder, msgspec.structs.replace(findings, state="finished"))
        except LabError:
            findings_files.keep_failed_notebook(folder)
            raise
        finally:
            findings_files.remove_draft(folder)
    return findings


def _as_json(rows: list[dict[str, Any]], findings: Findings) -> dict[str, Any]:
    entries = [
        {"settings": from_text(row["settings"])}
        | {name: row[name] for name in ("waiting_s", "memory_mb", "trials", "status")}
        for row in rows
    ]
    winner = next((entry for entry, row in zip(entries, rows, strict=True) if row["is_best"]), None)
    return {
        "baseline": entries[0],
        "best": winner or entries[0],
        "confirmed": winner is not None,
        "finding": findings.items["finding"].text,
        "tried": entries,
    }


def _print(findings: Findings) -> None:
    for item in findings.items.values():
        if item.kind == "table":
            widths = [max(map(len, column)) for column in zip(*item.rows, strict=True)]
            print("", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in item.rows), sep="\n")
        elif item.kind == "text":
            print(f"\n{item.text}")
        elif item.kind == "command":
            print(*(f"    {line}" for line in item.text.split("\n")), sep="\n")
