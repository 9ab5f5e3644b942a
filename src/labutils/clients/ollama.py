"""Ollama, through its own API or through /v1, and the models that we create in it."""

import hashlib
import os
import re
import socket
import time
from collections.abc import Iterator
from typing import Any

import msgspec
import psutil

from labutils.clients.base import Client, Http, Json, ModelInfo, OnToken, Rendered, ServerInfo, timed_chat
from labutils.clients.openai import openai_chat
from labutils.clients.usage import Reply
from labutils.errors import LabError

NUM_BATCH = 512  # Ollama would otherwise pick one from num_ctx and free memory
UNLOAD_TIMEOUT_S = 60
_MACHINE = hashlib.sha256(socket.gethostname().encode()).hexdigest()[:6]
_OURS = re.compile(r"labutils-(?P<machine>[0-9a-f]{6})-(?P<pid>\d+)-[\w-]+:latest")


def version_of(server: ServerInfo) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", server.version)[:3])


class Ollama(Client):
    def __init__(self, http: Http, url: str, server: ServerInfo) -> None:
        super().__init__(http, url, server)
        self.owner = os.getpid()  # the process that will remove the models we create

    def _models(self, listing: str) -> dict[str, Json]:
        models = (self.http.find(f"{self.url}/api/{listing}") or {}).get("models") or []
        return {model["name"].lower(): model for model in models}

    def _entry(self, listing: str, name: str) -> Json:
        name = name.lower().removeprefix("registry.ollama.ai/").removeprefix("library/")
        models = self._models(listing)
        return models.get(name) or models.get(f"{name}:latest") or {}

    def _loaded(self, model: str) -> Json:
        """/api/ps shows a model under the name that loaded it, which may be a copy's."""
        digest = self._entry("tags", model).get("digest")
        loaded = self._models("ps").values()
        return next((entry for entry in loaded if entry["digest"] == digest or _tag(model) in entry["name"]), {})

    def running_models(self) -> list[str]:
        return [model["name"] for name, model in self._models("ps").items() if not _OURS.fullmatch(name)]

    def loaded_bytes(self, model: str) -> int:
        return self._loaded(model).get("size", 0)

    def model_info(self, name: str) -> ModelInfo | None:
        if (shown := self.http.find(f"{self.url}/api/show", {"model": name})) is None:
            return None
        entry, details = self._entry("tags", name), shown.get("details") or {}
        facts = _architecture_facts(shown)
        if "attention.head_count_kv" in facts and facts["attention.head_count_kv"] is None:
            # A per-layer list comes only with the verbose form, which also carries the whole vocabulary.
            verbose = self.http.find(f"{self.url}/api/show", {"model": name, "verbose": True})
            facts = _architecture_facts(verbose or {})
        cloud = bool(shown.get("remote_host") or re.search(r"[:-]cloud$", name))
        cloud = cloud or self.http.endpoint.hostname == "ollama.com"
        modern = version_of(self.server) >= (0, 30)
        mlx = details.get("format") == "safetensors"
        engine = "cloud" if cloud else "mlx" if mlx else "llama-server" if modern else "Go runner"
        described = [details.get(key) for key in ("parameter_size", "quantization_level", "format")]
        return ModelInfo(
            name=name,
            digest=entry.get("digest", ""),
            engine=details.get("runner") or engine,
            details=", ".join(part for part in described if part and part != "unknown"),
            context=facts.get("context_length"),
            weights_bytes=entry.get("size"),
            kv_bytes_per_token=kv_bytes_per_token(facts),
            stores_prompts=modern or mlx,
            stepped=any(re.search(r"sliding_window|ssm\.|full_attention", key) for key in facts),
            cloud=cloud,
        )

    def chat(self, model: str, chat: Json, context: int | None, limit: int = 1, on_token: OnToken = None) -> Reply:
        return timed_chat(self.http, f"{self.url}/api/chat", _native(model, chat, context, limit), on_token)

    def render(self, model: str, chat: Json, context: int | None) -> Rendered | None:
        body = _native(model, chat, context, 1) | {"_debug_render_only": True, "stream": False, "truncate": False}
        text = self.http.ask(f"{self.url}/api/chat", body).get("_debug_info", {}).get("rendered_template")
        return Rendered(text) if text else None

    def loaded_context(self, model: str) -> int | None:
        return self._loaded(model).get("context_length")

    def unload(self, model: str) -> None:
        if not self._loaded(model):
            return
        self.http.send("POST", f"{self.url}/api/chat", {"model": model, "messages": [], "keep_alive": 0})
        deadline = time.monotonic() + UNLOAD_TIMEOUT_S
        while self._loaded(model):
            if time.monotonic() > deadline:
                raise LabError("Another program keeps using the model. Close it and run the command again.")
            time.sleep(0.02)

    def pull(self, name: str) -> Iterator[Json]:
        return self.http.records(f"{self.url}/api/pull", {"model": name})

    def create(self, purpose: str, recipe: Json, gguf: bytes | None = None) -> str:
        """A temporary model, named for its owner so that a later start can tell a leftover."""
        name = f"labutils-{_MACHINE}-{self.owner}-{purpose}"
        if gguf:
            digest = f"sha256:{hashlib.sha256(gguf).hexdigest()}"
            self.http.send("POST", f"{self.url}/api/blobs/{digest}", gguf)
            recipe = {**recipe, "files": {"model.gguf": digest}}
        self.http.send("POST", f"{self.url}/api/create", {"model": name, "stream": False, **recipe})
        return name

    def remove_created(self) -> None:
        """Delete our models and those of dead processes. A running study's are left alone."""
        for name in self._models("tags"):
            ours = _OURS.fullmatch(name)
            # A Mac's host name changes with the network, so on loopback any tag is this machine's.
            if ours and (ours["machine"] == _MACHINE or self.http.endpoint.is_loopback):
                pid = int(ours["pid"])
                if pid == self.owner or not _alive(pid):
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
            recipe = {"from": model, "parameters": {"num_ctx": context, "num_batch": NUM_BATCH}}
            self._copies[model, context] = self.create(f"{_tag(model)}-ctx{context}", recipe)
        return self._copies[model, context]

    def chat(self, model: str, chat: Json, context: int | None, limit: int = 1, on_token: OnToken = None) -> Reply:
        chat = chat | {"messages": [_renamed(message, "reasoning") for message in chat["messages"]]}
        return openai_chat(self.http, f"{self.url}/v1", self._sized(model, context), chat, limit, on_token)

    def render(self, model: str, chat: Json, context: int | None) -> Rendered | None:
        return super().render(self._sized(model, context), chat, None)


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
    return body


def _native_call(call: Json) -> Json:
    text = call["function"]["arguments"]
    try:
        arguments = msgspec.json.decode(text, type=Json)
    except msgspec.DecodeError:  # a free-form tool, or a call that the model got wrong
        arguments = {"input": text}
    return call | {"function": call["function"] | {"arguments": arguments}}


def _tag(model: str) -> str:
    """Marks the names of our copies of a model."""
    return f"copy{hashlib.sha256(model.encode()).hexdigest()[:8]}"


def _alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return isinstance(error, psutil.AccessDenied)


def _architecture_facts(shown: Json) -> dict[str, Any]:
    facts = shown.get("model_info") or {}
    prefix = f"{facts.get('general.architecture')}."
    return {key.removeprefix(prefix): value for key, value in facts.items() if key.startswith(prefix)}


def kv_bytes_per_token(facts: dict[str, Any]) -> int | None:
    """At 16 bits. Sliding-window layers count as full ones, which errs on the safe side."""
    layers, heads = facts.get("block_count"), facts.get("attention.head_count")
    kv_heads = facts.get("attention.head_count_kv") or heads
    key = facts.get("attention.key_length")
    if not key and isinstance(heads, int) and heads and facts.get("embedding_length"):
        key = facts["embedding_length"] // heads
    if not (layers and kv_heads and key):
        return None
    if isinstance(kv_heads, list):
        all_heads = sum(kv_heads)
    else:
        all_heads = kv_heads * (layers // (facts.get("full_attention_interval") or 1))
    return 2 * all_heads * (key + (facts.get("attention.value_length") or key))
