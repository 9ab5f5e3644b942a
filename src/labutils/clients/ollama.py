"""Ollama, through its own API or through /v1, and the models that we create in it."""

import hashlib
import os
import re
import socket
import time
from collections.abc import Iterator
from datetime import datetime

import msgspec

from labutils.clients import model_layers
from labutils.clients.base import Activity, Client
from labutils.clients.http import Http, OnToken, timed_chat
from labutils.clients.openai import openai_chat, usual_limits
from labutils.clients.usage import Json
from labutils.common.errors import OtherClient
from labutils.common.processes import is_alive
from labutils.runs.server_facts import ModelInfo, Reply, ServerInfo, version_of

NUM_BATCH = 512  # Ollama would otherwise pick one from num_ctx and free memory
UNLOAD_TIMEOUT_S = 30
_MACHINE = hashlib.sha256(socket.gethostname().encode()).hexdigest()[:6]
_OURS = re.compile(r"labutils-(?P<machine>[0-9a-f]{6})-(?P<pid>\d+)-[\w-]+:latest")


class Ollama(Client):
    def __init__(self, http: Http, url: str, server: ServerInfo) -> None:
        super().__init__(http, url, server)
        self.owner = os.getpid()  # the process that will remove the models we create

    def _models(self, listing: str) -> list[Json]:
        return (self.http.find(f"{self.url}/api/{listing}") or {}).get("models") or []

    def _builds(self, name: str) -> list[Json]:
        """Return the rows of /api/tags for a name. From 0.40 there is one for each runner that it is built for."""
        return [row for row in self._models("tags") if _full_name(row["name"]) == _full_name(name)]

    def _loaded(self, model: str) -> list[Json]:
        """Return the rows of /api/ps for a model.

        A row has the name that loaded it, which may be an alias or our copy's.
        """
        digests = {row.get("digest") for row in self._builds(model)}
        return [
            row
            for row in self._models("ps")
            if _full_name(row["name"]) == _full_name(model) or row["digest"] in digests or _tag(model) in row["name"]
        ]

    def model_names(self) -> list[str]:
        return list(dict.fromkeys(row["name"] for row in self._models("tags") if not _OURS.fullmatch(row["name"])))

    def running_models(self) -> list[str]:
        return list(dict.fromkeys(row["name"] for row in self._models("ps") if not _OURS.fullmatch(row["name"])))

    def loaded_bytes(self) -> int:
        """Return the memory of all loaded models. Ollama unloads idle ones when ours needs the room."""
        return sum(row.get("size", 0) for row in self._models("ps"))

    def activity(self) -> Activity | None:
        loaded = [row for row in self._models("ps") if "expires_at" in row]
        return Activity({f"{row['name']} {row.get('digest')}": row["expires_at"] for row in loaded})

    def model_info(self, name: str) -> ModelInfo | None:
        """Describe the model. Return None also for one that cannot chat, such as a model for embeddings."""
        shown = self.http.find(f"{self.url}/api/show", {"model": name})
        if shown is None or "completion" not in (shown.get("capabilities") or ["completion"]):
            return None
        details = shown.get("details") or {}
        build = _build_shown(self._builds(name), details)
        facts = model_layers.layer_facts(shown)
        if "attention.head_count_kv" in facts and facts["attention.head_count_kv"] is None:
            # A per-layer list comes only with the verbose form, which also carries the whole vocabulary.
            verbose = self.http.find(f"{self.url}/api/show", {"model": name, "verbose": True})
            facts = model_layers.layer_facts(verbose or {})
        cloud = bool(shown.get("remote_host") or re.search(r"[:-]cloud$", name))
        cloud = cloud or self.http.address.hostname == "ollama.com"
        if cloud:
            engine = "cloud"
        elif details.get("format") == "safetensors" or details.get("runner") == "mlx":
            engine = "mlx"
        else:
            engine = "llama-server" if version_of(self.server) >= (0, 30) else "Go runner"
        described = [details.get(key) for key in ("parameter_size", "quantization_level", "format")]
        is_jinja = "{%" in (shown.get("template") or "")
        return ModelInfo(
            name=name,
            digest=build.get("digest", ""),
            engine=engine,
            details=", ".join(part for part in described if part and part != "unknown"),
            context=facts.get("context_length"),
            weights_bytes=build.get("size"),
            kv_bytes_per_token=model_layers.kv_bytes_per_token(facts),
            stores_prompts=engine in ("mlx", "llama-server"),
            stepped=model_layers.is_stepped(facts),
            refuses_overflow=engine == "mlx" or (engine == "llama-server" and is_jinja),
            cloud=cloud,
        )

    def chat(self, model: str, chat: Json, context: int | None, limit: int = 1, on_token: OnToken = None) -> Reply:
        return timed_chat(self.http, f"{self.url}/api/chat", _native(model, chat, context, limit), on_token)

    def render_text(self, model: str, chat: Json, context: int | None) -> str | None:
        body = _native(model, chat, context, 1) | {"_debug_render_only": True, "stream": False, "truncate": False}
        return self.http.ask(f"{self.url}/api/chat", body).get("_debug_info", {}).get("rendered_template")

    def loaded_context(self, model: str) -> int | None:
        return next((row.get("context_length") for row in self._loaded(model)), None)

    def seconds_to_expiry(self, model: str) -> float | None:
        ends = [datetime.fromisoformat(row["expires_at"]) for row in self._loaded(model) if "expires_at" in row]
        return max(ends).timestamp() - time.time() if ends else None

    def unload(self, model: str) -> None:
        # Each under its own name: a copy of an MLX model is a second runner, which the original's name leaves alone.
        names = {row["name"] for row in self._loaded(model)}
        for name in names:
            if not self._builds(name):  # our copy of an earlier run, since deleted
                name = model
            self.http.send("POST", f"{self.url}/api/chat", {"model": name, "messages": [], "keep_alive": 0})
        deadline = time.monotonic() + UNLOAD_TIMEOUT_S
        while names and self._loaded(model):
            if time.monotonic() > deadline:
                raise OtherClient.seen("it keeps the model loaded")
            time.sleep(0.02)

    def pull(self, name: str) -> Iterator[Json]:
        return self.http.records(f"{self.url}/api/pull", {"model": name})

    def create(self, purpose: str, recipe: Json, gguf: bytes | None = None) -> str:
        """Create a temporary model and return its name.

        That holds its owner, so that a later start can tell a leftover.
        """
        name = f"labutils-{_MACHINE}-{self.owner}-{purpose}"
        if gguf:
            digest = f"sha256:{hashlib.sha256(gguf).hexdigest()}"
            self.http.send("POST", f"{self.url}/api/blobs/{digest}", gguf)
            recipe = {**recipe, "files": {"model.gguf": digest}}
        self.http.send("POST", f"{self.url}/api/create", {"model": name, "stream": False, **recipe})
        return name

    def remove_created(self) -> None:
        """Delete our models and those of dead processes. A running study's are left alone."""
        for name in {row["name"] for row in self._models("tags")}:
            ours = _OURS.fullmatch(name)
            # A Mac's host name changes with the network, so on loopback any tag is this machine's.
            if ours and (ours["machine"] == _MACHINE or self.http.address.is_loopback):
                pid = int(ours["pid"])
                if pid == self.owner or not is_alive(pid):
                    self.http.send("DELETE", f"{self.url}/api/delete", {"model": name})


class OllamaV1(Ollama):
    """/v1 takes no options and would cut the prompt, so it is given a copy of the model with them baked in."""

    def __init__(self, http: Http, url: str, server: ServerInfo) -> None:
        super().__init__(http, url, server)
        self._copies: dict[tuple[str, int], str] = {}

    def _sized(self, model: str, context: int | None) -> str:
        if context is None:
            return model
        if (model, context) not in self._copies:
            self._copies[model, context] = self._copy(model, context)
        return self._copies[model, context]

    def _copy(self, model: str, context: int) -> str:
        info = self.model_info(model)
        if info and info.engine == "mlx":  # it cuts no prompt, and a copy would load the weights a second time
            return model
        recipe = {"from": model, "parameters": {"num_ctx": context, "num_batch": NUM_BATCH}}
        return self.create(f"{_tag(model)}-ctx{context}", recipe)

    def chat(self, model: str, chat: Json, context: int | None, limit: int = 1, on_token: OnToken = None) -> Reply:
        chat = chat | {"messages": [_renamed(message, "reasoning") for message in chat["messages"]]}
        sized = self._sized(model, context)
        return openai_chat(self.http, f"{self.url}/v1", sized, chat, usual_limits(limit), on_token)

    def render_text(self, model: str, chat: Json, context: int | None) -> str | None:
        return super().render_text(self._sized(model, context), chat, None)


def _renamed(message: Json, thinking: str) -> Json:
    return {thinking if name == "reasoning_content" else name: value for name, value in message.items()}


def _native(model: str, chat: Json, context: int | None, limit: int) -> Json:
    messages = [_renamed(message, "thinking") for message in chat["messages"]]
    for message in messages:
        if "tool_calls" in message:
            message["tool_calls"] = [_native_call(call) for call in message["tool_calls"]]
    options = {"num_predict": limit, "temperature": 0}
    body: Json = {"model": model, "messages": messages, "options": options}
    if "tools" in chat:
        body["tools"] = chat["tools"]
    if effort := chat.get("reasoning_effort"):
        body["think"] = {"none": False, "minimal": "low", "xhigh": "max"}.get(effort, effort)
    if context:
        options |= {"num_ctx": context, "num_batch": NUM_BATCH}
        body["truncate"] = False
    # An agent's own settings. With any others, Ollama would load the model again.
    options |= chat.get("options", {})
    return body | {name: chat[name] for name in ("shift", "keep_alive", "truncate") if name in chat}


def _native_call(call: Json) -> Json:
    text = call["function"]["arguments"]
    try:
        arguments = msgspec.json.decode(text, type=Json)
    except msgspec.DecodeError:  # a free-form tool, or a call that the model got wrong
        arguments = {"input": text}
    return call | {"function": call["function"] | {"arguments": arguments}}


def _full_name(name: str) -> str:
    name = name.lower().removeprefix("registry.ollama.ai/").removeprefix("library/")
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


def _build_shown(builds: list[Json], details: Json) -> Json:
    """Return the build that /api/show describes, which is the one that a request gets."""

    def likeness(build: Json) -> int:
        listed = build.get("details") or {}
        return sum(listed.get(key) == details.get(key) for key in ("runner", "format", "quantization_level"))

    return max(builds, key=likeness, default={})


def _tag(model: str) -> str:
    """Return the mark that the names of our copies of this model carry."""
    return f"copy{hashlib.sha256(model.encode()).hexdigest()[:8]}"
