"""Ties a run folder to one machine, server and set of models, and refuses to mix it with any other."""

import hashlib
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path

from labutils import __version__
from labutils.clients.ollama import Ollama
from labutils.common.errors import LabError
from labutils.measure import energy
from labutils.measure.calibration import ENOUGH_S, LONGEST_READ, calibrate, count_tokens
from labutils.runs import run_folder
from labutils.runs.records import EndpointRecord, Manifest, Role, Settings
from labutils.runs.server_facts import ModelInfo
from labutils.servers import machine
from labutils.servers.connection import Connection
from labutils.servers.models import DEFAULT_MODELS
from labutils.servers.server import Server
from labutils.servers.settings.shown import process_settings


def refuse_mixing(folder: Path, conditions: Mapping[str, tuple[object, object]]) -> None:
    """Raise if a condition has changed. Each is given with its value in the run and its value now."""
    changed = [f"{what} was {old}, is now {new}" for what, (old, new) in conditions.items() if old != new]
    if changed:
        raise LabError(
            f"{folder} was measured under other conditions ({'; '.join(changed)}), and two sets are never mixed. "
            "Go back to those, or give a new folder with --run."
        )


def manifest_for(folder: Path, server: Server) -> Manifest:
    """Return the folder's manifest, provided that nothing has changed since; or a new one, not yet written."""
    saved = run_folder.read_manifest(folder) if run_folder.is_run(folder) else None
    created = saved.created if saved else datetime.now(UTC).isoformat(timespec="seconds")
    of_process = process_settings(server.client)
    current = Manifest(
        shown_settings=server.client.shown_settings() | (of_process or {}),
        saw_all_settings=of_process is not None,
        labutils=__version__,
        created=created,
        settings=Settings(),
        machine=machine.describe(),
        server=server.client.server,
        location=server.location,
        server_settings=server.settings,
        server_tag=_tag(server, salt=created) if server.location == "remote" else "",
    )
    if saved is None:
        return current
    old, new = _identity(saved), _identity(current)
    refuse_mixing(folder, {what: (old[what], new[what]) for what in old})
    if saved.saw_all_settings and current.saw_all_settings and not server.is_for_tuning:
        # What we set on a private server to save memory changes no time that we measure.
        names = {*saved.shown_settings, *current.shown_settings} - {*saved.server_settings, *current.server_settings}
        settings = (saved.shown_settings, current.shown_settings)
        refuse_mixing(
            folder, {name: (settings[0].get(name, "not set"), settings[1].get(name, "not set")) for name in names}
        )
    return saved


def _tag(server: Server, salt: str) -> str:
    """Return a short hash of the server's address. It is slow and salted, so trying all addresses does not pay."""
    return hashlib.pbkdf2_hmac("sha256", server.client.http.address.url.encode(), salt.encode(), 100_000).hex()[:3]


def release_series(version: str) -> str:
    """Return 0.2 for 0.2.1. Versions of one series measure alike, so each can continue the others' runs."""
    return ".".join(version.split(".")[:2])


def _identity(manifest: Manifest) -> dict[str, str]:
    return {
        "labutils": release_series(manifest.labutils),
        "the server": f"{manifest.server.kind} {manifest.server.version}",
        "its place": f"remote {manifest.server_tag}" if manifest.server_tag else "this machine",
        "the machine": f"{manifest.machine.processor} with {manifest.machine.cores} cores",
    }


def connect_for_run(
    folder: Path,
    manifest: Manifest,
    server: Server,
    role: Role,
    named: str | None,
    download: bool = False,
    tokens: int = 2_000,
) -> Connection:
    """Connect to the run's model for this role. If the run has one and the user names another, that is refused."""
    if role not in manifest.endpoints:
        return server.connect(named, role, download, tokens)
    saved = manifest.endpoints[role].model
    if not named:
        named = _name_to_continue_with(saved, server, download)
    connection = server.connect(named, role)
    model = connection.model
    if not model.digest or model.digest != saved.digest:
        was, now = (f"{info.name} {info.digest[:12]}".strip() for info in (saved, model))
        refuse_mixing(folder, {"the model": (was, now)})
    connection.model = saved
    return connection


def _name_to_continue_with(saved: ModelInfo, server: Server, download: bool) -> str | None:
    name = server.real_name(saved.name, saved.digest)
    if isinstance(server.client, Ollama):
        return saved.instead_of if download and saved.instead_of else name
    return name if name in server.client.model_names() else None  # its only model may be the same under a new name


def note_meter(manifest: Manifest, main: Connection) -> None:
    """Note the energy meter in a new run. A continued run keeps the meter that it began with, or none."""
    if "main" not in manifest.endpoints and (meter := energy.find_meter(main.local)):
        manifest.meter = meter.name


def add_endpoint(
    manifest: Manifest, role: Role, connection: Connection, longest: int, enough_s: float = ENOUGH_S
) -> None:
    """Calibrate a model that the run has not used yet. A listed endpoint needs no speed, only its counts."""
    if role in manifest.endpoints:
        return
    model = connection.model
    twin = manifest.endpoints.get("depth") if role == "main" else None
    sized = connection.sized_for(min(longest, LONGEST_READ))
    if twin and (twin.model.name, twin.model.digest) == (model.name, model.digest):
        calibration, model.stepped = twin.calibration, twin.model.stepped
    elif role in DEFAULT_MODELS:
        calibration = sized.alone(lambda: calibrate(sized, enough_s))
    else:
        calibration = sized.alone(lambda: count_tokens(sized, article=False))
        sized.unload()  # it may be a further model on the study's own server
    manifest.endpoints[role] = EndpointRecord(
        server=connection.server, flag=connection.flag, model=model, calibration=calibration
    )
