"""Turns a study's options into the run's settings, models and sizes. A continued run keeps those that it has."""

from pathlib import Path

import msgspec

from labutils.clients.ollama import Ollama
from labutils.common.errors import LabError
from labutils.measure.manifest import connect_for_run, refuse_mixing
from labutils.runs import run_folder
from labutils.runs.records import Manifest, Role, Settings
from labutils.servers import memory
from labutils.servers.connection import Connection
from labutils.servers.models import DEFAULT_MODELS, builtin_form
from labutils.servers.server import Server
from labutils.study import plan

_OPTIONS = {"main": "--tokens", "depth": "--depth"}


def apply_settings(folder: Path, manifest: Manifest, given: Settings, server: Server) -> None:
    """Give a new run these settings. A continued one can only get more repeats or minutes."""
    if not run_folder.is_run(folder):
        manifest.settings = msgspec.structs.replace(
            given,
            model=given.model and server.scrub(given.model),
            depth_model=given.depth_model and server.scrub(given.depth_model),
        )
        return
    saved = manifest.settings
    sizes = plan.DEFAULT_SIZES | _named_sizes(saved)
    refuse_mixing(folder, {_OPTIONS[role]: (sizes[role], size) for role, size in _named_sizes(given).items()})
    repeats = saved.repeats or plan.REPEATS
    if given.repeats and given.repeats < repeats:
        raise LabError(f"{folder} has --repeats {repeats}. Repeats can be added to a run, but not taken away.")
    saved.repeats = given.repeats or saved.repeats
    saved.minutes = given.minutes or saved.minutes


def connect_models(
    folder: Path, manifest: Manifest, given: Settings, server: Server, needed: set[Role], download: bool
) -> dict[Role, Connection]:
    """Connect to the model of each needed role. One that is named but not needed is still compared with the run's."""
    named = _model_names(manifest, given, server)
    named = {role: name for role, name in named.items() if role in needed or (name and role in manifest.endpoints)}
    sizes = _named_sizes(manifest.settings)
    for role, name in named.items():  # a size that cannot fit is refused before either model is downloaded
        default = DEFAULT_MODELS[role]
        if download and role in sizes and name in (None, default.name):
            memory.check_named_size(default, server.room(), sizes[role], deep=role == "depth")
    wanted = plan.DEFAULT_SIZES | sizes
    return {
        role: connect_for_run(folder, manifest, server, role, name, download, wanted[role])
        for role, name in named.items()
    }


def _model_names(manifest: Manifest, given: Settings, server: Server) -> dict[Role, str | None]:
    """Return the models that this command names or, for a role that the run has not used yet, an earlier one did."""
    saved = manifest.settings
    main = given.model or (saved.model and server.real_name(saved.model))
    depth = given.depth_model or (saved.depth_model and server.real_name(saved.depth_model))
    # Only Ollama can switch models, and asking for the built-in one means no downloads at all.
    if main and not depth and (builtin_form(main) or not isinstance(server.client, Ollama)):
        depth = main
    return {
        "main": given.model if "main" in manifest.endpoints else main,
        "depth": given.depth_model if "depth" in manifest.endpoints else depth,
    }


def _named_sizes(settings: Settings) -> dict[Role, int]:
    return {role: size for role, size in {"main": settings.tokens, "depth": settings.depth}.items() if size}


def choose_sizes(manifest: Manifest, connections: dict[Role, Connection]) -> None:
    """Give each model that is new to the run its longest prompt. Memory does not lower one that the user named."""
    named = _named_sizes(manifest.settings)
    for role, connection in connections.items():
        if role in manifest.sizes:
            continue
        deep, default = role == "depth", plan.DEFAULT_SIZES[role]
        if role in named:
            manifest.sizes[role] = named[role]
            if warning := memory.check_named_size(connection.model, connection.room, named[role], deep):
                print(f"Warning: {warning}", flush=True)
        else:
            manifest.sizes[role], cause = memory.fit_prompt(connection.model, connection.room, default, deep)
            if cause:
                manifest.cuts.append(f"{_OPTIONS[role]} lowered from {default:,} to {manifest.sizes[role]:,}: {cause}.")
