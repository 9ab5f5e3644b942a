"""The settings that are worth trying on a server, and those that a user asks for."""

import itertools
import re
from collections.abc import Sequence

from labutils.common.errors import LabError
from labutils.runs.server_facts import ModelInfo, ServerInfo, version_of
from labutils.servers.settings.shown import PLAIN_VALUE, Settings, is_private, long_flag

MOST_TRIED = 24
BATCH = "num_batch"  # Ollama has no variable for it: it is an option of the request or the model
CONTEXT = {"ollama": "OLLAMA_CONTEXT_LENGTH", "llama-server": "--ctx-size"}


def as_text(settings: Settings) -> str:
    return " ".join(f"{name}={value}" if value else name for name, value in settings.items())


def from_text(text: str) -> Settings:
    return {name: value for name, _, value in (word.partition("=") for word in text.split())}


def usual_candidates(server: ServerInfo, model: ModelInfo) -> list[Settings]:
    """Return changes to the present settings, the most promising first, since time may not allow all."""
    if server.kind == "llama-server":
        return [
            {"--parallel": "1", "--cache-ram": "2048"},
            {"--parallel": "3", "--cache-ram": "0"},
            {"--flash-attn": "off"},
            {"--flash-attn": "on"},
            {"--ubatch-size": "2048"},
            {"--flash-attn": "on", "--cache-type-k": "q8_0", "--cache-type-v": "q8_0"},
            {"--parallel": "2", "--cache-ram": "0"},
            {"--parallel": "1", "--cache-ram": "0"},
        ]
    if model.engine == "mlx":  # it has its own store of prompts, and takes none of these
        return []
    quantised = {"OLLAMA_FLASH_ATTENTION": "1", "OLLAMA_KV_CACHE_TYPE": "q8_0"}
    if version_of(server) >= (0, 30):
        return [
            {"LLAMA_ARG_CACHE_RAM": "2048"},
            {"OLLAMA_NUM_PARALLEL": "3", "LLAMA_ARG_CACHE_RAM": "0"},
            {"OLLAMA_FLASH_ATTENTION": "0"},
            {BATCH: "2048"},
            {BATCH: "512"},
            quantised,
        ]
    # Further slots help only together with the multi-user cache, and that works only on the new engine.
    shared = {"OLLAMA_MULTIUSER_CACHE": "1"}
    return [
        {"OLLAMA_NUM_PARALLEL": "3", **shared, "OLLAMA_NEW_ENGINE": "1"},
        {"OLLAMA_NUM_PARALLEL": "2", **shared, "OLLAMA_NEW_ENGINE": "1"},
        {"OLLAMA_NUM_PARALLEL": "3", **shared},
        {"OLLAMA_NEW_ENGINE": "1"},
        {"OLLAMA_FLASH_ATTENTION": "1"},
        {BATCH: "1024"},
        {"OLLAMA_NUM_PARALLEL": "2"},
        quantised,
    ]


def asked_candidates(tried: Sequence[str], kind: str) -> list[Settings]:
    """Return every combination of the values in entries such as "NAME=A,B", since settings act together."""
    choices: dict[str, list[str]] = {}
    for entry in tried:
        name, _, listed = map(str.strip, entry.partition("="))
        values = [value.strip() for value in listed.split(",")]
        is_switch = kind == "llama-server" and "=" not in entry
        if not (re.fullmatch(r"[\w-]+", name, re.ASCII) and all(map(PLAIN_VALUE.fullmatch, values))):
            raise LabError("Write --try as NAME=A,B, with short values of letters and digits.")
        if not (is_switch or all(values)):
            raise LabError(f"--try {name} needs values, as in {name}=1,2.")
        if is_private(name := _full_name(name, kind)):
            raise LabError(f"{name} says where the server or its files are, and cannot be tried.")
        choices[name] = list(dict.fromkeys([*choices.get(name, []), *values]))
    combinations = list(itertools.islice(itertools.product(*choices.values()), MOST_TRIED + 1))
    if len(combinations) > MOST_TRIED:
        raise LabError(f"--try gives over {MOST_TRIED} combinations. Name fewer values.")
    return [dict(zip(choices, values, strict=True)) for values in combinations if values]


def _full_name(name: str, kind: str) -> str:
    if name.upper().startswith(("LLAMA_ARG_", "GGML_")):
        return name.upper()
    if kind == "llama-server":
        bare = name.lower().lstrip("-").replace("_", "-")
        return long_flag(f"-{bare}") if len(bare) <= 4 and long_flag(f"-{bare}") != f"-{bare}" else _flag(name, bare)
    name = name.upper().replace("-", "_")
    return BATCH if name == BATCH.upper() else f"OLLAMA_{name.removeprefix('OLLAMA_')}"


def _flag(given: str, bare: str) -> str:
    return given if re.match(r"-\w", given) else f"--{bare}"


def slots_of(settings: Settings) -> int:
    given = settings.get("--parallel") or settings.get("OLLAMA_NUM_PARALLEL") or ""
    return max(1, int(given)) if given.isdecimal() else 1


def with_change(baseline: Settings, change: Settings) -> Settings:
    """Return the whole settings of a candidate. llama-server shares its context out among its slots."""
    settings = baseline | change
    if "--ctx-size" in baseline and "--ctx-size" not in change:
        settings["--ctx-size"] = str(int(baseline["--ctx-size"]) // slots_of(baseline) * slots_of(settings))
    return settings


def with_room_for(present: Settings, kind: str, context: int) -> Settings:
    """Return the present settings with a context that holds the workload."""
    needed = context * (slots_of(present) if kind == "llama-server" else 1)
    given = present.get(CONTEXT[kind], "")
    return present if given.isdecimal() and int(given) >= needed else present | {CONTEXT[kind]: str(needed)}


def is_quantised(settings: Settings) -> bool:
    types = (settings.get(name, "") for name in ("OLLAMA_KV_CACHE_TYPE", "--cache-type-k", "--cache-type-v"))
    return any("q" in kind for kind in types)
