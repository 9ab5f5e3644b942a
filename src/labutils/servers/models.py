"""Picks a model: the one named, the default, one that the user has, or the built-in one."""

import hashlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import msgspec

from labutils.clients.base import Client
from labutils.clients.ollama import Ollama
from labutils.common.consent import answer
from labutils.common.errors import LabError
from labutils.common.progress import progress_bar
from labutils.runs.records import Role
from labutils.runs.server_facts import ModelInfo, version_of
from labutils.servers import memory

BUILTIN = "builtin"
MOST_OFFERED = 9
# What is known of each default before it is downloaded, so that we can tell first whether it will fit.
DEFAULT_MODELS: dict[Role, ModelInfo] = {
    "main": ModelInfo(
        name="qwen3:4b", context=262_144, weights_bytes=2_500_000_000, kv_bytes_per_token=147_456, stores_prompts=True
    ),
    "depth": ModelInfo(
        name="llama3.2:1b", context=131_072, weights_bytes=1_320_000_000, kv_bytes_per_token=32_768, stores_prompts=True
    ),
}
_OPTIONS = {"main": "--model", "depth": "--depth-model"}
_PURPOSES = {"main": "the model", "depth": "the model for long conversations"}


def builtin_name(form: str) -> str:
    return BUILTIN if form == "plain" else f"{BUILTIN}-{form}"


def builtin_form(named: str | None) -> str | None:
    """Return the form of the built-in model that a name stands for, or None if it names another model."""
    return next((form for form in ("plain", "sliding", "hybrid") if builtin_name(form) == (named or "").lower()), None)


def choose_served(client: Client, named: str | None) -> ModelInfo:
    """Return the named model of a server that cannot load others, or the only one that it serves."""
    served = client.model_names()
    name = named or (served[0] if len(served) == 1 else None)
    model = client.model_info(name) if name else None
    if model is None:
        problem = f"The server does not serve {name}." if name else "Name a model with --model."
        raise LabError(f"{problem} It has: {', '.join(served[:12]) or 'none'}.")
    return model


def choose_on_ollama(
    client: Ollama, role: Role, named: str | None, download: bool, room: memory.Room | None, tokens: int
) -> ModelInfo:
    """Return the named model, or raise. With none named, something else may stand in for a missing default."""
    if form := builtin_form(named):
        return _builtin(client, form)
    default = DEFAULT_MODELS[role]
    if model := client.model_info(named or default.name):
        return model
    if named and download:
        return _download(client, named, room)
    if named:
        raise LabError(
            f"The server does not have {named}, or it is no chat model. Check the name, or add --download to fetch it."
        )

    fitting = _fitting_tokens(default, role, room, tokens)
    if not fitting:
        print(f"{default.name} is not installed, and is not downloaded because it would not fit in memory.")
    elif fitting < tokens:
        print(f"{default.name} is not installed. There is memory for {fitting:,} tokens with it, not for {tokens:,}.")
    if download and fitting:
        return _download(client, default.name, room)

    installed = list(_installed_that_fit(client, role, room, tokens))[:MOST_OFFERED]
    reply = answer(_question(role, installed, can_download=bool(fitting))) if installed or fitting else None
    if reply in ("y", "yes") and fitting:
        return _download(client, default.name, room)
    for number, (model, _) in enumerate(installed, 1):
        if reply in (str(number), model.name.lower()):
            return model
    if reply not in (None, "", "n", "no"):
        raise LabError(f"{reply!r} is not one of the choices. Run the command again.")
    if installed and reply is None:
        names = ", ".join(model.name for model, _ in installed)
        print(f"{default.name} is not installed. To use a model that is, add {_OPTIONS[role]} with one of: {names}.")
    return msgspec.structs.replace(_builtin(client), instead_of=default.name)


def _fitting_tokens(model: ModelInfo, role: Role, room: memory.Room | None, tokens: int) -> int:
    """Return the longest prompt up to `tokens` that fits the budget, or 0 if the model does not."""
    if room and room.needed(model, memory.MIN_CONTEXT, memory.STORED_COPIES) > room.budget:
        return 0
    try:
        return memory.fit_prompt(model, room, tokens, deep=role == "depth")[0]
    except LabError:
        return 0


def _installed_that_fit(
    client: Ollama, role: Role, room: memory.Room | None, tokens: int
) -> Iterator[tuple[ModelInfo, str]]:
    """Yield each local chat model that fits, with a line about it."""
    for name in client.model_names():
        model = client.model_info(name)
        if model and not model.cloud and (fitting := _fitting_tokens(model, role, room, tokens)):
            remarks = [_gigabytes(model.weights_bytes or 0)]
            if fitting < tokens:
                remarks.append(f"up to {fitting:,} tokens here")
            if model.stepped:
                remarks.append("reuses its cache in steps")
            yield model, f"{name} ({'; '.join(remarks)})"


def _question(role: Role, installed: list[tuple[ModelInfo, str]], can_download: bool) -> str:
    default = DEFAULT_MODELS[role]
    size = _gigabytes(default.weights_bytes or 0)
    if not installed:
        return f"{default.name} is not installed. Download it ({size})? [y/N] "
    lines = [f"{default.name} is not installed. Choose {_PURPOSES[role]}:"]
    lines += [f"  {number}      {line}" for number, (_, line) in enumerate(installed, 1)]
    if can_download:
        lines.append(f"  y      download {default.name} ({size})")
    return "\n".join([*lines, "  Enter  the built-in model, a tiny untrained one", "Your choice: "])


def _gigabytes(size: int) -> str:
    return f"{size / 1e9:.1f} GB"


def _builtin(client: Ollama, form: str = "plain") -> ModelInfo:
    from labutils.servers import builtin_model  # it imports gguf, which is slow

    if form == "hybrid" and version_of(client.server) < (0, 30):  # its own engine expects another kind of tokenizer
        raise LabError("builtin-hybrid needs llama-server, or Ollama 0.30 or later. On this one, try builtin-sliding.")
    with tempfile.TemporaryDirectory() as folder:
        gguf = builtin_model.write(Path(folder, "model.gguf"), form).read_bytes()
    name = client.create(builtin_name(form), {"template": builtin_model.GO_TEMPLATE}, gguf)
    if not (info := client.model_info(name)):
        raise LabError("Ollama did not take the built-in model. Upgrade it, or name a model with --model.")
    # Ollama's own digest also covers the path of its store, so it differs between machines.
    digest = hashlib.sha256(gguf + builtin_model.GO_TEMPLATE.encode()).hexdigest()
    return msgspec.structs.replace(info, builtin=True, builtin_form=form, digest=digest)


def _download(client: Ollama, name: str, room: memory.Room | None) -> ModelInfo:
    layers = {}
    try:
        with progress_bar(desc=f"Downloading {name}", unit="B", unit_scale=True) as bar:
            for update in client.pull(name):
                if update.get("total"):
                    layers[update["digest"]] = (update.get("completed", 0), update["total"])
                    done, bar.total = map(sum, zip(*layers.values(), strict=True))
                    bar.update(done - bar.n)
                    if room and bar.total + memory.WORKING_BYTES > room.physical:  # known from the first line
                        raise LabError(f"Its {_gigabytes(bar.total)} cannot fit in this machine's memory.")
    except LabError as error:
        raise LabError(f"Could not download {name}; --model builtin needs no download. {error}") from None
    if not (model := client.model_info(name)):
        raise LabError(f"{name} was downloaded, but it is no chat model. Pick another.")
    return model
