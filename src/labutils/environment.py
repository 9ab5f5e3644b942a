"""Ties a run folder to one machine, server and set of models, and refuses to mix it with any other."""

import hashlib
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from labutils import __version__, energy, machine, plan, store
from labutils.attempts import alone
from labutils.calibration import ENOUGH_S, LONGEST_READ, calibrate, count_tokens
from labutils.clients import ModelInfo
from labutils.errors import LabError
from labutils.links import Link
from labutils.models import BUILTIN, DEFAULT_MODELS
from labutils.schema import Manifest, Role, Settings, Subject
from labutils.session import Session


def _refuse_mixing(folder: Path, differences: dict[str, tuple[object, object]]) -> None:
    changed = [f"{what} was {old}, is now {new}" for what, (old, new) in differences.items() if old != new]
    if changed:
        raise LabError(
            f"{folder} was measured under other conditions ({'; '.join(changed)}), and two sets are never mixed. "
            "Go back to those, or give a new folder with --run."
        )


def manifest_for(folder: Path, session: Session, settings: Settings) -> Manifest:
    """The folder's manifest, provided that nothing has changed since; or a new one, not yet written."""
    named = {name: session.scrub(given) for name in ("model", "depth_model") if (given := getattr(settings, name))}
    settings = msgspec.structs.replace(settings, **named)
    saved = store.read_manifest(folder) if (folder / store.MANIFEST).exists() else None
    created = saved.created if saved else datetime.now(UTC).isoformat(timespec="seconds")
    address = session.client.http.endpoint.url.encode()
    current = Manifest(
        labutils=__version__,
        created=created,
        settings=settings,
        machine=machine.describe(),
        server=session.client.server,
        location=session.location,
        server_settings=session.settings,
        # Slow and salted, so that the address cannot be found by trying them all.
        server_tag=hashlib.pbkdf2_hmac("sha256", address, created.encode(), 100_000).hex()[:3]
        if session.location == "remote"
        else "",
    )
    if saved is None:
        return current

    def identity(manifest: Manifest) -> dict[str, str]:
        return {
            "labutils": manifest.labutils,
            "the server": f"{manifest.server.kind} {manifest.server.version}",
            "its place": f"remote {manifest.server_tag}" if manifest.server_tag else "this machine",
            "the machine": f"{manifest.machine.processor} with {manifest.machine.cores} cores",
        }

    old, new = identity(saved), identity(current)
    differences: dict[str, tuple[object, object]] = {what: (old[what], new[what]) for what in old}
    for name, default in {"tokens": plan.TOKENS, "depth": plan.DEPTH}.items():  # models are compared once chosen
        if (given := getattr(settings, name)) is not None:
            differences[f"--{name}"] = (getattr(saved.settings, name) or default, given)
    _refuse_mixing(folder, differences)
    repeats = saved.settings.repeats or plan.REPEATS
    if settings.repeats and settings.repeats < repeats:
        raise LabError(f"{folder} has --repeats {repeats}. Repeats can be added to a run, but not taken away.")
    saved.settings.repeats = settings.repeats or saved.settings.repeats
    saved.settings.minutes = settings.minutes or saved.settings.minutes
    return saved


def choose_model(
    folder: Path,
    manifest: Manifest,
    session: Session,
    role: Role,
    named: str | None,
    download: bool,
    tokens: int = 2_000,
) -> ModelInfo:
    """A continued run keeps its model, unless the user asks for another, which is refused."""
    subject = manifest.subjects.get(role)
    if subject is None:
        return session.choose(role, named, download, tokens)
    saved = subject.model
    if not named and session.client.server.kind.startswith("ollama"):
        named = saved.instead_of if download and saved.instead_of else saved.name
    elif not named and saved.name != BUILTIN and "[name]" not in saved.name and ".../" not in saved.name:
        named = saved.name
    model = session.choose(role, named)
    if not model.digest or model.digest != saved.digest:
        was, new = (f"{info.name} {info.digest[:12]}".strip() for info in (saved, model))
        _refuse_mixing(folder, {"the model": (was, new)})
    return saved


def note_meter(manifest: Manifest, main: Link) -> None:
    """A run keeps the energy meter that it began with, or none."""
    if "main" not in manifest.subjects and (meter := energy.find_meter(main.local)):
        manifest.meter = meter.name


def add_subject(manifest: Manifest, role: Role, link: Link, longest: int, enough_s: float = ENOUGH_S) -> None:
    """Calibrate a model that the run has not used yet. A listed endpoint needs no speed, only its counts."""
    if role in manifest.subjects:
        return
    own = role in DEFAULT_MODELS
    twin = manifest.subjects.get("depth") if role == "main" else None
    if twin and (twin.model.name, twin.model.digest) == (link.model.name, link.model.digest):
        calibration = twin.calibration
        link.model.stepped = twin.model.stepped
    else:
        rig = link.rig(min(longest, LONGEST_READ))
        calibration = alone(rig, lambda: calibrate(rig, enough_s) if own else count_tokens(rig, article=False))
        if not own:
            rig.unload()  # it may be a further model on the study's own server
    manifest.subjects[role] = Subject(server=link.server, flag=link.flag, model=link.model, calibration=calibration)
