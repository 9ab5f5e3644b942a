"""Describes a run's machine, server and models in words, for the console, the notebooks and the report."""

from labutils.runs.conditions import GIB
from labutils.runs.records import Manifest, Role
from labutils.runs.server_facts import ModelInfo, ServerInfo

PROVISIONAL = (
    "These results are provisional: the study is still running, or was stopped. They may rest on a single trial."
)
SERVER_NAMES = {
    "ollama": "Ollama",
    "ollama-v1": "Ollama (through /v1)",
    "llama-server": "llama-server",
    "vllm": "vLLM",
    "sglang": "SGLang",
    "mlx-lm": "mlx-lm",
    "lm-studio": "LM Studio",
    "deepseek": "DeepSeek",
    "openai": "OpenAI-style server",
}
_ROLE_NAMES: dict[Role, str] = {"main": "Model", "depth": "Model for long conversations"}


def server_name(kind: str, version: str = "unknown") -> str:
    return SERVER_NAMES.get(kind, kind) + ("" if version == "unknown" else f" {version}")


def endpoint_name(server: ServerInfo, model: ModelInfo, flag: bool | None = None) -> str:
    said = "" if flag is None else f", flag {'on' if flag else 'off'}"
    return f"{server_name(server.kind, server.version)}, {model.name}{said}"


def run_facts(manifest: Manifest) -> dict[str, str]:
    """Return the machine, server and models. A remote server's own machine is unknown to us."""
    box = manifest.machine
    cloud = any(model.cloud for model in manifest.models.values())
    whose = "Client machine (not the server's)" if manifest.location == "remote" or cloud else "Machine"
    place = {"private": "started for this run", "local": "already running", "remote": "on another machine"}
    rows = {
        "Date": manifest.created[:10],
        whose: f"{box.processor}, {box.cores} cores, {box.memory_bytes / GIB:.0f} GiB, {box.system}, on {box.power}",
        "Server": f"{server_name(manifest.server.kind, manifest.server.version)}, {place[manifest.location]}",
    }
    if manifest.all_settings:
        rows["Server settings"] = ", ".join(f"{name}={value}" for name, value in manifest.all_settings.items())
    for role, model in manifest.models.items():
        parts = [
            f"{model.in_words[4:].removesuffix(' model')} (untrained)" if model.builtin else model.name,
            model.details,
            model.engine and f"engine: {model.engine}",
            model.digest and f"digest {model.digest[:12]}",
        ]
        rows[_ROLE_NAMES[role]] = ", ".join(filter(None, parts))
    if timers := {manifest.endpoints[role].calibration.has_timer for role in manifest.models}:
        caller = "streamed time to first token, where the server has no prefill timer"
        if any(model.engine == "mlx" for model in manifest.models.values()):
            caller = "streamed time to first token on MLX, whose own timer leaves out the work of a cache hit"
        rows["Seconds are"] = "the server's prefill timer" if all(timers) else caller
    return rows


def summary_of(manifest: Manifest) -> str:
    """Return in a sentence or two when, where and on what the run was measured."""
    names = dict.fromkeys(model.in_words for model in manifest.models.values())
    box = manifest.machine
    place = "another machine" if manifest.location == "remote" else f"one machine ({box.processor}, {box.cores} cores)"
    if any(model.cloud for model in manifest.models.values()):
        place = "Ollama's cloud"
    server = server_name(manifest.server.kind, manifest.server.version)
    text = (
        f"We repeated their tests on {manifest.created[:10]} with the program Prompt Cache Lab. "
        f"The server was {server}, with {' and '.join(names)} on {place}."
    )
    if not all(manifest.endpoints[role].calibration.has_timer for role in manifest.models):
        text += (
            " The server has no timer for its whole prefill, so our seconds are the time to first token of the reply."
        )
    return text


def model_notices(manifest: Manifest) -> list[str]:
    """Return what a reader must know about the models before trusting any number."""
    notices = []
    if any(model.builtin for model in manifest.models.values()):
        notices.append(_builtin_notice(manifest))
    for name in sorted({model.name for model in manifest.models.values() if model.stepped}):
        notices.append(
            f"{name} reuses its cache in steps, as models with sliding-window or recurrent layers do. "
            "An edit can then cost more than the text after it, up to the whole prompt."
        )
    return notices + manifest.remarks


def _builtin_notice(manifest: Manifest) -> str:
    builtin = [role for role, model in manifest.models.items() if model.builtin]
    if len(builtin) == len(manifest.models):
        part = "This run"
    elif "depth" in builtin:
        part = "Each test of a long conversation or an agent's request"
    else:
        part = "Each test of a short prompt"
    notice = f"{part} uses the built-in model, a tiny untrained one"
    missing = [model.instead_of for model in manifest.models.values() if model.instead_of]
    if missing:
        notice += f", because {' and '.join(missing)} {'are' if len(missing) > 1 else 'is'} not installed"
    notice += ". Its timings are real, but a real model's would differ."
    if manifest.server.kind.startswith("ollama"):
        notice += " To fetch real models (up to 4.4 GB), run “make study DOWNLOAD=1” or “labutils study --download”."
    return notice


def may_be_hosted(server: ServerInfo, model: ModelInfo) -> bool:
    """Return whether a hosted API may be behind this server. The address does not tell, as a gateway can be local."""
    return model.cloud or server.kind in ("openai", "deepseek")
