"""Sentences that the console, the notebooks and the report all use."""

from labutils.claims import Claim, Outcome, published
from labutils.clients import ModelInfo, ServerInfo
from labutils.machine import GIB
from labutils.schema import Manifest, Role
from labutils.stats import Estimate

CUT_FOR_TIME = "There has been no time for it. To measure it: continue the run with --minutes."
PROVISIONAL = (
    "These results are provisional: the study is still running, or was stopped. They may rest on a single trial."
)
DISTURBED = "Trials that were disturbed cannot refute it."
HOSTED_RULES = (
    "Some hosted APIs cache only prompts that are long enough or carry a cache_control marker, and ours carry none."
)
NO_HIT = "The cache gave no clear hit in this run, so there was nothing to lose."
TIME_IS_SILENT = "The server has no prefill timer, and its wait hardly depends on the prompt, so this cannot be told."
TOO_QUICK = "Reads this short are lost in the clock's jitter. Give a larger --tokens or --minutes."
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


def needs_server(claim: Claim) -> str:
    return f"Only {server_name(claim.servers[0])} can answer this. To measure it: labutils study --host ITS_ADDRESS."


def needs_model(claim: Claim, measured: Estimate) -> str:
    return (
        f"Only those models' templates can answer this; with the one here it was {measured.text(claim.unit)} "
        f"[{claim.measure}]. To measure it: labutils study --only {claim.notebook[3:]} --depth-model ONE_OF_THEM."
    )


def facts(manifest: Manifest) -> dict[str, str]:
    """The machine, server and models. A remote server's own machine is unknown to us."""
    box = manifest.machine
    cloud = any(model.cloud for model in manifest.models.values())
    whose = "Client machine (not the server's)" if manifest.location == "remote" or cloud else "Machine"
    place = {"private": "started for this run", "local": "already running", "remote": "on another machine"}
    rows = {
        "Date": manifest.created[:10],
        whose: f"{box.processor}, {box.cores} cores, {box.memory_bytes / GIB:.0f} GiB, {box.system}, on {box.power}",
        "Server": f"{server_name(manifest.server.kind, manifest.server.version)}, {place[manifest.location]}",
    }
    if manifest.server_settings:
        rows["Server settings"] = ", ".join(f"{name}={value}" for name, value in manifest.server_settings.items())
    for role, model in manifest.models.items():
        parts = [
            "built-in (untrained)" if model.builtin else model.name,
            model.details,
            model.engine and f"engine: {model.engine}",
            model.digest and f"digest {model.digest[:12]}",
        ]
        rows[_ROLE_NAMES[role]] = ", ".join(filter(None, parts))
    if timers := {manifest.subjects[role].calibration.has_timer for role in manifest.models}:
        caller = "streamed time to first token, where the server has no prefill timer"
        if any(model.engine == "mlx" for model in manifest.models.values()):
            caller = "streamed time to first token on MLX, whose own timer leaves out the work of a cache hit"
        rows["Seconds are"] = "the server's prefill timer" if all(timers) else caller
    return rows


def model_notices(manifest: Manifest) -> list[str]:
    """What a reader must know about the models before trusting any number."""
    models = manifest.models
    notices = []
    ollama = manifest.server.kind.startswith("ollama")
    if builtin := [role for role, model in models.items() if model.builtin]:
        part = (
            "This run"
            if len(builtin) == len(models)
            else "The part on long conversations"
            if "depth" in builtin
            else "The part on short prompts"
        )
        missing = [model.instead_of for model in models.values() if model.instead_of]
        because = f", because {' and '.join(missing)} {'are' if missing[1:] else 'is'} not installed" * bool(missing)
        notices.append(
            f"{part} uses the built-in model, a tiny untrained one{because}. Its server, cache and timings are "
            "real, but their sizes are not a real model's."
            + " For real models: make study DOWNLOAD=1, or labutils study --download (up to 4.4 GB with the traces)."
            * ollama
        )
    for name in sorted({model.name for model in models.values() if model.stepped}):
        notices.append(f"{name} reuses its cache in steps, as models with sliding-window or recurrent layers do.")
    return notices


def may_be_hosted(server: ServerInfo, model: ModelInfo) -> bool:
    """A gateway on this machine can stand for a hosted API too, so the address does not tell."""
    return model.cloud or server.kind in ("openai", "deepseek")


def claim_row(outcome: Outcome) -> dict[str, str]:
    claim, measured = published().claims[outcome.id], outcome.estimate
    return {
        "id": outcome.id,
        "statement": claim.statement,
        "published": claim.published_text,
        "measured": measured.text(outcome.unit) if measured else "–",
        "measure": f"[{claim.measure}]" if measured else "",
        "verdict": outcome.verdict.replace("_", " "),
        "notes": " ".join(outcome.notes),
    }
