"""OpenAI-style servers: llama-server, vLLM, SGLang, mlx-lm, LM Studio and hosted APIs."""

import hashlib
import re
from array import array

from labutils.clients.base import Activity, Client, Rendered
from labutils.clients.http import Http, OnToken, timed_chat
from labutils.clients.usage import Json
from labutils.common.errors import Overflow, Refused
from labutils.runs.server_facts import ModelInfo, Reply

MLX_LOADED_MODEL = "default_model"
OPENAI_LEAST_OUTPUT = 16
_CONTEXT_FIELDS = ["max_model_len", "loaded_context_length", "context_length", "context_window"]
_REFUSED_LIMIT = re.compile(r"max_(completion_|output_)?tokens|output limit|temperature")


def openai_chat(http: Http, url: str, model: str, chat: Json, limits: Json, on_token: OnToken) -> Reply:
    body = {"model": model, **chat, **limits, "stream": True, "stream_options": {"include_usage": True}}
    return timed_chat(http, f"{url}/chat/completions", body, on_token)


def usual_limits(max_tokens: int) -> Json:
    return {"max_tokens": max_tokens, "temperature": 0}


class OpenAI(Client):
    _takes_usual_limits = True

    def _listed(self) -> dict[str, Json]:
        root = self.url.removesuffix("/v1")
        url = f"{root}/api/v0/models" if self.server.kind == "lm-studio" else f"{self.url}/models"
        listed = (self.http.find(url) or {}).get("data") or []
        return {model["id"]: model for model in listed if model.get("type") != "embeddings"}

    def model_names(self) -> list[str]:
        """Return the models that can answer now. mlx-lm and LM Studio also list what merely lies on disk."""
        if self.server.kind == "mlx-lm":
            return [MLX_LOADED_MODEL]
        return [name for name, model in self._listed().items() if model.get("state") != "not-loaded"]

    def model_info(self, name: str) -> ModelInfo | None:
        # An unlisted name is not tried: llama-server would answer with its own model, mlx-lm would download it.
        if self.server.kind == "mlx-lm" and name == MLX_LOADED_MODEL:
            return ModelInfo(name=name, engine="mlx-lm")
        if (listed := self._listed().get(name)) is None:
            return None
        info = ModelInfo(
            name=name,
            engine=self.server.kind,
            context=next(filter(None, map(listed.get, _CONTEXT_FIELDS)), None),
        )
        if self.server.kind == "llama-server":
            props = self.http.find(f"{self.url.removesuffix('/v1')}/props") or {}
            meta, template = listed.get("meta") or {}, props.get("chat_template", "")
            info.context = props.get("default_generation_settings", {}).get("n_ctx") or None
            info.builtin = "labutils-builtin" in template
            if info.builtin and (form := re.match(r"\{# form (\w+)", template)):
                info.builtin_form = form[1]
            # It publishes no digest; size and template tell two files of one name apart.
            shape = f"{meta.get('n_params')} {meta.get('size')} {template}"
            info.digest = hashlib.sha256(shape.encode()).hexdigest()
        return info

    def chat(self, model: str, chat: Json, context: int | None, limit: int = 1, on_token: OnToken = None) -> Reply:
        chat = self._without_grammar(chat)
        if self.server.kind == "llama-server":  # with a hybrid model, some builds abort on a repeat after one token
            limit = max(limit, 2)
        if self._takes_usual_limits:
            try:
                return openai_chat(self.http, self.url, model, chat, usual_limits(limit), on_token)
            except Refused as refusal:
                if isinstance(refusal, Overflow) or not _REFUSED_LIMIT.search(str(refusal)):
                    raise
                self._takes_usual_limits = False
        # OpenAI's models, under any gateway's address, refuse a temperature and very short replies.
        limits = {"max_completion_tokens": max(limit, OPENAI_LEAST_OUTPUT)}
        return openai_chat(self.http, self.url, model, chat, limits, on_token)

    def shown_settings(self) -> dict[str, str]:
        if self.server.kind != "llama-server":
            return {}
        props = self.http.find(f"{self.url.removesuffix('/v1')}/props") or {}
        shown = {
            "slots": props.get("total_slots"),
            "context": props.get("default_generation_settings", {}).get("n_ctx"),
        }
        return {name: str(value) for name, value in shown.items() if value}

    def activity(self) -> Activity | None:
        if self.server.kind != "llama-server":
            return None
        slots = self.http.find(f"{self.url.removesuffix('/v1')}/slots", shape=list[Json])
        if not slots:  # it was started with --no-slots
            return None
        marks: dict[str, object] = {str(slot["id"]): slot["id_task"] for slot in slots if "id_task" in slot}
        return Activity(marks, working=any(slot.get("is_processing") for slot in slots))

    def _without_grammar(self, chat: Json) -> Json:
        """Forbid tool calls on llama-server, which refuses schemas that it cannot turn into a grammar.

        The prompt still holds the tools.
        """
        return chat | {"tool_choice": "none"} if self.server.kind == "llama-server" and "tools" in chat else chat

    def render_text(self, model: str, chat: Json, context: int | None) -> str | None:
        if self.server.kind != "llama-server":
            return None
        root = self.url.removesuffix("/v1")
        return self.http.ask(f"{root}/apply-template", {"model": model, **self._without_grammar(chat)})["prompt"]

    def render(self, model: str, chat: Json, context: int | None) -> Rendered | None:
        if (text := self.render_text(model, chat, context)) is None:
            return None
        root = self.url.removesuffix("/v1")
        counted = self.http.ask(f"{root}/tokenize", {"model": model, "content": text, "add_special": True})
        return Rendered(text, array("I", counted["tokens"]))
