"""Ties a run folder to one machine, server and set of models, and refuses to mix it with any other."""

import hashlib
from bisect import bisect_left
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from labutils import __version__, energy, machine, plan, store
from labutils.calibration import ENOUGH_S, LONGEST_READ, calibrate, count_tokens
from labutils.clients import ModelInfo
from labutils.errors import LabError
from labutils.links import Link
from labutils.schema import Manifest, Role, Settings, Subject
from labutils.session import BUILTIN, DEFAULT_MODELS, Session
from labutils.trial import MIN_CONTEXT, context_for, largest_prompt, with_retries


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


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
    created = saved.created if saved else now()
    address = session.client.http.endpoint.url.encode()
    current = Manifest(
        labutils=__version__,
        created=created,
        settings=settings,
        machine=machine.describe(),
        server=session.client.server,
        location=session.location,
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
    defaults = {"minutes": plan.MINUTES, "tokens": plan.TOKENS, "depth": plan.DEPTH, "repeats": plan.REPEATS}
    for name, default in defaults.items():  # models are compared by digest, once chosen
        if (given := getattr(settings, name)) is not None:
            differences[f"--{name}"] = (getattr(saved.settings, name) or default, given)
    _refuse_mixing(folder, differences)
    return saved


def choose_model(
    folder: Path, manifest: Manifest, session: Session, role: Role, named: str | None, download: bool
) -> ModelInfo:
    """A continued run keeps its model, unless the user asks for another, which is refused."""
    subject = manifest.subjects.get(role)
    if subject is None:
        return session.choose(role, named, download)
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


def prompt_limit(session: Session, role: Role, model: ModelInfo, wanted: int) -> tuple[int, str]:
    """The longest prompt up to `wanted` that the model and this machine's free memory allow, and which did not."""
    limit, cause = wanted, ""
    if model.context and wanted > largest_prompt(model.context):
        limit = largest_prompt(model.context)
        cause = f"the model's context is {model.context:,} tokens"
    spare = session.spare_memory(role, model)

    def needed(tokens: int) -> int:
        return machine.memory_needed(model, context_for(tokens, model))

    if spare is not None and needed(limit) > spare:
        cause = (
            f"{limit:,} tokens need {needed(limit) / machine.GIB:.1f} GiB of memory "
            f"and {spare / machine.GIB:.1f} GiB is free"
        )
        limit = bisect_left(range(limit), True, key=lambda tokens: needed(tokens) > spare) - 1
    if limit < min(wanted, largest_prompt(MIN_CONTEXT) - 64):
        raise LabError(f"{model.name} cannot be studied here: {cause}. Close other programs, or pick another model.")
    return limit, cause


def add_subject(manifest: Manifest, role: Role, link: Link, longest: int, enough_s: float = ENOUGH_S) -> None:
    """Calibrate a model that the run has not used yet. A listed endpoint needs no speed, only its counts."""
    if role in manifest.subjects:
        return
    rig = link.rig(min(longest, LONGEST_READ))
    own = role in DEFAULT_MODELS
    twin = manifest.subjects.get("depth") if role == "main" else None
    if twin and (twin.model.name, twin.model.digest) == (link.model.name, link.model.digest):
        calibration = twin.calibration
    else:
        calibration = with_retries(lambda: calibrate(rig, enough_s) if own else count_tokens(rig, article=False))
    manifest.subjects[role] = Subject(server=link.server, flag=link.flag, model=link.model, calibration=calibration)
    if role == "main" and (meter := energy.find_meter(link.local)):
        manifest.meter = meter.name
    rig.unload()  # so that two models never share the memory
