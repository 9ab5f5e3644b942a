"""Words for a server's settings: which one governs what, how to apply some, and what they cost beyond time."""

import shlex

from labutils.runs.records import Manifest
from labutils.runs.server_facts import ModelInfo
from labutils.servers.settings.candidates import BATCH, is_quantised, slots_of
from labutils.servers.settings.shown import Settings


def capacity_setting(manifest: Manifest, model: ModelInfo) -> str:
    """Return a sentence on what decides how many conversations stay cached."""
    if model.engine == "Go runner":
        return (
            "On this Ollama, OLLAMA_NUM_PARALLEL sets that number, but only together with OLLAMA_MULTIUSER_CACHE=1 "
            "and OLLAMA_NEW_ENGINE=1."
        )
    if model.engine == "mlx":
        return "Ollama's MLX engine stores up to 8 GiB of prompts, and has no setting for that."
    if manifest.server.kind == "llama-server":
        return "That is set by llama-server's slots (--parallel) and by its memory for further prompts (--cache-ram)."
    if model.engine == "llama-server":
        text = (
            "That is set by OLLAMA_NUM_PARALLEL, and by the memory for further prompts (LLAMA_ARG_CACHE_RAM, in MiB)."
        )
        if ours := manifest.server_settings.get("LLAMA_ARG_CACHE_RAM"):
            text += f" This study lowered the second from 8192 to {ours}, so your own Ollama may keep more."
        return text
    return {
        "mlx-lm": "That is set by mlx-lm's --prompt-cache-size.",
        "vllm": "That is set by the memory for vLLM's cache (--gpu-memory-utilization).",
        "sglang": "That is set by the memory for SGLang's cache (--mem-fraction-static).",
    }.get(manifest.server.kind, "We know of no setting for that on this server.")


def expiry_setting(manifest: Manifest, model: ModelInfo) -> str:
    """Return a sentence on what decides how long an idle conversation stays cached."""
    if manifest.server.kind.startswith("ollama") and not model.cloud:
        return "OLLAMA_KEEP_ALIVE sets that time, unless a request has its own keep_alive."
    if manifest.server.kind == "llama-server":
        sleep_s = manifest.all_settings.get("--sleep-idle-seconds")
        if sleep_s and sleep_s != "-1":
            return f"With its --sleep-idle-seconds, it drops everything after {sleep_s} s."
        return "llama-server has no expiry, unless it is started with --sleep-idle-seconds."
    return "A hosted service usually drops a prompt after some minutes, which we did not wait for."


def how_to_apply(settings: Settings, kind: str) -> dict[str, str]:
    """Return the lines that apply these settings, each block under a sentence that says where."""
    variables = {name: value for name, value in settings.items() if name.isupper()}
    assignments = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
    if kind == "llama-server":
        flags = [word for name, value in settings.items() if name not in variables for word in (name, value) if word]
        line = " ".join([*assignments, "llama-server -m MODEL.gguf", shlex.join(flags)])
        return {"On macOS and on Linux, start the server like this, with your model's file:": line}
    blocks = {
        "On macOS, run these, then quit the Ollama app and open it again. They last until you restart the Mac. "
        "The app's own slider for the context length outranks the variable.": "\n".join(
            f"launchctl setenv {name} {shlex.quote(value)}" for name, value in variables.items()
        ),
        "On Linux, run “sudo systemctl edit ollama”, add these lines, and run “sudo systemctl restart ollama”:": (
            "\n".join(["[Service]", *(f'Environment="{name}={value}"' for name, value in variables.items())])
        ),
        "On either, if you start Ollama in a terminal:": " ".join([*assignments, "ollama serve"]),
    }
    if BATCH in settings:
        blocks[
            "The batch size belongs to the model. Make a copy that has it, with your model's name, and use that:"
        ] = f"printf 'FROM MODEL\\nPARAMETER {BATCH} {settings[BATCH]}\\n' > Modelfile\nollama create MODEL-tuned"
    return blocks


def other_costs(settings: Settings, baseline: Settings) -> list[str]:
    """Return a sentence for each thing but time that these settings change."""
    changed = {name for name in settings if settings[name] != baseline.get(name)}
    costs = []
    if is_quantised(settings) and not is_quantised(baseline):
        costs.append(
            "A quantised cache keeps less exact numbers, which can make answers worse. We did not measure that."
        )
    if slots_of(settings) > slots_of(baseline):
        costs.append("Each slot holds a whole context in memory, so the cost grows with your context length.")
    if "OLLAMA_CONTEXT_LENGTH" in changed:
        costs.append("The context is sized for this workload. Raise it if your own conversations grow longer.")
    if changed & {"--cache-ram", "LLAMA_ARG_CACHE_RAM"}:
        costs.append("The memory for stored prompts decides how many long conversations survive each other.")
    if "OLLAMA_NEW_ENGINE" in changed:
        costs.append("The new engine applies to every model that it supports, and may write replies at another speed.")
    if changed & {BATCH, "--ubatch-size", "--batch-size"}:
        costs.append("A larger batch takes more memory, and on a hybrid model makes a late edit cost more.")
    return costs
